"""Who carries out `step.run()`: the flow or the client that it is called under."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from stretto.core.results import Result
    from stretto.core.step import Step


class Runner(Protocol):
    async def run(
        self, step: Step[Any, Any], input: Any, /, *, id: str | None = None
    ) -> Result[Any]: ...


current: ContextVar[Runner | None] = ContextVar("stretto_runner", default=None)

outside: Callable[[Runner | None], Runner] = NotImplemented
"""Set by the `stretto` package: the runner for code that is in no flow, given any open client."""

serving_pool: Callable[[str], AbstractAsyncContextManager[None]]
"""Set by the `stretto` package: what `async with` does for the pool of this name."""

in_flow: ContextVar[Runner | None] = ContextVar("stretto_flow", default=None)


def runner() -> Runner:
    return in_flow.get() or outside(current.get())
