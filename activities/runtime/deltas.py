"""A call's text as it streams. Deltas never enter history.

Readers fetch what they lack from the call's own buffer, so nothing queues up for a slow one.
"""

import asyncio
import io
import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from temporalio.common import RawValue

from stretto.activities.runtime.model_text import whole_characters
from stretto.activities.runtime.services import Services
from stretto.core.data.plain import Data, Json
from stretto.core.data.results import ToolCall
from stretto.core.wire.calls import CallNote
from stretto.core.wire.events import brief
from stretto.core.wire.payloads import LARGE, pack

TAIL = 3000
"""Characters of text in a heartbeat."""
TAIL_TOOLS = 8

_dice = random.Random()  # of its own, since a user's step may seed the shared one


class ToolUse(Data):
    """One of a coding agent's own tools."""

    id: str
    name: str
    arguments: Json = None
    done: bool = False
    is_error: bool = False


class Excerpt(Data):
    """The end of what a call has streamed so far."""

    origin: str = ""
    """Changes when the call starts over on another worker."""
    attempt: int = 1
    offset: int = 0
    text: str = ""
    tools: dict[int, ToolUse] = {}
    """By their number in the call."""
    limited: str = ""
    """The model for whose rate limit the call is waiting."""


class Hub:
    """The streams of one worker, for readers in its process."""

    def __init__(self, services: Services) -> None:
        self.streams: WeakValueDictionary[tuple[str, int], Stream] = WeakValueDictionary()
        self.bells: dict[str, set[asyncio.Event]] = {}
        self.queues: set[str] = set()
        """Those that this worker has had calls from."""

    def stream(self, note: CallNote) -> Stream | None:
        return self.streams.get((note.name, note.attempt))

    @contextmanager
    def ringing(self, run: str, bell: asyncio.Event) -> Iterator[None]:
        """Sets `bell` whenever a call of this run has more to tell."""
        self.bells.setdefault(run, set()).add(bell)
        try:
            yield
        finally:
            self.bells[run].remove(bell)
            if not self.bells[run]:
                del self.bells[run]


class Stream:
    def __init__(self, note: CallNote, services: Services) -> None:
        self.parts: list[str] = []
        self._note, self._secrets, self._hub = note, services.secrets, services.get(Hub)
        self._tools: dict[str, ToolUse] = {}
        self._clean = io.StringIO(newline="")
        self._cleaned_parts, self._held = 0, ""
        self.origin = ""
        self.fresh = False
        """Whether there is more than the last heartbeat carried."""
        self.limited: Callable[[], str] = str

    def text(self, delta: str) -> None:
        """More of the answer."""
        self.parts.append(delta)
        self._ring()

    def tool(self, call: ToolCall) -> None:
        """A coding agent started one of its own tools or, the second time, finished it."""
        said = json.dumps([call.id, call.name, call.arguments], ensure_ascii=False)
        id, name, arguments = json.loads(self._secrets.scrub_json(whole_characters(said)))
        self._tools[call.id] = ToolUse(
            id=id,
            name=name[:200],
            arguments=brief(arguments),
            done=call.id in self._tools or call.is_error or bool(call.result),
            is_error=call.is_error,
        )
        self._ring()

    def since(self, offset: int, first_tool: int = 0) -> Excerpt:
        offset = self._clean.seek(min(offset, self._length()))
        return Excerpt(
            origin=self.origin,
            attempt=self._note.attempt,
            offset=offset,
            text=self._clean.read(),
            tools={n: tool for n, tool in enumerate(self._tools.values()) if n >= first_tool},
        )

    def details(self) -> list[RawValue]:
        """What the next heartbeat carries to readers on other hosts."""
        self.fresh = False
        if model := self.limited():
            return [pack(Excerpt(attempt=self._note.attempt, limited=model))]
        if not self.origin or self._note.quiet:
            return []
        tail = self.since(max(0, self._length() - TAIL), len(self._tools) - TAIL_TOOLS)
        return [pack(tail, inline=LARGE)]

    def _ring(self) -> None:
        self.fresh = True
        if not self.origin:
            self.origin = f"{_dice.getrandbits(24):06x}"
            self._hub.streams[self._note.name, self._note.attempt] = self
        for bell in self._hub.bells.get(self._note.run, ()):
            bell.set()

    def _length(self) -> int:
        """Of the text that is safe to show. It is cleaned only when somebody asks."""
        self._clean.seek(0, io.SEEK_END)
        if fresh := self.parts[self._cleaned_parts :]:
            text = self._held + "".join(fresh)
            cut = _safe_length(text, self._secrets.distinctive)
            self._clean.write(self._secrets.scrub(whole_characters(text[:cut])))
            self._cleaned_parts, self._held = len(self.parts), text[cut:]
        return self._clean.tell()


def _safe_length(text: str, secrets: list[str]) -> int:
    """Up to where the text can be shown without splitting a character, or what may be a secret."""
    cut = len(text) - ("\ud800" <= text[-1:] <= "\udbff")
    while True:
        starts = (
            start
            for secret in secrets
            for start in range(max(0, cut - len(secret) + 1), cut)
            if text[start] == secret[0] and secret.startswith(text[start : start + len(secret)])
        )
        if (earlier := min(starts, default=cut)) == cut:
            return cut
        cut = earlier
