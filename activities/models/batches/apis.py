"""The two batch APIs, each as the few requests that a batch needs."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from datetime import datetime
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from stretto.activities.models.anthropic import Messages
from stretto.activities.models.api import ModelApi
from stretto.activities.models.batches.store import Answered, Record
from stretto.activities.models.chat import ChatCompletions
from stretto.activities.models.failures import Failure
from stretto.activities.models.providers import Endpoint
from stretto.activities.models.responses import Responses
from stretto.activities.runtime.model_text import whole_characters
from stretto.activities.runtime.services import Services
from stretto.core.data.plain import Json, as_text

_LATEST_ARRIVAL = 3600
"""Seconds after we sent it within which the provider makes a batch, with clocks that differ."""


class Batch(NamedTuple):
    id: str
    created: float
    state: Literal["open", "ended", "expired"]
    fields: Json


class BatchApi(ABC):
    """Its methods raise `Failure` for a refusal, and a `StepError` for a broken connection."""

    most: tuple[int, int]
    """Requests, and bytes with a margin."""
    cursor: str

    def __init__(self, endpoint: Endpoint, services: Services) -> None:
        from stretto.activities.models.connections import Connections

        self._endpoint, self._connections = endpoint, services.get(Connections)

    @staticmethod
    @abstractmethod
    def line(id: str, api: str, body: Json) -> str: ...

    @abstractmethod
    def _url(self, path: str) -> str: ...

    @abstractmethod
    def _read(self, fields: Json) -> Batch: ...

    async def upload(self, name: str, lines: list[str]) -> str | None:
        return None

    @abstractmethod
    async def create(self, record: Record, lines: list[str]) -> Batch: ...

    @abstractmethod
    async def is_ours(self, batch: Batch, record: Record) -> bool | None:
        """None while that can't be told."""

    @abstractmethod
    def answers(self, batch: Batch) -> AsyncIterator[tuple[str, Answered]]:
        """Without the requests that were cancelled or have expired."""

    @abstractmethod
    async def delete(self, name: str, record: Record, batch: Batch | None) -> None: ...

    async def get(self, id: str) -> Batch:
        return self._read(await self._ask("GET", f"batches/{quote(id)}"))

    async def cancel(self, id: str) -> None:
        await self._ask("POST", f"batches/{quote(id)}/cancel")

    async def latest(self) -> float:
        page = await self._ask("GET", "batches", params={"limit": 1})
        return max((self._read(each).created for each in page["data"]), default=0)

    async def since(self, moment: float) -> AsyncIterator[Batch]:
        """The newest first."""
        params: dict[str, Json] = {"limit": 100}
        while True:
            page = await self._ask("GET", "batches", params=params)
            for batch in map(self._read, page["data"]):
                if batch.created < moment:
                    return
                params[self.cursor] = batch.id
                yield batch
            if not (page.get("has_more") and page["data"]):
                return

    async def _ask(self, method: str, path: str, **given: Any) -> Json:
        async with self._connections.opened(self._endpoint, method, self._url(path), given) as got:
            return json.loads(await got.aread())

    async def _lines(self, path: str) -> AsyncGenerator[Json]:
        async with self._connections.opened(self._endpoint, "GET", self._url(path), {}) as got:
            rest = b""
            async for chunk in got.aiter_bytes():  # as text, U+2028 would end a line too
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(bytes.strip, lines):
                    yield _parsed(line)
            if rest.strip():
                yield _parsed(rest)


def _parsed(line: bytes) -> Json:
    """Half a character could not be stored, and would hold up every answer after it."""
    return json.loads(whole_characters(json.dumps(json.loads(line), ensure_ascii=False)))


