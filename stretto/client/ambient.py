"""`step.run(x)` outside a flow: in a script, in a user's own workflow, or in an activity."""

import asyncio
import contextvars
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from weakref import WeakKeyDictionary

from temporalio import activity, workflow

from stretto.client.client import Client
from stretto.client.opening import connect
from stretto.core.data.errors import DefinitionError
from stretto.core.data.results import Result
from stretto.core.steps.runner import Runner, current
from stretto.core.steps.step import Step
from stretto.workflows.foreign import ForeignRunner


def runner() -> Runner:
    if workflow.in_workflow():
        return ForeignRunner()
    if activity.in_activity():
        raise DefinitionError(
            "a step can't run other steps, since its calls would not be recorded. "
            "Make this function a @flow, and move its I/O into steps."
        )
    return current.get() or _shared.setdefault(asyncio.get_running_loop(), _ScriptRunner())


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
