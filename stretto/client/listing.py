"""The runs that the server knows."""

import asyncio
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import get_args

from temporalio.api.enums.v1 import EventType
from temporalio.client import WorkflowExecution

from stretto.client import waiting
from stretto.client.connection import Connection
from stretto.client.handle import status_of
from stretto.client.history.histories import LiveHistories, narrowed_to, start_of
from stretto.client.history.progress import progress
from stretto.client.liveness import latest_state
from stretto.core.data.errors import DefinitionError, RunNotFound, StepError, UsageError, suggest
from stretto.core.data.plain import Data
from stretto.core.data.results import Status
from stretto.core.data.usage import UNKNOWN, Usage
from stretto.core.wire.runs import PLAN_ACTIVITY, PROJECT, REHEARSAL, RUN_WORKFLOW, STEP
from stretto.workers import private_queue
from stretto.workers.worker import IDENTITY

_STATES = {
    "running": "'Running'",
    "waiting": "'Running'",
    "completed": "'Completed'",
    "failed": "'Failed', 'TimedOut'",
    "cancelled": "'Canceled', 'Terminated'",
}
_AT_ONCE = 20
_UNREADABLE = (DefinitionError, StepError, ValueError, KeyError)
"""A run may be damaged, need a key or a codec, or have its blobs in another store."""


class RunInfo(Data):
    """The latest run under an id. `usage` is what it has spent so far, earlier runs included."""

    id: str
    step: str
    status: Status
    orphaned: bool
    """It counts as running, but its process has ended. Resume it."""
    project: str
    """The project's folder, or the task queue of a run that was sent to standing workers."""
    started: datetime
    ended: datetime | None
    usage: Usage


async def list_runs(
    connection: Connection,
    status: Status | None,
    step: str | None,
    project: str | os.PathLike[str] | None,
    limit: int,
) -> list[RunInfo]:
    if limit < 1:
        raise UsageError(f"the limit is {limit}. Ask for at least 1 run.")
    query = ["ParentWorkflowId IS NULL"]
    if status is not None:
        if status not in _STATES:
            raise UsageError(f'"{status}" is not a status.{suggest(status, get_args(Status))}')
        query.append(f"ExecutionStatus IN ({_STATES[status]})")
    if step is not None:
        query.append(f"({narrowed_to('WorkflowType', step)} OR WorkflowType = '{RUN_WORKFLOW}')")
    reader = _Reader(connection)
    found: dict[str, RunInfo] = {}
    batch: list[WorkflowExecution] = []

    async def take_batch() -> None:
        for info in await asyncio.gather(*(reader.info(run, status, step) for run in batch)):
            if info:
                found.setdefault(info.id, info)
        batch.clear()

    async for run in connection.temporal.list_workflows(" AND ".join(query), page_size=200):
        if _belongs(await _project_of(run), project) and await reader.is_strettos(run):
            batch.append(run)
        if len(batch) >= min(_AT_ONCE, limit - len(found)):
            await take_batch()
            if len(found) >= limit:
                break
    await take_batch()
    return sorted(found.values(), key=lambda info: (not info.ended, info.started), reverse=True)


async def is_strettos(connection: Connection, run: WorkflowExecution) -> bool:
    return await _Reader(connection).is_strettos(run)


async def _project_of(run: WorkflowExecution) -> str:
    return str(await _memo(run, PROJECT, run.task_queue))


async def _memo(run: WorkflowExecution, name: str, default: str) -> object:
    with suppress(*_UNREADABLE):
        return await run.memo_value(name, default)
    return default


def _belongs(place: str, project: str | os.PathLike[str] | None) -> bool:
    """A folder matches by its path, and also stands for the queue of its name."""
    if project is None or os.fspath(project) in (place, Path(place).name):
        return True
    folder = Path(project).expanduser().resolve()
    return place in (str(folder), folder.name)


class _Reader:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._source = LiveHistories(connection.temporal)
        self._kinds: dict[tuple[str, str], bool] = {}

    async def is_strettos(self, run: WorkflowExecution) -> bool:
        """A namespace may hold other workflows, and a plain client's run has no label of ours."""
        if run.workflow_type == REHEARSAL:
            return False
        if run.workflow_type == RUN_WORKFLOW or STEP in run.raw_info.memo.fields:
            return True
        kind = run.workflow_type, run.task_queue
        if kind not in self._kinds and (ours := await self._served_by_us(run)) is not None:
            self._kinds[kind] = ours
        return self._kinds.get(kind, False)

    async def _served_by_us(self, run: WorkflowExecution) -> bool | None:
        """None until a worker has taken it."""
        ours = None
        try:
            async for event in self._source.events(run.id, run.run_id):
                if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED and not ours:
                    worker = event.workflow_task_completed_event_attributes.identity
                    ours = worker.startswith(IDENTITY)
                elif ours is not None:  # a run by name begins with looking up its plan
                    details = event.marker_recorded_event_attributes.SerializeToString()
                    return ours or PLAN_ACTIVITY.encode() in details
        except RunNotFound:
            pass
        return ours

    async def info(
        self, listed: WorkflowExecution, wanted: Status | None, step: str | None
    ) -> RunInfo | None:
        """None unless this is the latest run of its id, and has the wanted status and step."""
        try:
            run = await latest_state(self._connection, listed.id)  # the index lags; this does not
            status = await status_of(run)
            if run.run_id != listed.run_id or wanted not in (None, status):
                return None
            if step not in (None, name := await self._step_of(run)):
                return None
            usage = await self._usage(run, status)
        except RunNotFound:  # deleted just now
            return None
        gone = private_queue.is_served(self._connection.home, run.task_queue) is False
        return RunInfo(
            id=run.id,
            step=name,
            status=status,
            orphaned=gone and run.close_time is None,
            project=await _project_of(run),
            started=run.start_time,
            ended=run.close_time,
            usage=usage,
        )

    async def _step_of(self, run: WorkflowExecution) -> str:
        name = await _memo(run, STEP, run.workflow_type)
        try:
            if name == RUN_WORKFLOW:
                return (await start_of(self._source, run.id, run.run_id)).request.name
        except _UNREADABLE:
            pass  # its input was refused
        return str(name)

    async def _usage(self, run: WorkflowExecution, status: Status) -> Usage:
        try:
            if status == "completed":
                return (await waiting.closed(self._connection, run.id, run.run_id)).result.usage
            return (await progress(self._connection, run.id, run.run_id)).usage
        except _UNREADABLE:
            return UNKNOWN
