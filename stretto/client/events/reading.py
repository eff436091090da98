"""A run's events: what its histories record, and between that what its calls stream."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from datetime import UTC, datetime
from typing import Any, get_args

from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from stretto.activities.runtime.deltas import Excerpt, Hub
from stretto.activities.runtime.heartbeats import WATCH_TERM, ask_for_text
from stretto.activities.storage.blobs import Blobs
from stretto.client.connection import Connection
from stretto.client.events.order import Feed, Merge, Position
from stretto.client.events.text import Progress, about, excerpts
from stretto.client.history import records
from stretto.client.history.histories import LiveHistories
from stretto.core.data.errors import RunNotFound, UsageError
from stretto.core.wire.calls import CallNote, LogEntry
from stretto.core.wire.events import CallFinished, CallStarted, Event, RunFinished, RunStarted
from stretto.core.wire.turns import Reply
from stretto.workers.private_queue import is_private

MAX_STREAMING = 32
"""Calls whose text a reader gets live at one time. The cursor has an entry for each."""
_POLL = 0.25

_TYPES: dict[str, Any] = {
    kind.model_fields["type"].default: kind for kind in get_args(get_args(Event)[0])
}


async def read_events(
    connection: Connection,
    id: str,
    run_id: str | None,
    cursor: str | None,
    follow: bool,
) -> AsyncGenerator[Event]:
    source = LiveHistories(connection.temporal)
    hub = connection.services.get(Hub) if connection.services else None
    teller = _Teller(id, hub, cursor)
    root = await source.describe(id, run_id)
    going = root.status == WorkflowExecutionStatus.RUNNING
    root = await source.first_history(root)
    until = time.time_ns() if going and not follow else None
    bell = asyncio.Event()
    with contextlib.ExitStack() as stack:
        merge = stack.enter_context(contextlib.closing(Merge(source, root, bell)))
        if follow and going:
            asking = teller.keep_asking(source, connection.blobs, root.task_queue, bell)
            stack.callback(asyncio.create_task(asking).cancel)
            if hub:
                stack.enter_context(hub.ringing(id, bell))
        while True:
            bell.clear()
            while taken := merge.take():
                position, record, feed = taken
                for event in teller.recorded(position, record, feed):
                    yield event
                if feed.number == 0 and isinstance(record, records.Closed):
                    return
                if until and position.nanoseconds > until:  # a busy run is never caught up with
                    return
            if merge.exhausted or (until and merge.caught_up):
                return
            if follow and going:
                for event in teller.streamed():
                    yield event
            await bell.wait()


class _Teller:
    """Knows what the reader has been told, which is what a cursor says."""

    def __init__(self, id: str, hub: Hub | None, cursor: str | None) -> None:
        self._id, self._hub = id, hub
        self._told, progress = _parse(cursor)
        self._progress = defaultdict(Progress, progress)
        self._read = Position(0, 0, 0)
        self._name = ""
        self._open: dict[str, tuple[CallNote, Feed]] = {}
        self._heard: dict[str, Excerpt] = {}

    def recorded(self, position: Position, record: records.Record, feed: Feed) -> Iterator[Event]:
        at = datetime.fromtimestamp(position.nanoseconds / 1e9, UTC)
        self._read, new = position, position > self._told
        for name, reply in self._ending(record, feed):
            note, _ = self._open.pop(name)
            self._heard.pop(name, None)
            if new:
                yield from map(self._stamped, self._progress[name].rest(note, reply, at))
            self._progress.pop(name, None)
        match record:
            case records.Started(request) if feed.number == 0:
                self._name = request.name
                if new and not request.continued:  # any cursor is from a run that this one resumes
                    self._progress.clear()
            case records.CallStarted("model", note) if not note.quiet:
                self._open[_name(note)] = note, feed
        if new:
            self._told = position
            if event := self._event(record, feed, at):
                yield self._stamped(event)

    def streamed(self) -> Iterator[Event]:
        if self._read < self._told:
            return
        for name, (note, _) in self._open.items():
            progress = self._progress.get(name)
            if progress is None and len(self._progress) >= MAX_STREAMING:
                continue
            excerpt = self._heard.pop(name, None)
            if stream := self._hub and self._hub.stream(note):
                known = progress.length if progress and progress.origin == stream.origin else 0
                excerpt = stream.since(known)
            if excerpt:
                yield from map(self._stamped, self._progress[name].live(note, excerpt))

    async def keep_asking(
        self, source: LiveHistories, blobs: Blobs, queue: str, bell: asyncio.Event
    ) -> None:
        """Fetches the heartbeats of calls that run in other processes."""
        asked_at = 0.0
        while True:
            await asyncio.sleep(_POLL)
            if self._hub and is_private(queue) and queue in self._hub.queues:
                return
            far = [
                (n, f) for n, f in self._open.values() if not (self._hub and self._hub.stream(n))
            ]
            if bell.is_set():  # the reader is busy, or has stopped reading
                continue
            if far and time.time() > asked_at + WATCH_TERM / 2:
                asked_at = time.time()
                await ask_for_text(blobs, far[0][0].lineage)
            for feed in {feed for _, feed in far[:MAX_STREAMING]}:
                with contextlib.suppress(RPCError, RunNotFound):  # history has the last word
                    run = await source.describe(feed.id, feed.run_id)
                    async for key, excerpt in excerpts(source, run):
                        if (name := f"{key[:10]}{excerpt.attempt}") in self._open:
                            self._heard[name] = excerpt
                    bell.set()

    def _ending(self, record: records.Record, feed: Feed) -> list[tuple[str, Reply | None]]:
        """The model calls that this record ends, with their replies."""
        match record:
            case records.CallEnded("model", note, outcome) if not note.quiet:
                return [(_name(note), None if outcome.error else Reply(**outcome.value))]
            case records.Closed():
                cut_off = self._open.items()
                return [(name, None) for name, (_, f) in cut_off if feed.number in (0, f.number)]
        return []

    def _event(self, record: records.Record, feed: Feed, at: datetime) -> Event | None:
        match record:
            case LogEntry() if kind := _TYPES.get(record.type):
                place = {"path": record.path, "span": record.span, "time": record.at}
                event: Event = kind.model_validate(record.data | place)
                return event
            case records.CallStarted(kind, note) if _shown(kind, note):
                return CallStarted(kind=kind, **about(note, at))
            case records.CallEnded(kind, note, outcome) if _shown(kind, note):
                error = outcome.error
                stopped = error and error.kind == "cancelled"
                return CallFinished(
                    kind=kind,
                    status="cancelled" if stopped else "failed" if error else "completed",
                    model=outcome.value["model"] if kind == "model" and not error else None,
                    usage=outcome.spend.usage,
                    error=error,
                    **about(note, at),
                )
            case records.Started(request) if feed.number == 0 and not request.continued:
                resumed = request.journal is not None
                return RunStarted(id=self._id, resumed=resumed, path=self._name, time=at)
            case records.Closed(result) if feed.number == 0:
                return RunFinished(status=result.status, result=result, path=self._name, time=at)
        return None

    def _stamped(self, event: Event) -> Event:
        calls = (f"{name}-{progress}" for name, progress in self._progress.items())
        cursor = "_".join([".".join(f"{number:x}" for number in self._told), *calls])
        return event.model_copy(update={"cursor": cursor})


def _shown(kind: str, note: CallNote) -> bool:
    return not note.quiet and kind != "seat"


def _name(note: CallNote) -> str:
    return f"{note.key[:10]}{note.attempt}"


def _parse(cursor: str | None) -> tuple[Position, dict[str, Progress]]:
    try:
        position, *calls = (cursor or "0.0.0").split("_")
        told = Position(*(int(number, 16) for number in position.split(".")))
        return told, {name: Progress.parse(text) for name, text in (c.split("-") for c in calls)}
    except ValueError, TypeError, AttributeError:
        raise UsageError(
            f"{str(cursor)[:60]!r} is not a cursor. Pass the `cursor` of the last event you got."
        ) from None
