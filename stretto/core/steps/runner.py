"""Who carries out `step.run()`: the flow or the client that it is called under."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:  # `import stretto` loads this file, and must stay quick
    from stretto.core.data.results import Result
    from stretto.core.wire.plans import Plan


class Runnable(Protocol):
    input_type: Any

    @property
    def plan(self) -> Plan: ...


class Runner(Protocol):
    async def run(self, step: Any, input: Any, /, *, id: str | None = None) -> Result[Any]: ...


class FlowRunner(Runner, Protocol):
    def check_direct_call(self, plan: Plan) -> None: ...


class Outside(Protocol):
    """Serves code that is in no flow. It takes a client, which is a layer above this one."""

    def runner(self) -> Runner: ...

    def run_sync(self, step: Any, input: Any, options: dict[str, Any]) -> Result[Any]: ...

    async def carry_over(self, temporal: Any, blobs: Any, id: str, carry: Any) -> Any:
        """The journal of a workflow that is to go on in a fresh history."""

    async def report_turn(self, temporal: Any, blobs: Any, id: str, report: Any) -> Any:
        """Keeps the head of the conversation in which this run is a turn."""

    def serving_pool(self, name: str) -> AbstractAsyncContextManager[None]: ...


current: ContextVar[Runner | None] = ContextVar("stretto_runner", default=None)
in_flow: ContextVar[FlowRunner | None] = ContextVar("stretto_flow", default=None)
_loaders: list[Callable[[], Outside]] = []


def provide(load: Callable[[], Outside]) -> None:
    _loaders.append(load)


def outside() -> Outside:
    return _loaders[-1]()


def runner() -> Runner:
    return in_flow.get() or outside().runner()
