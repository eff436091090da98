"""Conversations as chains of blobs. Each link holds one turn, so stored bytes grow linearly."""

from collections import OrderedDict
from typing import Literal

from pydantic import ValidationError

from stretto.activities.runtime.services import Services
from stretto.activities.storage.blobs import Blobs
from stretto.core.data.errors import StepError
from stretto.core.data.plain import Data, as_text
from stretto.core.wire.turns import Message, Setup, Turn

CACHE_BYTES = 32 * 2**20


class Link(Data):
    format: Literal[1]
    prior: str | None = None
    setup: Setup | None = None
    messages: list[Message]
    shown: list[Message] | None = None
    """What the model sees from here on, in place of these messages and all before them."""


class Transcripts:
    """The links that this worker used last are kept in memory; any other is read from its blob."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._recent: OrderedDict[str, tuple[Link, int]] = OrderedDict()
        self._bytes = 0

    async def load(self, turn: Turn) -> tuple[Setup, list[Message]]:
        """The latest setup, and what the model sees of the conversation, `turn` included."""
        setup, parts, blob = turn.setup, [turn.messages], turn.prior
        while blob:
            link = await self._link(blob)
            parts.append(link.shown or link.messages)
            setup, blob = setup or link.setup, None if link.shown else link.prior
        return setup or Setup(), [message for part in reversed(parts) for message in part]

    async def store(self, turn: Turn, reply: Message) -> str:
        """Returns the `prior` of the next turn."""
        link = Link(format=1, prior=turn.prior, setup=turn.setup, messages=[*turn.messages, reply])
        return await self._put(link)

    async def replace(self, turn: Turn, setup: Setup, shown: list[Message]) -> str:
        """Like `store`, for a turn that has no answer yet. Loading stops at its link."""
        link = Link(format=1, prior=turn.prior, setup=setup, messages=turn.messages, shown=shown)
        blob = turn.prior
        while blob and blob in self._recent:  # no later turn needs these
            replaced, size = self._recent.pop(blob)
            blob, self._bytes = replaced.prior, self._bytes - size
        return await self._put(link)

    async def _put(self, link: Link) -> str:
        content = self._services.secrets.scrub_json(
            link.model_dump_json(exclude_defaults=True)
        ).encode()
        blob = await self._services.blobs.put(content)
        self._remember(blob, content)
        return blob

    async def _link(self, blob: str) -> Link:
        if blob in self._recent:
            self._recent.move_to_end(blob)
            return self._recent[blob][0]
        try:
            return self._remember(blob, await self._services.blobs.get(blob))
        except ValidationError:
            raise StepError(
                f"blob {blob} is not a transcript that this version of Stretto can read. "
                "Upgrade this worker, then resume.",
                "config",
            ) from None

    def _remember(self, blob: str, content: bytes) -> Link:
        link = Link.model_validate_json(content)
        if blob not in self._recent:
            size = len(content) + 2000  # the objects around the text
            self._recent[blob] = link, size
            self._bytes += size
        while self._bytes > CACHE_BYTES:
            self._bytes -= self._recent.popitem(last=False)[1][1]
        return link


async def everything(blobs: Blobs, blob: str | None) -> list[Message]:
    """Every message up to this link, also those that a summary has replaced."""
    parts = []
    while blob:
        link = Link.model_validate_json(await blobs.get(blob))
        parts.append(link.messages)
        blob = link.prior
    return [message for part in reversed(parts) for message in part]


def as_prose(messages: list[Message], room: int | None = None) -> str:
    """To fit `room` characters, the longest messages lose their middle."""
    parts = []
    for message in messages:
        lines = [f"{message.role}{' (error)' * message.is_error}: {message.text}"]
        lines += [f"(file {file.path})" for file in message.files]
        lines += [f"(calls {r.name} with {as_text(r.arguments)})" for r in message.tool_requests]
        parts.append("\n".join(lines))
    if room:
        for done, at in enumerate(sorted(range(len(parts)), key=lambda at: len(parts[at]))):
            if len(parts[at]) > 2 * (half := room // (len(parts) - done) // 2 + 1):
                parts[at] = f"{parts[at][:half]} […] {parts[at][-half:]}"
            room -= min(room, len(parts[at]))
    return "\n\n".join(parts)
