"""The scripted server's batch endpoints: OpenAI's, with its files, and Anthropic's."""

import asyncio
import json
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from secrets import token_hex
from typing import Any, Literal

from aiohttp import web
from pydantic_core import from_json

from stretto.core.data.plain import Json
from stretto.testing.apis import BY_ENDPOINT
from stretto.testing.checks.refusals import Refusal, require
from stretto.testing.replies import Fail, Gate

ROUTE = re.compile(r"/(messages/batches|batches|files)(?:/([^/]+))?(?:/(\w+))?$")
_DAY = 86_400

Answering = Callable[[web.BaseRequest, str, Json, str], Awaitable[tuple[int, Json]]]
"""Gives the status and body for a request to an endpoint, with a body and an id."""


@dataclass(eq=False)
class Batch:
    """A batch that the server has accepted. A reply that is held keeps it open."""

    id: str
    endpoint: str
    bodies: dict[str, Json] = field(repr=False)
    """By `custom_id`."""
    given: Json = field(repr=False)
    status: str = "in_progress"
    """In OpenAI's words."""
    results: dict[str, tuple[int, Json]] = field(default_factory=dict, repr=False)
    polls: int = 0
    deleted: bool = False
    created_at: float = field(default_factory=time.time)
    _stop: Gate = field(default_factory=Gate, repr=False)
    _ending: str = "completed"

    def end(self, status: Literal["expired", "cancelled", "failed"]) -> None:
        """Ends it with the answers that it has so far."""
        self._ending = status
        self._stop.open()


class Batches(list[Batch]):
    """Every batch so far, and how the server treats the next ones."""

    def __init__(self) -> None:
        self.files: dict[str, tuple[str, str, bytes]] = {}
        """Those that are not deleted: name, purpose and content by id."""
        self.on_create: Callable[[Batch], Awaitable[Fail | None]] | None = None
        """Runs once a batch is accepted, before the client hears of it. A `Fail` goes instead."""
        self.refusal: Fail | None = None
        """The answer to every submission. A 401 or a 404 answers all else about batches too."""
        self.slow_cancel = False
        """A cancelled batch goes on until it has all its answers, or `end` is called."""
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, http: web.BaseRequest, answering: Answering) -> web.Response:
        kind, id, action = ROUTE.findall(http.path)[0]
        claude = kind.startswith("messages")
        try:
            require(
                not claude or "anthropic-version" in http.headers, "anthropic-version: required"
            )
            if self.refusal and self.refusal.status in (401, 404):
                said: Any = self.refusal
            elif kind == "files":
                said = await self._file(http, id, action)
            elif id:
                said = self._one(http.method, id, action, claude)
            elif http.method == "GET":
                said = self._page(http, claude)
            else:
                said = self.refusal or await self._create(http, claude, answering)
        except Refusal as refusal:
            said = Fail(400, refusal.message, code=refusal.code, param=refusal.param)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            said = Fail(400, f"malformed request: {error!r}")
        if isinstance(said, Fail):
            error_body = BY_ENDPOINT["messages" if claude else "completions"].error(said)
            return web.json_response(error_body, status=said.status)
        return web.Response(body=said) if isinstance(said, bytes) else web.json_response(said)

    async def _file(self, http: web.BaseRequest, id: str, action: str) -> Any:
        if http.method == "POST":
            form: Any = await http.clone(client_max_size=2**30).post()
            name, content = form["file"].filename, form["file"].file.read()
            require(form["purpose"] != "batch" or name.endswith(".jsonl"), "Must be .jsonl", "file")
            require(len(content) <= 200_000_000, "File is too large.", "file")
            self.files[id := f"file-{token_hex(8)}"] = name, form["purpose"], content
        elif not id:
            wanted = http.query.get("purpose")
            ids = [id for id, file in self.files.items() if wanted in (None, file[1])]
            return {"object": "list", "data": [*map(self._about, ids)], "has_more": False}
        elif id not in self.files:
            return Fail(404, f"No such File object: {id}")
        elif http.method == "DELETE":
            return {"id": id, "object": "file", "deleted": bool(self.files.pop(id))}
        return self.files[id][2] if action == "content" else self._about(id)

    def _about(self, id: str) -> Json:
        name, purpose, content = self.files[id]
        about = {"id": id, "object": "file", "filename": name, "purpose": purpose}
        return about | {
            "bytes": len(content),
            "created_at": int(time.time()),
            "status": "processed",
        }

    async def _create(self, http: web.BaseRequest, claude: bool, answering: Answering) -> Any:
        given = from_json(content := await http.content.read())
        if claude:
            lines, url, field = given.pop("requests"), "/v1/messages", "params"
            require(not given and len(content) <= 256_000_000, "Extra inputs, or too large")
        else:
            url, field = given["endpoint"], "body"
            require(url in ("/v1/chat/completions", "/v1/responses"), "Invalid value.", "endpoint")
            require(given["completion_window"] == "24h", "Must be '24h'.", "completion_window")
            _, purpose, content = self.files.get(given["input_file_id"], ("", "", b""))
            require(purpose == "batch", "No such file with the purpose 'batch'.", "input_file_id")
            lines = [from_json(line) for line in content.split(b"\n") if line.strip()]
        bodies = {line["custom_id"]: line[field] for line in lines}
        batch = Batch(f"{'msg' * claude}batch_{token_hex(8)}", url, bodies, given)
        try:
            _check(lines, bodies, url, claude)
        except Refusal as refusal:  # OpenAI reads the file only afterwards
            require(not claude, refusal.message)
            batch.status, given["errors"] = "failed", {"data": [{"message": refusal.message}]}
        else:
            self._tasks.add(asyncio.create_task(self._work(batch, http, answering)))
        self.append(batch)
        shown = _shown(batch)
        return (self.on_create and await self.on_create(batch)) or shown

    async def _work(self, batch: Batch, http: web.BaseRequest, answering: Answering) -> None:
        async def answer(id: str) -> None:
            batch.results[id] = await answering(http, batch.endpoint, batch.bodies[id], id)
            if len(batch.results) == len(batch.bodies):
                batch._stop.open()

        tasks = [asyncio.create_task(answer(id)) for id in batch.bodies]
        await batch._stop.wait()
        for task in tasks:
            task.cancel()
        status = "cancelled" if batch.status == "cancelling" else batch._ending
        if status == "failed":
            batch.given["errors"] = {"data": [{"message": "Enqueued token limit reached."}]}
        elif batch.endpoint != "/v1/messages":
            files = defaultdict[str, list[Json]](list)
            for id in sorted(batch.bodies):  # the order is not that of the requests
                code, body = batch.results.get(id, (0, None))
                line: Json = {"id": f"req_{id}", "custom_id": id, "response": None, "error": None}
                if code:
                    line["response"] = {"status_code": code, "request_id": id, "body": body}
                else:
                    line["error"] = {"code": f"batch_{status}", "message": "It was not executed."}
                files["output" if code == 200 else "error"].append(line)
            for name, lines in files.items():
                file = batch.given[f"{name}_file_id"] = f"file-{token_hex(8)}"
                self.files[file] = f"{batch.id}_{name}.jsonl", "batch_output", _jsonl(lines)
        batch.status = status

    def _one(self, method: str, id: str, action: str, claude: bool) -> Any:
        batch = next((each for each in self._listed(claude) if each.id == id), None)
        if batch is None or (method == "DELETE" and not claude):
            return Fail(404, f"No batch found with id '{id}'.")
        is_open = batch.status in ("in_progress", "cancelling")
        if action == "cancel":
            if not is_open:
                return Fail(
                    400 if claude else 409, f"Cannot cancel a batch that is {batch.status}."
                )
            batch.status = "cancelling"
            if not self.slow_cancel:
                batch.end("cancelled")
        elif action == "results" or method == "DELETE":
            require(not is_open, f"Batch {id} has not finished processing.")
            if action:
                ids = sorted(batch.bodies)
                return _jsonl({"custom_id": id, "result": _result(batch, id)} for id in ids)
            batch.deleted = True
            return {"id": id, "type": "message_batch_deleted"}
        else:
            batch.polls += 1
        return _shown(batch)

    def _listed(self, claude: bool) -> list[Batch]:
        return [b for b in reversed(self) if b.id.startswith("msg") == claude and not b.deleted]

    def _page(self, http: web.BaseRequest, claude: bool) -> Json:
        listed, limit = self._listed(claude), int(http.query.get("limit", 20))
        require(1 <= limit <= (1000 if claude else 100), "limit: out of range", "limit")
        if after := http.query.get("after_id" if claude else "after"):
            listed = listed[[each.id for each in listed].index(after) + 1 :]
        ids = [each.id for each in listed[:limit]] or [""]
        ends = {"first_id": ids[0] or None, "last_id": ids[-1] or None}
        return {"data": [*map(_shown, listed[:limit])], "has_more": len(listed) > limit, **ends}


