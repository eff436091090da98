"""The blobs that a run's workflows name, however indirectly."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.converter import DataConverter

from stretto.activities.storage.blobs import Blobs
from stretto.client.history.family import Workflow
from stretto.workers.storage import with_blobs

_NAME = re.compile(rb"sha256:[0-9a-f]{64}")
# Any text may hold such a name, as of a container image. In these fields it is one of ours.
_NEEDED = re.compile(rb'"(?:blob|journal|prior|transcript)": ?"(sha256:[0-9a-f]{64})"')
_AT_ONCE = 4


class Reach:
    """Give it what may name blobs, then go through `blobs()`."""

    def __init__(self, store: Blobs, converter: DataConverter) -> None:
        self.named: set[str] = set()
        self.missing: set[str] = set()
        """Blobs that are needed, and not in the store."""
        self._store = store
        self._converter = with_blobs(converter, store)
        self._needed: set[str] = set()
        self._unread: list[str] = []

    def add(self, content: bytes) -> None:
        found = {name.decode() for name in _NAME.findall(content)}
        self._unread += sorted(found - self.named)
        self.named |= found
        if found:
            self._needed.update(name.decode() for name in _NEEDED.findall(content))

    async def add_workflow(self, workflow: Workflow) -> None:
        await self.add_messages(workflow.events)

    async def add_messages(self, messages: Sequence[Message]) -> None:
        self.add(b"".join(message.SerializeToString() for message in messages))
        if self._converter.payload_codec:  # which hides the names
            for payload in (each for message in messages for each in _payloads(message)):
                [raw] = await self._converter.decode([payload], [RawValue])
                self.add(raw.payload.SerializeToString())

    async def blobs(self) -> AsyncIterator[tuple[str, bytes]]:
        absent = set()
        while self._unread:
            names = self._unread[-_AT_ONCE:]
            del self._unread[-_AT_ONCE:]
            contents = await asyncio.gather(*map(self._store.find, names))
            for name, content in zip(names, contents, strict=True):
                if content is None:
                    absent.add(name)
                else:
                    self.add(content)
                    yield name, content
        self.missing |= absent & self._needed

    async def followed(self) -> set[str]:
        """The names of all blobs reached since the last call."""
        return {name async for name, _ in self.blobs()}


def _payloads(message: Message) -> Iterator[Payload]:
    if isinstance(message, Payload):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is None or field.name == "search_attributes":
            continue
        if field.name == "details" and isinstance(value, Mapping):  # a marker's others are plain
            value = {name: each for name, each in value.items() if name == "result"}
        several = value.values() if isinstance(value, Mapping) else value
        for part in [value] if isinstance(value, Message) else several:
            if isinstance(part, Message):
                yield from _payloads(part)
