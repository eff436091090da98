"""Walks a run's histories: its own, and those of all the workflows under it."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from temporalio.api.history.v1 import History, HistoryEvent
from temporalio.converter import DataConverter

from stretto.activities.storage.stores import StoreFailed
from stretto.client.history.histories import Histories, records
from stretto.client.history.records import (
    ChildLost,
    ChildStarted,
    Closed,
    Continued,
    Reader,
    Record,
    Started,
    is_our_child,
)
from stretto.core.data.errors import RunNotFound, StepError

_READ_AHEAD = 8


@dataclass(frozen=True)
class Workflow:
    id: str
    run_id: str
    events: list[HistoryEvent]

    @cached_property
    def encoded(self) -> bytes:
        return History(events=self.events).SerializeToString()

    @property
    def task_queue(self) -> str:
        return self.events[0].workflow_execution_started_event_attributes.task_queue.name

    async def lineage(self, converter: DataConverter) -> str | None:
        """None if its input can't be read, in which case it has made no call."""
        try:
            [started] = await Reader(self.id, converter).read(self.events[0])
        except StoreFailed:
            raise
        except StepError, ValueError:
            return None
        assert isinstance(started, Started)
        return started.lineage

    def children(self) -> Iterator[tuple[str, str]]:
        for event in self.events:
            if event.HasField("child_workflow_execution_started_event_attributes"):
                child = event.child_workflow_execution_started_event_attributes.workflow_execution
                if is_our_child(child.workflow_id):
                    yield child.workflow_id, child.run_id
        if later := event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id:
            yield self.id, later


async def workflows(source: Histories, waiting: list[tuple[str, str]]) -> AsyncIterator[Workflow]:
    """Takes them from the list, which may grow, and leaves out those past the retention."""

    async def read(id: str, run_id: str) -> Workflow | None:
        try:
            return Workflow(id, run_id, [event async for event in source.events(id, run_id)])
        except RunNotFound:
            return None

    while some := waiting[:_READ_AHEAD]:
        del waiting[:_READ_AHEAD]
        for workflow in filter(None, await asyncio.gather(*(read(*each) for each in some))):
            yield workflow


async def family(source: Histories, id: str, run_ids: Iterable[str]) -> AsyncIterator[Workflow]:
    """These runs and all workflows under them, each once, and each after its parent."""
    waiting = [(id, run_id) for run_id in run_ids]
    seen = set(waiting)
    async for workflow in workflows(source, waiting):
        yield workflow
        waiting += [child for child in workflow.children() if child not in seen]
        seen.update(workflow.children())


async def walk(
    source: Histories, id: str, run_id: str | None, *, stop: bool = False
) -> AsyncIterator[Record | None]:
    """A workflow's records, with each child's where it started, and None after each one's last.

    With `stop`, whatever is still open is ended before it is read.
    """

    async def read(id: str, run_id: str | None) -> list[Record]:
        found = [record async for record in records(source, id, run_id)]
        if not stop or isinstance(found[-1], Closed):
            return found
        later = [record.run_id for record in found if isinstance(record, Continued)]
        await source.stop(id, later[-1] if later else run_id)
        return [record async for record in records(source, id, run_id)]

    async def read_child(child: ChildStarted) -> list[Record]:
        try:
            return await read(child.id, child.run_id)
        except RunNotFound:
            return [ChildLost()]

    async def through(found: list[Record]) -> AsyncIterator[Record | None]:
        children = {each.id: each for each in found if isinstance(each, ChildStarted)}.values()
        # Children don't start in the order in which they were asked for.
        unread = [each for each in found if isinstance(each, ChildStarted) and each.run_id]
        ahead: list[list[Record]] = []
        for child in (child for child in children if stop and not child.run_id):
            await source.stop(child.id, None)  # it may have started, unknown to its parent
        for record in found:
            yield record
            if unread and record is unread[0]:
                ahead = ahead or await asyncio.gather(*map(read_child, unread[:_READ_AHEAD]))
                del unread[0]
                async for inner in through(ahead.pop(0)):
                    yield inner
        if isinstance(found[0], Started):
            yield None

    async for record in through(await read(id, run_id)):
        yield record
