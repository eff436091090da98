"""`step.run(x)` outside a flow: in a script, in a user's own workflow, or in an activity."""

import asyncio
import contextvars
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

from temporalio import activity, workflow

from stretto.client.client import Client
from stretto.client.history.heads import report_turn as report_turn
from stretto.client.history.journal import carry_over as carry_over
from stretto.client.opening import connect
from stretto.core.data.errors import DefinitionError, UsageError
from stretto.core.data.results import Result
from stretto.core.steps.runner import Runner, current
from stretto.core.steps.step import Step
from stretto.workflows.foreign import ForeignRunner


def runner() -> Runner:
    if workflow.in_workflow():
        return ForeignRunner()
    _refuse_in_activity()
    return current.get() or _shared.setdefault(asyncio.get_running_loop(), _ScriptRunner())


def _refuse_in_activity() -> None:
    if activity.in_activity():
        raise DefinitionError(
            "a step can't run other steps, since its calls would not be recorded. "
            "Make this function a @flow, and move its I/O into steps."
        )


def run_sync(step: Step[Any, Any], input: Any, options: dict[str, Any]) -> Result[Any]:
    _refuse_in_activity()
    client = current.get()
    loop = client.connection.loop if isinstance(client, Client) else None
    with suppress(RuntimeError):  # no loop runs here
        if workflow.in_workflow() or loop is asyncio.get_running_loop():
            raise UsageError(
                f'run_sync would block the loop that must run "{step.name}". '
                "In a flow or inside `async with connect()`, write `await step.run(x)`."
            )
    started: Future[asyncio.Task[Any] | None] = Future()

    async def run() -> Result[Any]:
        started.set_result(asyncio.current_task())
        async with nullcontext(client) if isinstance(client, Client) else connect() as opened:
            return await opened.run(step, input, **options)

    with ThreadPoolExecutor(1) as thread:  # in a notebook, this one has a loop already
        ended = (
            asyncio.run_coroutine_threadsafe(run(), loop)
            if loop
            else thread.submit(asyncio.run, run())
        )
        try:
            return ended.result()
        except KeyboardInterrupt:
            if (task := started.result()) and not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)
            raise


class _ScriptRunner:
    """Runs that overlap share one client, which closes with the last of them."""

    def __init__(self) -> None:
        self._runs = 0
        self._session: _Session | None = None

    async def run(
        self, step: Step[Any, Any], input: Any, /, *, id: str | None = None
    ) -> Result[Any]:
        session = self._session = self._session or _Session()
        self._runs += 1
        try:
            client = await asyncio.shield(session.client)
            return await client.run(step, input, id=id)
        finally:
            self._runs -= 1
            if not self._runs:
                self._session = None
                await session.close()


class _Session:
    def __init__(self) -> None:
        self._opened = connect()
        self.client: asyncio.Task[Client] = asyncio.create_task(
            self._opened.__aenter__(), context=contextvars.Context()
        )

    async def close(self) -> None:
        await asyncio.wait([self.client])
        if not self.client.cancelled() and not self.client.exception():
            await self._opened.__aexit__(None, None, None)


_shared: WeakKeyDictionary[asyncio.AbstractEventLoop, _ScriptRunner] = WeakKeyDictionary()


@asynccontextmanager
async def serving_pool(name: str) -> AsyncIterator[None]:
    """In a workflow it does nothing, since there the processes are the worker's."""
    from stretto.activities.acp.processes import AgentProcesses

    async with AsyncExitStack() as stack:
        if not workflow.in_workflow():
            client = current.get() or await stack.enter_async_context(connect())
            if isinstance(client, Client):
                stack.push_async_callback(client.plugin.services.get(AgentProcesses).drain, name)
        yield