class OpenAi(BatchApi):
    most, cursor = (50_000, 190_000_000), "after"

    @staticmethod
    def line(id: str, api: str, body: Json) -> str:
        return as_text({"custom_id": id, "method": "POST", "url": api, "body": body})

    def _url(self, path: str) -> str:
        return f"{self._endpoint.base}/{path}"

    def _read(self, fields: Json) -> Batch:
        status = fields["status"]
        state: Any = "ended" if status in ("completed", "cancelled", "failed") else "open"
        return Batch(
            fields["id"], fields["created_at"], status if status == "expired" else state, fields
        )

    async def upload(self, name: str, lines: list[str]) -> str:
        file = f"stretto-{name}.jsonl", "\n".join(lines).encode(), "application/jsonl"
        made = await self._ask("POST", "files", data={"purpose": "batch"}, files={"file": file})
        return str(made["id"])

    async def create(self, record: Record, lines: list[str]) -> Batch:
        body = {"input_file_id": record.file, "endpoint": record.api, "completion_window": "24h"}
        # For a run that ends before its batch does. The input expires by itself.
        more = {"output_expires_after": {"anchor": "created_at", "seconds": 30 * 86_400}}
        return self._read(await self._ask("POST", "batches", json=body | more))

    async def is_ours(self, batch: Batch, record: Record) -> bool:
        return bool(batch.fields["input_file_id"] == record.file)

    async def answers(self, batch: Batch) -> AsyncIterator[tuple[str, Answered]]:
        for file in self._results(batch):
            async for line in self._lines(f"files/{quote(file)}/content"):
                if said := line.get("response"):
                    yield line["custom_id"], Answered(status=said["status_code"], body=said["body"])

    async def delete(self, name: str, record: Record, batch: Batch | None) -> None:
        files = {record.file, *(self._results(batch) if batch else ())}
        if record.tries > bool(record.file):  # an upload may have ended unseen
            listed = await self._ask("GET", "files", params={"purpose": "batch"})
            files |= {f["id"] for f in listed["data"] if f["filename"] == f"stretto-{name}.jsonl"}
        for file in filter(None, files):
            try:
                await self._ask("DELETE", f"files/{quote(file)}")
            except Failure as failure:
                if failure.status != 404:
                    raise

    def _results(self, batch: Batch) -> list[str]:
        return [*filter(None, map(batch.fields.get, ("output_file_id", "error_file_id")))]


class Anthropic(BatchApi):
    most, cursor = (100_000, 245_000_000), "after_id"

    @staticmethod
    def line(id: str, api: str, body: Json) -> str:
        return as_text({"custom_id": id, "params": body})

    def _url(self, path: str) -> str:
        return f"{self._endpoint.address}/{path}"

    def _read(self, fields: Json) -> Batch:
        state: Any = "expired" if fields["request_counts"]["expired"] else "ended"
        state = state if fields["processing_status"] == "ended" else "open"
        created = datetime.fromisoformat(fields["created_at"]).timestamp()
        return Batch(fields["id"], created, state, fields)

    async def create(self, record: Record, lines: list[str]) -> Batch:
        body, kind = f'{{"requests":[{",".join(lines)}]}}', {"content-type": "application/json"}
        return self._read(await self._ask("POST", "batches", content=body, headers=kind))

    async def is_ours(self, batch: Batch, record: Record) -> bool | None:
        """These batches have no metadata, and show their ids only once they have ended."""
        alike = sum(batch.fields["request_counts"].values()) == len(record.ids)
        if not (alike and record.after < batch.created < record.sent_at + _LATEST_ARRIVAL):
            return False
        if batch.state == "open":
            return None
        async with contextlib.aclosing(self._lines(f"batches/{quote(batch.id)}/results")) as lines:
            return (await anext(lines))["custom_id"].partition("_")[0] in record.ids

    async def answers(self, batch: Batch) -> AsyncIterator[tuple[str, Answered]]:
        # Not from its `results_url`: the key goes to no other address.
        async for line in self._lines(f"batches/{quote(batch.id)}/results"):
            match line["result"]:
                case {"type": "succeeded", "message": message}:
                    yield line["custom_id"], Answered(status=200, body=message)
                case {"type": "errored", "error": error}:
                    yield line["custom_id"], Answered(status=None, body=error)

    async def delete(self, name: str, record: Record, batch: Batch | None) -> None:
        if batch:
            await self._ask("DELETE", f"batches/{quote(batch.id)}")


APIS: dict[str, tuple[type[ModelApi], type[BatchApi]]] = {
    "/v1/chat/completions": (ChatCompletions, OpenAi),
    "/v1/responses": (Responses, OpenAi),
    "/v1/messages": (Messages, Anthropic),
}
