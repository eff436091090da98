"""What a scripted model can be told to do."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass, field

from stretto.core.data.plain import Json


class Gate:
    """Holds replies back until `open` is called, from any thread or loop."""

    def __init__(self) -> None:
        self._opened: Future[None] = Future()
        self._opened.set_running_or_notify_cancel()  # so that a waiter who leaves can't cancel it

    def open(self) -> None:
        if not self._opened.done():
            self._opened.set_result(None)

    async def wait(self) -> None:
        await asyncio.wrap_future(self._opened)


@dataclass(frozen=True, kw_only=True)
class Held:
    """Nothing is sent before the gate `until` is open and `delay` more seconds have passed."""

    delay: float = 0
    until: Gate | None = None


@dataclass(frozen=True)
class Say(Held):
    """An answer. A `text` that is no string is sent as JSON.

    `chunks` is how many pieces to stream it in, or the pieces themselves. `usage` is input and
    output tokens, then optionally how many of the input tokens were read from a cache.
    `finish` is `stop`, `length`, `content_filter`, or a word of the API's own.
    """

    text: Json = ""
    _: KW_ONLY
    chunks: int | Sequence[str] = 1
    chunk_delay: float = 0
    usage: tuple[int, int] | tuple[int, int, int] | None = (10, 5)
    finish: str | None = None
    reasoning: str | None = None


@dataclass(frozen=True)
class Use:
    """A tool call. Arguments given as a string are sent as they are, so they can be broken.

    A list of these makes parallel calls. A `Say` in that list adds its text, timing and usage.
    """

    name: str
    arguments: Json = field(default_factory=dict)
    id: str | None = None


@dataclass(frozen=True)
class Fail(Held):
    """An HTTP error, in the API's own format."""

    status: int = 500
    message: str | None = None
    _: KW_ONLY
    code: str | None = None
    param: str | None = None
    retry_after: float | str | None = None


@dataclass(frozen=True)
class Cut(Held):
    """A stream that stops after `text`. With `drop`, the connection breaks too."""

    text: str = ""
    _: KW_ONLY
    drop: bool = False


@dataclass(frozen=True)
class Stall(Held):
    """Sends `text`, or not even headers, and then nothing until the client leaves."""

    text: str | None = None


@dataclass(frozen=True)
class Raw(Held):
    """An odd server. A string, bytes or a dict is the whole body; a list is a stream of events.

    An event is its data (a dict or a string), a pair of name and data, or bytes to send as is.
    """

    content: Json = b""
    _: KW_ONLY
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    chunk_delay: float = 0
