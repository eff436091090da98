"""`async with pool:` in a script."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from temporalio import workflow

from stretto.activities.acp.fleet import Fleet
from stretto.client.client import Client
from stretto.client.opening import connect
from stretto.core import runner


@asynccontextmanager
async def serving_pool(name: str) -> AsyncIterator[None]:
    """In a workflow it does nothing, since there the processes are the worker's."""
    async with AsyncExitStack() as stack:
        if not workflow.in_workflow():
            client = runner.current.get() or await stack.enter_async_context(connect())
            if isinstance(client, Client):
                stack.push_async_callback(client.plugin.services.get(Fleet).drain, name)
        yield
