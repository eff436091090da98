"""Signals that people send, whose arguments can be anything."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError
from temporalio import workflow

from stretto.core.data.plain import Data, Json


def on_signal(name: str, handle: Callable[[Json], None]) -> None:
    """`handle` gets the first argument, or None. A stray one must never fail the run."""

    def receive(*arguments):  # type: ignore[no-untyped-def]  # hints would make the SDK convert
        handle(arguments[0] if arguments else None)

    workflow.set_signal_handler(name, receive)


CANCEL_RACE = "cancel_race"


class RaceOrder(Data):
    """Without a race it means every race, and without a candidate the whole race."""

    race: str | None = None
    candidate: str | None = None


class RaceOrders:
    def __init__(self) -> None:
        self._running: list[tuple[str, Callable[[str | None], None]]] = []
        self._started: set[str | None] = set()
        self._early: list[RaceOrder] = []

    def receive(self, given: Json) -> None:
        try:
            order = RaceOrder.model_validate(given if isinstance(given, dict) else {"race": given})
        except ValidationError:
            return
        for name, stop in self._running:
            if order.race in (None, name):
                stop(order.candidate)
        if order.race not in self._started:  # the signal may have overtaken the race's start
            self._early.append(order)

    @contextmanager
    def running(self, name: str, stop: Callable[[str | None], None]) -> Iterator[None]:
        self._started |= {name, None}
        for order in [order for order in self._early if order.race in (None, name)]:
            self._early.remove(order)
            stop(order.candidate)
        self._running.append((name, stop))
        try:
            yield
        finally:
            self._running.remove((name, stop))
