"""Signals that people send, whose arguments can be anything."""

from collections.abc import Callable

from temporalio import workflow

from stretto.core.data import Json


def on_signal(name: str, handle: Callable[[Json], None]) -> None:
    """`handle` gets the first argument, or None. A stray one must never fail the run."""

    def receive(*arguments):  # type: ignore[no-untyped-def]  # hints would make the SDK convert
        handle(arguments[0] if arguments else None)

    workflow.set_signal_handler(name, receive)
