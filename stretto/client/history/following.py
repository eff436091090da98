"""Hears of each row as it ends. Far cheaper than a run's full events, which are put in order."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from temporalio.api.enums.v1 import EventType

from stretto.client.history.histories import LiveHistories
from stretto.client.history.records import ChildStarted, Reader, Record
from stretto.core.data.plain import Json
from stretto.core.wire.calls import LogEntry

_SHARDS_AT_ONCE = 64
_SHORT_HISTORY = 200
_LAG = 0.5
_BUSY_SIGN = EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED
_OF_USE = {
    EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED,
    EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED,
    EventType.EVENT_TYPE_WORKFLOW_PROPERTIES_MODIFIED,
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED,
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_FAILED,
}


class _Terminated(Exception):
    """Its shards may have no worker left to close them."""


async def follow_rows(
    source: LiveHistories,
    id: str,
    run_id: str | None,
    name: str,
    on_row: Callable[[dict[str, Json]], None],
) -> None:
    """Returns once the run has closed and all its rows are told."""
    room = asyncio.Semaphore(_SHARDS_AT_ONCE)

    async def follow(shard: ChildStarted) -> None:
        async with room:
            try:
                async for entry in _records(source, shard.id, shard.run_id):
                    if isinstance(entry, LogEntry) and (entry.type, entry.path) == (
                        "row_finished",
                        name,
                    ):
                        on_row(entry.data)
            except _Terminated:
                return

    try:
        async with asyncio.TaskGroup() as shards:
            async for record in _records(source, id, run_id):
                if isinstance(record, ChildStarted):
                    shards.create_task(follow(record))
    except* _Terminated:
        pass


async def _records(source: LiveHistories, id: str, run_id: str | None) -> AsyncIterator[Record]:
    reader = Reader(id, source.converter)
    async for event in source.events(id, run_id, follow=True):
        # The server answers a reader that keeps up once for every event, at a cost to the batch.
        if event.event_id > _SHORT_HISTORY and event.event_type == _BUSY_SIGN:
            age = time.time() - event.event_time.ToNanoseconds() / 1e9
            if 0 <= age < _LAG / 2:
                await asyncio.sleep(_LAG - age)
        if event.event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_TERMINATED:
            raise _Terminated
        if event.event_type in _OF_USE:
            for record in await reader.read(event):
                yield record
