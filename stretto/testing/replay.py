"""Replays the runs that a client started, to find flows that aren't deterministic."""

from collections.abc import Mapping
from typing import Any

from temporalio import client

from stretto.client.connection import Connection
from stretto.client.history.histories import LiveHistories
from stretto.client.replay import replay_run
from stretto.core.steps.step import Step
from stretto.workers.plugin import StrettoPlugin


class Runs(client.Interceptor):
    def __init__(self, plugin: StrettoPlugin) -> None:
        self._plugin = plugin
        self._started: list[tuple[str, str | None]] = []
        self._kept: list[object] = []

    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        return _Outbound(next, self)

    def add(self, id: str, run_id: str | None) -> None:
        self._started.append((id, run_id))
        self._kept.append(self._plugin.host.own_runs.get(id))  # a step's code goes when it does

    async def replay(self, connection: Connection, served: Mapping[str, Step[Any, Any]]) -> None:
        __tracebackhide__ = True
        steps = {**served, **self._plugin.host.catalog.steps}
        source = LiveHistories(connection.temporal)
        for id, run_id in self._started:
            assert run_id
            found = await replay_run(source, connection.blobs, id, run_id, steps)
            for divergence in found.divergences:
                raise AssertionError(
                    f'run "{id}" took another course in a replay, so it would not survive a '
                    "restart. Move clocks, randomness, I/O and shared state out of its flows, "
                    f"into steps. It diverges {divergence}"
                )


class _Outbound(client.OutboundInterceptor):
    def __init__(self, next: client.OutboundInterceptor, runs: Runs) -> None:
        super().__init__(next)
        self._runs = runs

    async def start_workflow(self, input: client.StartWorkflowInput) -> Any:
        handle = await super().start_workflow(input)
        self._runs.add(handle.id, handle.result_run_id)
        return handle
