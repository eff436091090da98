"""Runs a resume's workflow code in memory, up to the calls that it would make."""

import asyncio
import json
import time
import uuid
from collections.abc import Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pydantic_core
from pydantic import BaseModel
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowHistory
from temporalio.worker import Interceptor, Replayer, WorkflowInterceptorClassInput

from stretto.activities.registry import HANDLERS
from stretto.activities.runtime.call import Call, in_thread
from stretto.activities.runtime.services import Services
from stretto.activities.today import Today
from stretto.core.data.errors import StrettoError
from stretto.core.data.failures import describe
from stretto.core.wire.calls import BlobLoad, CallKind, CallNote, Outcome
from stretto.core.wire.payloads import pack
from stretto.core.wire.plans import Plan
from stretto.core.wire.reuse import Basis, Rehearsal
from stretto.core.wire.runs import RUN_WORKFLOW, RunRequest
from stretto.workflows.entry import RunWorkflow
from stretto.workflows.runtime.host import HOST


async def rehearse(
    temporal: Client, services: Services, id: str, request: RunRequest, drafts: dict[str, bytes]
) -> Rehearsal:
    """`drafts` are the blobs of journals that were not stored."""
    plan = request.plan or services.catalog.plan_for(request.name, request.ad_hoc)
    host = _Host(temporal, services, id, drafts)
    replayer = Replayer(
        workflows=[RunWorkflow],
        interceptors=[host],
        build_id="stretto",
        runtime=temporal.service_client.config.runtime,
        debug_mode=True,  # all of it is one workflow task, however long
    )
    history = _first_task(id, request.model_copy(update={"plan": plan}))
    replay = replayer.replay_workflow(history, raise_on_replay_failure=False)
    # In that mode, it blocks its event loop.
    await asyncio.wrap_future(in_thread(lambda: asyncio.run(replay)))
    return host.found


def _first_task(id: str, request: RunRequest) -> WorkflowHistory:
    start, scheduled, started = events = [HistoryEvent(event_id=n) for n in (1, 2, 3)]
    for event in events:
        event.event_time.FromNanoseconds(time.time_ns())
    start.event_type = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED
    about = start.workflow_execution_started_event_attributes
    about.workflow_type.name = about.task_queue.name = RUN_WORKFLOW
    about.original_execution_run_id = about.first_execution_run_id = str(uuid.uuid4())
    about.input.payloads.append(pack(request).payload)
    if request.parent:
        about.parent_workflow_execution.workflow_id = id
    scheduled.event_type = EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED
    scheduled.workflow_task_scheduled_event_attributes.attempt = 1
    started.event_type = EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED
    started.workflow_task_started_event_attributes.scheduled_event_id = 2
    return WorkflowHistory(id, events)


class _Host(Interceptor):
    """Workflow code calls it from a thread of its own, and waits for the event loop's answer."""

    def __init__(
        self, temporal: Client, services: Services, id: str, drafts: dict[str, bytes]
    ) -> None:
        self._temporal, self._services, self._id, self._drafts = temporal, services, id, drafts
        self._loop = asyncio.get_running_loop()
        self.catalog, self.rehearsal, self.found = services.catalog, self, Rehearsal()

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> None:
        input.unsafe_extern_functions[HOST] = lambda: self

    def perform(self, kind: CallKind, request: BaseModel, note: CallNote) -> Outcome:
        if isinstance(request, BlobLoad) and request.blob in self._drafts:
            return Outcome(value=json.loads(self._drafts[request.blob]))

        async def handle() -> Any:
            return await HANDLERS[kind][1](request, Call(note, self._services, Basis()))

        try:
            return Outcome(value=pydantic_core.to_jsonable_python(self._wait_for(handle())))
        except StrettoError as error:
            return Outcome(error=describe(error, note.path))

    def child(self, request: RunRequest) -> Rehearsal:
        return self._wait_for(
            rehearse(self._temporal, self._services, self._id, request, self._drafts)
        )

    def report(self, rehearsal: Rehearsal) -> None:
        self.found = rehearsal

    def basis(self, run_id: str, subject: str, context: str) -> Basis:
        return self._services.get(Today).subject(run_id, subject, context)

    def admit(self, plan: Plan) -> None:
        """Whoever asked for the rehearsal has."""

    def span(self, run: str, path: str, plan: Plan) -> AbstractContextManager[None]:
        return nullcontext()

    def _wait_for[T](self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