def _check(lines: list[Json], bodies: dict[str, Json], url: str, claude: bool) -> None:
    require(0 < len(lines) <= (100_000 if claude else 50_000), "Too many requests, or none.")
    require(len(bodies) == len(lines), "custom_id must be unique within a batch.")
    require(not any(body.get("stream") for body in bodies.values()), "stream is not supported.")
    if claude:
        named = all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", id) for id in bodies)
        require(named, "custom_id: String should match pattern '^[a-zA-Z0-9_-]{1,64}$'")
    else:
        alike = all((line["method"], line["url"]) == ("POST", url) for line in lines)
        require(alike, "The URL of a request does not match the batch's endpoint.")
        require(len({body["model"] for body in bodies.values()}) == 1, "One model for a batch.")


def _jsonl(lines: Iterable[Json]) -> bytes:
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    return text.encode(errors="backslashreplace")  # half a character can only be escaped


def _result(batch: Batch, id: str) -> Json:
    if id not in batch.results:
        return {"type": "canceled" if batch.status == "cancelled" else "expired"}
    code, body = batch.results[id]
    return (
        {"type": "succeeded", "message": body}
        if code == 200
        else {"type": "errored", "error": body}
    )


def _shown(batch: Batch) -> Json:
    if batch.endpoint != "/v1/messages":
        good = sum(code == 200 for code, _ in batch.results.values())
        counts = {
            "total": len(batch.bodies),
            "completed": good,
            "failed": len(batch.results) - good,
        }
        about = {
            "id": batch.id,
            "object": "batch",
            "status": batch.status,
            "request_counts": counts,
        }
        return batch.given | about | {"created_at": int(batch.created_at)}
    state = {"in_progress": "in_progress", "cancelling": "canceling"}.get(batch.status, "ended")
    counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
    for id in batch.bodies:
        counts[_result(batch, id)["type"] if state == "ended" else "processing"] += 1
    made, ends = (datetime.fromtimestamp(batch.created_at + n, UTC).isoformat() for n in (0, _DAY))
    url = f"/v1/messages/batches/{batch.id}/results" if state == "ended" else None
    about = {"id": batch.id, "type": "message_batch", "processing_status": state}
    return about | {
        "request_counts": counts,
        "created_at": made,
        "expires_at": ends,
        "results_url": url,
    }
