"""Turns what a model call has streamed into events, each piece once."""

import zlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from temporalio.client import WorkflowExecutionDescription as Description
from temporalio.common import RawValue

from stretto.activities.runtime.deltas import Excerpt, ToolUse
from stretto.client.history.histories import LiveHistories
from stretto.core.wire.calls import CallNote
from stretto.core.wire.events import Event, TextDelta, TextVoid, ToolFinished, ToolStarted, brief
from stretto.core.wire.payloads import unpack
from stretto.core.wire.turns import Reply


@dataclass
class Progress:
    """How much of one call a reader has been told. It travels in the cursor.

    It moves on just before a method yields the event that says so.
    """

    origin: str = ""
    length: int = 0
    checksum: int = 0
    tools: int = 0
    running: set[int] = field(default_factory=set)

    def __str__(self) -> str:
        numbers = (self.length, self.checksum, self.tools, *sorted(self.running))
        return ".".join([self.origin, *(f"{number:x}" for number in numbers)])

    @staticmethod
    def parse(text: str) -> Progress:
        origin, *numbers = text.split(".")
        length, checksum, tools, *running = (int(number, 16) for number in numbers)
        return Progress(origin, length, checksum, tools, set(running))

    def live(self, note: CallNote, excerpt: Excerpt) -> Iterator[Event]:
        """What follows a gap is left for the end of the call."""
        call = about(note, datetime.now(UTC))
        if excerpt.origin != self.origin:
            yield from self._start_over(call)
            self.origin = excerpt.origin
        yield from self._tools(excerpt.tools, call)
        if excerpt.offset <= self.length:
            yield from self._text(excerpt.text[self.length - excerpt.offset :], call)

    def rest(self, note: CallNote, reply: Reply | None, at: datetime) -> Iterator[Event]:
        """At the end of the call. There is no reply if it failed."""
        call = about(note, at)
        if reply is None:
            yield from self._start_over(call)
            return
        tools = {
            number: ToolUse(
                id=t.id, name=t.name, arguments=brief(t.arguments), done=True, is_error=t.is_error
            )
            for number, t in enumerate(reply.tool_calls)
        }
        yield from self._tools(tools, call)
        told = reply.text[: self.length]
        if len(told) < self.length or zlib.crc32(told.encode()) != self.checksum:
            yield from self._void(call)
        yield from self._text(reply.text[self.length :], call)

    def _start_over(self, call: dict[str, Any]) -> Iterator[Event]:
        self.tools, self.running = 0, set()
        yield from self._void(call)

    def _void(self, call: dict[str, Any]) -> Iterator[Event]:
        if self.length:
            self.length = self.checksum = 0
            yield TextVoid(**call)

    def _text(self, text: str, call: dict[str, Any]) -> Iterator[Event]:
        if text:
            self.length += len(text)
            self.checksum = zlib.crc32(text.encode(), self.checksum)
            yield TextDelta(text=text, **call)

    def _tools(self, tools: dict[int, ToolUse], call: dict[str, Any]) -> Iterator[Event]:
        for number, tool in tools.items():
            if number == self.tools:
                self.tools += 1
                self.running.add(number)
                yield ToolStarted(id=tool.id, tool=tool.name, arguments=tool.arguments, **call)
            if tool.done and number in self.running:
                self.running.remove(number)
                yield ToolFinished(id=tool.id, tool=tool.name, is_error=tool.is_error, **call)


async def excerpts(source: LiveHistories, run: Description) -> AsyncIterator[tuple[str, Excerpt]]:
    """The id and the latest heartbeat of each model call in progress."""
    for pending in run.raw_description.pending_activities:
        details = pending.heartbeat_details.payloads
        if details and pending.activity_type.name == "stretto.model":
            [raw] = await source.converter.decode(details[:1], [RawValue])
            yield pending.activity_id, unpack(Excerpt, raw)


def about(note: CallNote, at: datetime) -> dict[str, Any]:
    """The fields that all events of a call share."""
    return {
        "path": note.path,
        "span": note.span,
        "attempt": note.attempt,
        "call": note.key[:10],
        "time": at,
    }
