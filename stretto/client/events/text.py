"""Turns what a model call has streamed into events, each piece once."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from stretto.activities.runtime.deltas import Excerpt, ToolUse
from stretto.core.wire.calls import CallNote
from stretto.core.wire.events import Event, TextDelta, TextVoid, ToolFinished, ToolStarted, brief
from stretto.core.wire.turns import Reply


@dataclass
class Progress:
    """How much of one call a reader has been told. It travels in the cursor."""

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


class Telling:
    """Its methods move `progress` on just before they yield the event that says so."""

    def __init__(self, note: CallNote, progress: Progress) -> None:
        self.note, self.progress = note, progress

    def live(self, excerpt: Excerpt) -> Iterator[Event]:
        """What follows a gap is left for the end of the call."""
        now = datetime.now(UTC)
        if excerpt.origin != self.progress.origin:
            yield from self._start_over(now)
            self.progress.origin = excerpt.origin
        yield from self._tools(excerpt.tools, now)
        if excerpt.offset <= self.progress.length:
            yield from self._text(excerpt.text[self.progress.length - excerpt.offset :], now)

    def rest(self, reply: Reply | None, at: datetime) -> Iterator[Event]:
        """At the end of the call. There is no reply if it failed."""
        if reply is None:
            yield from self._start_over(at)
            return
        tools = {
            number: ToolUse(
                id=t.id, name=t.name, arguments=brief(t.arguments), done=True, is_error=t.is_error
            )
            for number, t in enumerate(reply.tool_calls)
        }
        yield from self._tools(tools, at)
        told = self.progress
        if len(reply.text) < told.length or _checksum(reply.text[: told.length]) != told.checksum:
            yield from self._void(at)
        yield from self._text(reply.text[told.length :], at)

    def _start_over(self, at: datetime) -> Iterator[Event]:
        self.progress.tools, self.progress.running = 0, set()
        yield from self._void(at)

    def _void(self, at: datetime) -> Iterator[Event]:
        if self.progress.length:
            self.progress.length = self.progress.checksum = 0
            yield TextVoid(**about(self.note, at))

    def _text(self, text: str, at: datetime) -> Iterator[Event]:
        if text:
            self.progress.length += len(text)
            self.progress.checksum = _checksum(text, self.progress.checksum)
            yield TextDelta(text=text, **about(self.note, at))

    def _tools(self, tools: dict[int, ToolUse], at: datetime) -> Iterator[Event]:
        told, call = self.progress, about(self.note, at)
        for number, tool in tools.items():
            if number == told.tools:
                told.tools += 1
                told.running.add(number)
                yield ToolStarted(id=tool.id, tool=tool.name, arguments=tool.arguments, **call)
            if tool.done and number in told.running:
                told.running.remove(number)
                yield ToolFinished(id=tool.id, tool=tool.name, is_error=tool.is_error, **call)


def about(note: CallNote, at: datetime) -> dict[str, Any]:
    """The fields that all events of a call share."""
    return {
        "path": note.path,
        "span": note.span,
        "attempt": note.attempt,
        "call": note.key[:10],
        "time": at,
    }


def _checksum(text: str, so_far: int = 0) -> int:
    return zlib.crc32(text.encode(), so_far)
