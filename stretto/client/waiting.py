"""Waits for a run to close, and never in vain."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from typing import Any

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowExecutionStatus, WorkflowHistoryEventFilterType
from temporalio.service import RPCError

from stretto.client.connection import Connection
from stretto.client.history.histories import LiveHistories, end_of, final_key, known
from stretto.client.history.records import Closed, Reader
from stretto.client.liveness import has_worker, latest_state
from stretto.core.data.errors import ErrorInfo, RunNotFound, ServerError, UsageError
from stretto.core.data.results import Result
from stretto.core.wire.outages import MAX_OUTAGE, Outage
from stretto.core.wire.payloads import unpack
from stretto.core.wire.runs import WAITING
from stretto.workers.early_results import Close
from stretto.workers.private_queue import is_private, served_here

_CHECK_EVERY = 3
_STUCK_AFTER = 4
_CHILDREN = 4

log = logging.getLogger("stretto")


@dataclass(frozen=True)
class OwnRun:
    """One that this process's worker runs, and that can therefore give its result early."""

    lineage: str
    step: object
    """Keeps its code registered, since a close that Temporal refuses takes a replay."""

    def note(self, connection: Connection, run_id: str) -> bool:
        return connection.blobs.note_now(final_key(self.lineage, run_id), b"{}")


async def closed(
    connection: Connection,
    id: str,
    run_id: str | None,
    waits: asyncio.Event | None = None,
    own: OwnRun | None = None,
) -> Closed:
    """If a reset or a resume takes over from this run, that one's end is the answer.

    `waits` is set once the run is seen to wait for a person.
    """
    source = LiveHistories(connection.temporal)
    watch = _Watch(connection, id, run_id)
    poll = asyncio.create_task(_close_event(connection, id, run_id))
    watching = asyncio.create_task(watch.keep_checking(waits))
    close = Close(id, poll, lambda: bool(own and run_id and own.note(connection, run_id)))
    if own and run_id:
        close.expect(run_id)
    ends: list[asyncio.Future[Any]] = [poll, watching, close.given]
    try:
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        if not close.given.done():
            close.note = lambda: False
            poll.cancel()
    if close.given.done():
        return Closed(unpack(Result, close.commands[-1].complete_workflow_execution.result))
    if not poll.done():
        watching.result()
    event = poll.result()
    if later := event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id:
        return await closed(connection, id, later, own=own)
    if event.event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_TERMINATED:
        await asyncio.sleep(0 if watch.stuck else 1)  # a resume needs a moment to start
        latest = await source.describe(id)
        if latest.status == WorkflowExecutionStatus.RUNNING or run_id not in (None, latest.run_id):
            return await closed(connection, id, latest.run_id, waits)
    if event.event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CANCELED:
        end = await end_of(source, id, run_id)  # its partial result comes before its close
    else:
        *_, end = await Reader(id, source.converter).read(event)  # type: ignore[assignment]
    assert isinstance(end, Closed)
    if watch.stuck:
        end.result.status, end.result.error = "failed", ErrorInfo(kind="error", message=watch.stuck)
    return end


async def _close_event(connection: Connection, id: str, run_id: str | None) -> HistoryEvent:
    handle = connection.temporal.get_workflow_handle(id, run_id=run_id)
    only_close = WorkflowHistoryEventFilterType.CLOSE_EVENT
    outage = Outage()
    while True:
        try:
            with known(id):
                async for event in handle.fetch_history_events(
                    wait_new_event=True, event_filter_type=only_close, skip_archival=True
                ):
                    return event
        except RPCError as error:
            try:
                await outage.wait(error)
            except RPCError:
                raise ServerError(
                    f"Temporal gave no answer about this run ({error}), and a client waits "
                    f"{MAX_OUTAGE} s at most. When it is back: stretto resume {id}"
                ) from None


class _Watch:
    """Looks for the reasons why a run would never close."""

    def __init__(self, connection: Connection, id: str, run_id: str | None) -> None:
        self._connection, self._id, self._run_id = connection, id, run_id
        self._source = LiveHistories(connection.temporal)
        self._warned: set[str] = set()
        self._failing: dict[str, bool] = {}
        self.stuck, self.waits = "", False

    async def keep_checking(self, waits: asyncio.Event | None) -> None:
        while True:
            await asyncio.sleep(_CHECK_EVERY)
            with contextlib.suppress(RPCError):  # the wait for its close deals with an outage
                await self._check(self._id, self._run_id)
            if waits and self.waits:
                waits.set()

    async def _check(self, id: str, run_id: str | None) -> None:
        run = await latest_state(self._connection, id, run_id)
        task = run.raw_description.pending_workflow_task
        if run.status != WorkflowExecutionStatus.RUNNING:
            return
        self.waits |= bool(await run.memo_value(WAITING, 0))
        own = run.task_queue in served_here  # so no mended code can ever take it over
        failing = task.attempt >= (_STUCK_AFTER if own else 2) and id not in self._warned
        # Tries also time out while Temporal is out of reach, so the next look must see the same.
        before, self._failing[id] = self._failing.get(id), failing
        if failing and (before or not own) and (cause := await self._task_failure(id, run.run_id)):
            if own:
                self.stuck = f"its workflow code keeps failing: {cause}" * (id == self._id)
                handle = self._connection.temporal.get_workflow_handle(id, run_id=run.run_id)
                await handle.terminate(reason="its workflow code keeps failing")
                return
            self._warned.add(id)
            log.warning("run %s is stuck until a worker has mended code: %s", id, cause)
        unclaimed = task.attempt > 0 and not task.HasField("started_time")
        queue = run.task_queue
        if is_private(queue):
            if id == self._id and not await has_worker(self._connection, run):
                raise UsageError(
                    f'the process that ran "{id}" has ended. Carry on with: stretto resume {id}'
                )
        elif (
            unclaimed and queue not in self._warned and not await has_worker(self._connection, run)
        ):
            self._warned.add(queue)
            log.warning(
                'run %s is waiting for a worker. Start one: stretto worker --task-queue "%s"',
                id,
                queue,
            )
        for child in run.raw_description.pending_children[:_CHILDREN]:
            with contextlib.suppress(RunNotFound):  # it is only just starting
                await self._check(child.workflow_id, child.run_id or None)

    async def _task_failure(self, id: str, run_id: str) -> str | None:
        """Why the latest workflow task failed, unless it only timed out with its worker."""
        failure = None
        async for event in self._source.events(id, run_id):
            if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED:
                failure = event.workflow_task_failed_event_attributes.failure
            elif event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
                failure = None
        return str(await self._source.converter.decode_failure(failure))[:500] if failure else None
