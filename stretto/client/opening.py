"""`connect()`: from a project and its settings to an open client."""

import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import replace
from pathlib import Path

import temporalio.client

from stretto.client.client import Client
from stretto.client.connection import Connection, open_connection
from stretto.core.data.errors import UsageError
from stretto.core.data.settings import Settings
from stretto.core.steps import runner
from stretto.core.steps.catalog import Steps
from stretto.workers.plugin import StrettoPlugin
from stretto.workers.telemetry import with_tracing

Opening = AbstractAsyncContextManager[tuple[Connection, StrettoPlugin]]
_diverted: list[Callable[[Steps, Settings | None], Opening]] = []


@contextmanager
def diverted(opener: Callable[[Steps, Settings | None], Opening]) -> Iterator[None]:
    """Inside the block, `opener` decides where each client of this process goes."""
    if _diverted:
        raise UsageError("a Sandbox is already open in this process. Use that one.")
    _diverted.append(opener)
    try:
        yield
    finally:
        _diverted.clear()


@asynccontextmanager
async def connect(
    *,
    steps: Steps = (),
    project: str | os.PathLike[str] | None = None,
    settings: Settings | None = None,
    task_queue: str | None = None,
    temporal: temporalio.client.Client | None = None,
    home: str | os.PathLike[str] | None = None,
    blobs: str | Path | None = None,
    tracing: bool | None = None,
    metrics: str | None = None,
    deps: object = None,
) -> AsyncIterator[Client]:
    """A client. Inside the block, `step.run(x)` uses it too.

    Runs go to a worker in this process, or to the standing workers of `task_queue`. `steps` and
    those of the `project` folder can be started by name. Settings are the project's, or else
    those of a `stretto.toml` in the current folder. `deps` is `Context.deps` in this process.

    `tracing` sends OpenTelemetry traces; by default, if OTEL_EXPORTER_OTLP_ENDPOINT is set.
    `metrics` is a `HOST:PORT` at which to serve Prometheus metrics until the process ends.
    """
    if project is not None:
        from stretto.project import load_project

        loaded = load_project(project, steps)
        steps, settings = loaded.steps, settings or loaded.settings
        deps = loaded.deps if deps is None else deps
    elif settings is None and Path("stretto.toml").exists():
        from stretto.project import load_settings

        settings = load_settings(Path.cwd())
    async with AsyncExitStack() as stack:
        if _diverted:
            connection, plugin = await stack.enter_async_context(_diverted[0](steps, settings))
        else:
            folder = Path(home).resolve() if home else None
            connection = await open_connection(temporal, folder, blobs, metrics)
            traced = await stack.enter_async_context(with_tracing(connection.temporal, tracing))
            connection = replace(connection, temporal=traced)
            plugin = StrettoPlugin(steps, settings=settings, blobs=connection.blobs, dynamic=True)
        plugin.services.deps = deps
        client = Client(connection, plugin, task_queue)
        stack.push_async_callback(client.aclose)
        stack.callback(runner.current.set, runner.current.get())
        runner.current.set(client)
        yield client
