"""The `stretto` command."""

import gc
import sys
from collections.abc import Coroutine
from typing import NoReturn


def main() -> NoReturn:
    """Exits with 0 for success, 1 for a failed or cancelled run, and 2 for bad usage."""
    # Most objects are made by imports and never freed, so looking for garbage among them is waste.
    gc.set_threshold(400_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(50_000))  # once they are in
    # httpx would load rich, click and pygments for a command of its own, which it can do without.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    arguments = sys.argv[1:]
    try:
        status = _dispatch(arguments)
    except (Exception, KeyboardInterrupt) as error:
        from stretto.cli.failures import report

        status = report(error, json="--json" in arguments)
    gc.freeze()
    sys.exit(status)


def _dispatch(arguments: list[str]) -> int:
    from stretto.cli.app import app

    command, bound, _ = app.parse_args(arguments)
    status = command(*bound.args, **bound.kwargs)
    if isinstance(status, Coroutine):
        import asyncio

        status = asyncio.run(status)
    sys.stdout.flush()
    return status or 0
