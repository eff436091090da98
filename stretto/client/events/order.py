"""Merges the histories of a run's workflows into one order, the same live and afterwards.

Records are ordered by the time at which the server wrote them. One is let out only when no open
workflow can still come up with an earlier one.
"""

import asyncio
import contextlib
import time
from collections import deque
from itertools import islice
from typing import NamedTuple

from temporalio.client import WorkflowExecutionDescription
from temporalio.service import RPCError

from stretto.client.history.histories import TENTATIVE, LiveHistories
from stretto.client.history.records import ChildStarted, Closed, Continued, Reader, Record
from stretto.core.data.errors import RunNotFound
from stretto.core.wire.outages import Outage

_READ_AHEAD, _CHILDREN_AHEAD = 200, 8
_SETTLE = 0.05
"""Seconds by which the clocks of a cluster's hosts may differ."""
_PAUSE_PER_WORKFLOW = 0.01


class Position(NamedTuple):
    nanoseconds: int
    workflow: int
    record: int


class Feed:
    """One workflow's records, read a little ahead."""

    def __init__(self, id: str, run_id: str, start: int) -> None:
        self.id, self.run_id, self.number = id, run_id, -1
        self.ready: deque[tuple[Position, Record]] = deque()
        self.clock = start
        self.ended = False
        self.room = asyncio.Event()
        self.events_read = 0
        self.length: int | None = None
        """How many events the server last said there are."""
        self.complete_until = 0
        """No event after `length` has a time up to this."""

    @property
    def behind(self) -> bool:
        return self.length is None or self.events_read < self.length


class Merge:
    """Sets `bell` whenever `take` may have more to give."""

    def __init__(
        self, source: LiveHistories, root: WorkflowExecutionDescription, bell: asyncio.Event
    ) -> None:
        self._source, self._bell, self._outage = source, bell, Outage()
        self._feeds: list[Feed] = []
        self._opened = 0
        self._early: dict[str, Feed] = {}
        """By run id: children that are being read, and whose start is yet to be taken."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._confirming: asyncio.Task[None] | None = None
        self._open(root.id, root.run_id, 0).length = root.history_length

    @property
    def exhausted(self) -> bool:
        return not self._feeds

    @property
    def caught_up(self) -> bool:
        return not any(feed.ready or feed.behind for feed in self._feeds)

    def take(self) -> tuple[Position, Record, Feed] | None:
        """The next record, if it is known yet."""
        if self._failure:
            raise self._failure
        self._feeds = [feed for feed in self._feeds if feed.ready or not feed.ended]
        first = min((f for f in self._feeds if f.ready), key=lambda f: f.ready[0][0], default=None)
        if first is None:
            return None
        position, record = first.ready[0]
        at = position.nanoseconds
        silent = [feed for feed in self._feeds if not feed.ready and feed.clock <= at]
        if any(feed.behind for feed in silent):
            return None
        if any(feed.complete_until < at for feed in silent):
            if self._confirming is None or self._confirming.done():
                self._confirming = self._keep(asyncio.create_task(self._confirm()))
            return None
        first.ready.popleft()
        first.room.set()
        if isinstance(record, ChildStarted) and record.run_id:
            self._open(record.id, record.run_id, at)
            coming = ((p, r) for p, r in first.ready if isinstance(r, ChildStarted) and r.run_id)
            for start, child in islice(coming, _CHILDREN_AHEAD):
                self._begin(child.id, child.run_id or "", start.nanoseconds)
        elif isinstance(record, Continued):
            self._open(first.id, record.run_id, at + 1).number = first.number
        return position, record, first

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _open(self, id: str, run_id: str, start: int) -> Feed:
        self._begin(id, run_id, start)
        self._feeds.append(feed := self._early.pop(run_id))
        feed.number, self._opened = self._opened, self._opened + 1
        feed.ready = deque((at._replace(workflow=feed.number), each) for at, each in feed.ready)
        return feed

    def _begin(self, id: str, run_id: str, start: int) -> None:
        if run_id not in self._early:
            self._early[run_id] = feed = Feed(id, run_id, start)
            self._keep(asyncio.create_task(self._read(feed)))

    def _keep(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        def ended(_: object) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                self._failure = task.exception() or self._failure
            self._bell.set()

        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    async def _read(self, feed: Feed) -> None:
        reader, count = Reader(feed.id, self._source.converter), 0
        try:
            if feed.length is None:
                await self._measure(feed, 0)
            async for event in self._source.events(feed.id, feed.run_id, follow=True):
                records = await reader.read(event)
                if event.event_type not in TENTATIVE:
                    # An event that waited for a workflow task to end has an earlier time.
                    feed.clock = max(feed.clock, event.event_time.ToNanoseconds())
                for record in records:
                    count += 1
                    feed.ready.append((Position(feed.clock, feed.number, count), record))
                    feed.ended = isinstance(record, Closed | Continued)
                feed.events_read = event.event_id
                self._bell.set()
                while len(feed.ready) > _READ_AHEAD:
                    feed.room.clear()
                    await feed.room.wait()
        except RunNotFound:
            if feed.number == 0:  # a child may be past the server's retention
                raise
        feed.ended = True

    async def _confirm(self) -> None:
        """Learns that the silent workflows have nothing as early as what the others have."""
        seen = max(feed.clock for feed in self._feeds)
        pause = _SETTLE + _PAUSE_PER_WORKFLOW * len(self._feeds)
        if abs(time.time() - seen / 1e9) < 5:  # what is older has settled
            await asyncio.sleep(pause)
        with contextlib.suppress(RunNotFound):  # its own reader finds that out too
            await asyncio.gather(*(self._measure(f, seen) for f in self._feeds if not f.ended))

    async def _measure(self, feed: Feed, seen: int) -> None:
        try:
            described = await self._source.describe_history(feed.id, feed.run_id)
            feed.length, feed.complete_until = described.history_length, seen
        except RPCError as error:
            feed.length = feed.length or 0
            await self._outage.wait(error)
