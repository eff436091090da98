"""Replays the runs that a client started, to find flows that aren't deterministic."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from temporalio import client
from temporalio.worker import Replayer

from stretto.client.connection import Connection
from stretto.core.step import Step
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
        if not self._started:
            return
        steps = {**served, **self._plugin.host.catalog.steps}
        replayer = Replayer(
            workflows=[],
            plugins=[StrettoPlugin(steps, blobs=connection.blobs, dynamic=True)],
            namespace=connection.temporal.namespace,
            build_id="stretto",
            runtime=connection.temporal.service_client.config.runtime,
        )
        histories = self._histories(connection.temporal)
        async with replayer.workflow_replay_iterator(histories) as replays:
            failures = [replay async for replay in replays if replay.replay_failure]
        if failures:
            raise AssertionError(
                f'run "{failures[0].history.workflow_id}" took another course in a replay, so '
                "it would not survive a restart. Move clocks, randomness, I/O and shared state "
                f"out of its flows, into steps. Temporal says: {failures[0].replay_failure}"
            )

    async def _histories(self, temporal: client.Client) -> AsyncIterator[client.WorkflowHistory]:
        while self._started:
            id, run_id = self._started.pop(0)
            history = await temporal.get_workflow_handle(id, run_id=run_id).fetch_history()
            for event in history.events:
                child = event.child_workflow_execution_started_event_attributes.workflow_execution
                if child.run_id:
                    self._started.append((child.workflow_id, child.run_id))
            if any(e.HasField("workflow_task_completed_event_attributes") for e in history.events):
                yield history


class _Outbound(client.OutboundInterceptor):
    def __init__(self, next: client.OutboundInterceptor, runs: Runs) -> None:
        super().__init__(next)
        self._runs = runs

    async def start_workflow(self, input: client.StartWorkflowInput) -> Any:
        handle = await super().start_workflow(input)
        self._runs.add(handle.id, handle.result_run_id)
        return handle
