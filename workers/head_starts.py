"""Starts a model call as soon as workflow code has asked for it, while Temporal commits that."""

import asyncio
import contextvars
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, cast

from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_commands import ScheduleActivity
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion as Completion
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.worker import (
    Interceptor,
    WorkerConfig,
    WorkflowInstance,
    WorkflowInstanceDetails,
    WorkflowRunner,
)

from stretto.activities.registry import HANDLERS
from stretto.activities.runtime.deliveries import Deliveries
from stretto.activities.runtime.services import Services
from stretto.activities.runtime.trails import Trail
from stretto.activities.today import Today
from stretto.core.wire.calls import CallNote
from stretto.core.wire.payloads import unpack
from stretto.workers.workflow_threads import is_eviction

_DEFAULT_SLOTS = 100
_OWN_LIMITS = (
    "max_activities_per_second",
    "max_task_queue_activities_per_second",
    "tuner",
    "no_remote_activities",
)


class HeadStarts(WorkflowRunner):
    """Reads the commands that workflow code gives, so a replay or a failed task starts nothing."""

    def __init__(self, runner: WorkflowRunner, services: Services) -> None:
        self._runner, self._services = runner, services
        self._loop: asyncio.AbstractEventLoop | None = None
        self._client: Client | None = None
        self._slots = 0

    def serve(self, config: WorkerConfig) -> None:
        """A head start would get past a worker's own limits on activities, and its interceptors."""
        slots = config.get("max_concurrent_activities") or _DEFAULT_SLOTS
        if slots >= _DEFAULT_SLOTS and not any(map(config.get, _OWN_LIMITS)):
            self._slots = slots
        self._client = config["client"]
        given: list[object] = [*self._client.config(active_config=True)["interceptors"]]
        given += config.get("interceptors", ())
        unchanged = Interceptor.intercept_activity
        if all(getattr(type(each), "intercept_activity", unchanged) is unchanged for each in given):
            self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()

    def prepare_workflow(self, defn: Any) -> None:
        self._runner.prepare_workflow(defn)

    def set_worker_level_failure_exception_types(self, types: Any) -> None:
        self._runner.set_worker_level_failure_exception_types(types)

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance: Any = self._runner.create_instance(det)
        if self._client:  # unless a later plugin has put a runner of its own around this one
            trail = Trail(self._services.blobs, det.info, self._client, self._slots)
            self._services.get(Deliveries).trails[trail.run_id] = trail
            instance.activate = partial(self._activate, instance.activate, trail)
        return cast(WorkflowInstance, instance)

    def _activate(
        self, usual: Callable[..., Completion], trail: Trail, activation: WorkflowActivation
    ) -> Completion:
        trail.task = activation.history_length
        if is_eviction(activation):
            self._services.get(Deliveries).trails.pop(trail.run_id, None)
        completion, calls = usual(activation), dict[int, ScheduleActivity]()
        for command in () if activation.is_replaying else completion.successful.commands:
            call = command.schedule_activity
            if (call.activity_type, call.task_queue) == ("stretto.model", trail.queue):
                calls[call.seq] = copy(call)  # the SDK is about to encode it in place
            elif command.HasField("request_cancel_activity"):
                calls.pop(command.request_cancel_activity.seq, None)
        if calls and self._loop:
            self._loop.call_soon_threadsafe(self._start, trail, calls, context=self._context)
        return completion

    def _start(self, trail: Trail, calls: dict[int, ScheduleActivity]) -> None:
        services, (schema, handler) = self._services, HANDLERS["model"]
        deliveries = services.get(Deliveries)
        for call in calls.values() if deliveries.head_starts_pay(trail) else ():
            request, raw = map(RawValue, call.arguments)
            note = unpack(CallNote, raw)
            model = "".join(note.needs.subjects[:1]).removeprefix("model:")
            # A coding agent may act, and asks for its approvals through its activity.
            if not (model or services.settings.model or "").startswith("acp:"):
                basis = services.get(Today).basis(trail.run_id, note.needs)
                deliveries.start_ahead("model", schema, handler, request, note, basis, trail)
