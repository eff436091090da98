"""What a lineage keeps of its batches, beside its receipts: requests, records and answers."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Literal

from pydantic import BaseModel, ValidationError

from stretto.activities.runtime.call import Call
from stretto.activities.storage.blobs import receipts_folder
from stretto.core.data.plain import Json

_AT_ONCE = 64


class Part(BaseModel):
    """Requests to one model, each as the line or item that its API takes, by its id."""

    model: str
    api: str
    lines: dict[str, str] = {}


class Record(BaseModel):
    """One batch. It is stored before each step that the provider might not confirm."""

    due: str
    model: str
    api: str
    parts: list[str] = []
    ids: list[str] = []
    size: int = 0
    tries: int = 0
    key: str = ""
    """A digest of the credentials that submitted it. Another account's don't see it."""
    file: str | None = None
    after: float = 0
    """By the provider's clock, when the latest batch before this one was made."""
    sent_at: float = 0
    """When it was submitted, or last may have been."""
    id: str | None = None
    denials: int = 0
    """The looks in a row at which the provider did not know it, or the key."""
    cancelled: bool = False
    state: Literal["open", "collected", "closed"] = "open"
    again: bool = False
    """What it left unanswered is worth another batch."""


class Answered(BaseModel):
    status: int | None
    body: Json
    api: str = ""
    max_tokens: int = 0
    taken: bool = False
    counted_by: str = ""
    """The activity that counted its cost because no call had taken it."""


def answer_name(id: str) -> str:
    """Without the part of a request's id that is its lineage's own, so a fork finds its copy."""
    return f"answers/{id.partition('-')[0]}"


def homes_of(records: dict[str, Record]) -> dict[str, str]:
    """The record that each request is in."""
    return {id: name for name, record in records.items() for id in record.ids}


class BatchStore:
    def __init__(self, call: Call) -> None:
        self._blobs, self._secrets = call.services.blobs, call.services.secrets
        self._folder = f"{receipts_folder(call.note.lineage)}/batches"

    def key(self, name: str) -> str:
        return f"{self._folder}/{name}.json"

    async def get[Kept: BaseModel](self, kind: type[Kept], name: str) -> Kept | None:
        try:
            return kind.model_validate_json(await self._blobs.noted(self.key(name)))
        except ValidationError:
            return None

    async def put(self, name: str, kept: BaseModel) -> None:
        await self._blobs.note(self.key(name), kept.model_dump_json(exclude_defaults=True).encode())

    async def put_answer(self, id: str, answer: Answered) -> None:
        """It is on disk only after `sync`."""
        text = self._secrets.scrub_json(answer.model_dump_json(exclude_defaults=True)).encode()
        if not self._blobs.note_now(key := self.key(answer_name(id)), text):
            await self._blobs.note(key, text)

    async def answer(self, id: str) -> Answered | None:
        return await self.get(Answered, answer_name(id))

    async def answers(self, ids: Iterable[str]) -> AsyncIterator[tuple[str, Answered | None]]:
        listed = list(ids)
        for first in range(0, len(listed), _AT_ONCE):
            some = listed[first : first + _AT_ONCE]
            for each in zip(some, await asyncio.gather(*map(self.answer, some)), strict=True):
                yield each

    async def sync(self) -> None:
        await self._blobs.patiently(self._blobs.sync)

    async def names(self, folder: str) -> list[str]:
        keys = await self._blobs.patiently(self._blobs.store.list, f"{self._folder}/{folder}")
        start = len(self._folder) + 1
        return sorted(key[start:].removesuffix(".json") for key in keys if key.endswith(".json"))

    async def records(self) -> dict[str, Record]:
        found = {name: await self.get(Record, name) for name in await self.names("records")}
        return {name: record for name, record in found.items() if record}

    async def open_records(self) -> dict[str, Record]:
        return {name: each for name, each in (await self.records()).items() if each.state == "open"}

    async def remove(self, name: str) -> None:
        await self._blobs.patiently(self._blobs.store.remove, self.key(name))
