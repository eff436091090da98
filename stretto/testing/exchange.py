"""One HTTP request to the scripted server: logging it, and acting out its reply."""

import asyncio
import dataclasses
import time
from collections.abc import Iterable
from functools import partial
from http.client import responses as status_names
from typing import Any

from aiohttp import web
from pydantic_core import from_json, to_json

from stretto.core.data.plain import Json, as_text
from stretto.testing.answer import Answer
from stretto.testing.apis import BY_ENDPOINT, Api
from stretto.testing.batches import ROUTE
from stretto.testing.billing import Billing
from stretto.testing.log import Request
from stretto.testing.replies import Cut, Fail, Held, Raw, Say, Stall, Use
from stretto.testing.script import Script

_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_JSON = {"Content-Type": "application/json"}
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError)


async def serve(http: web.BaseRequest, script: Script, strict: bool) -> web.StreamResponse:
    started_at = time.time()
    endpoint = http.path.rpartition("/")[2]
    if endpoint == "count_tokens":  # coding agents ask these two as they start
        return web.json_response({"input_tokens": 10})
    if endpoint == "models":
        return web.json_response({"object": "list", "data": [], "models": []})
    if ROUTE.search(http.path):
        return await script.batches.serve(http, partial(_in_batch, script, strict))
    api = BY_ENDPOINT.get(endpoint)
    if api is None or http.method != "POST":
        return web.Response(status=404, text=f"no model API at {http.method} {http.path}")
    try:
        request = _request(http, api, from_json(await http.content.read()), started_at)
        refusal = _admit(request, script, http.headers.get("Idempotency-Key", ""), strict)
    except _MALFORMED as error:
        return web.json_response(api.error(Fail(400, f"malformed request: {error!r}")), status=400)
    exchange = Exchange(http, api, request, script.billing)
    try:
        try:
            await exchange.act(refusal or await script.reply_to(request))
        except (ValueError, TypeError) as error:  # a reply that can't be put into JSON
            await exchange.act(script.fault(error))
    except ConnectionError:
        request.finished, request.disconnected = False, True
    except asyncio.CancelledError:
        request.disconnected = request.ended_at is None
        raise
    finally:
        request.ended_at = request.ended_at or time.time()
    return exchange.response


def _request(http: web.BaseRequest, api: Api, body: Json, started_at: float) -> Request:
    tools = [t.get("function", t).get("name") or t["type"] for t in body.get("tools") or ()]
    about = body["model"], api.NAME, *api.read(body), tools
    return Request(*about, body, http.headers, http.path, started_at)


def _admit(request: Request, script: Script, key: str, strict: bool) -> Fail | None:
    request.step = script.steps.get(key, "")
    refusal = script.refusal(request, strict)
    (script.refused if refusal else script.requests).append(request)
    return refusal


async def _in_batch(
    script: Script, strict: bool, http: web.BaseRequest, url: str, body: Json, id: str
) -> tuple[int, Json]:
    """The status and body of one request in a batch. `Stall` is never answered."""
    api = BY_ENDPOINT[url.rpartition("/")[2]]
    try:
        (request := _request(http, api, body, time.time())).batched = True
        refusal = _admit(request, script, id.partition("-")[2].partition("_")[0], strict)
    except _MALFORMED as error:
        return 400, api.error(Fail(400, f"malformed request: {error!r}"))
    reply, uses = _parts(refusal or await script.reply_to(request))
    await _held(reply)
    match reply:
        case Say():
            script.billing.charge(request, answer := Answer(body, reply, uses), batch=True)
            status, said = 200, api.whole(answer)
        case Raw():
            status, said = reply.status, reply.content
        case Stall():
            await asyncio.Future()
        case _:
            fail = reply if isinstance(reply, Fail) else Fail()
            status, said = fail.status, _error(api, fail)
    request.status, request.finished, request.ended_at = status, status < 400, time.time()
    return status, said


async def _held(reply: Held) -> None:
    if reply.until:
        await reply.until.wait()
    if reply.delay:
        await asyncio.sleep(reply.delay)


def _error(api: Api, fail: Fail) -> Json:
    message = fail.message or status_names.get(fail.status, "Overloaded")
    return api.error(dataclasses.replace(fail, message=message))


class Exchange:
    def __init__(self, http: web.BaseRequest, api: Api, request: Request, billing: Billing) -> None:
        self.http = http
        self.billing = billing
        self.api = api
        self.request = request
        self.response = web.StreamResponse(headers=_STREAM)

    async def act(self, reply: Any) -> None:
        reply, uses = _parts(reply)
        await _held(reply)
        match reply:
            case Say():
                await self._say(reply, uses)
            case Fail():
                await self._fail(reply)
            case Raw():
                await self._raw(reply)
            case Cut():
                await self._begin(reply.text)
                self._log_end(finished=False)
                if self.http.transport and (reply.drop or not self.request.body.get("stream")):
                    self.http.transport.close()
            case Stall():
                if reply.text is not None:
                    await self._begin(reply.text)
                await asyncio.Future()

    async def _say(self, say: Say, uses: list[Use]) -> None:
        answer = Answer(self.request.body, say, uses)
        self.billing.charge(self.request, answer)
        if not self.request.body.get("stream"):
            await asyncio.sleep(say.chunk_delay * len(answer.pieces[1:]))
            return await self._send(to_json(self.api.whole(answer)), 200, _JSON)
        bursts = [bytearray()]
        spoken = False
        for event in self.api.events(answer):
            if say.chunk_delay and self.api.is_text(event):
                bursts += [bytearray()] * spoken
                spoken = True
            bursts[-1] += _frame(event)
        return await self._stream(bursts, say.chunk_delay)

    async def _fail(self, fail: Fail) -> None:
        wait = {} if fail.retry_after is None else {"Retry-After": str(fail.retry_after)}
        await self._send(to_json(_error(self.api, fail)), fail.status, _JSON | wait)

    async def _raw(self, raw: Raw) -> None:
        if isinstance(raw.content, list):
            self.response.set_status(raw.status)
            self.response.headers.update(raw.headers)
            return await self._stream(map(_frame, raw.content), raw.chunk_delay)
        body = raw.content if isinstance(raw.content, bytes) else as_text(raw.content).encode()
        headers = _JSON if isinstance(raw.content, dict) else {}
        if not any(name.lower() == "content-type" for name in raw.headers):
            return await self._send(body, raw.status, {**headers, **raw.headers})
        return await self._send(body, raw.status, dict(raw.headers))

    async def _begin(self, text: str) -> None:
        """An answer up to the end of `text`, without the events that would close it."""
        answer = Answer(self.request.body, Say(text))
        self.billing.charge(self.request, answer)
        events = list(self.api.events(answer))
        last = max((n for n, event in enumerate(events) if self.api.is_text(event)), default=0)
        await self.response.prepare(self.http)
        await self.response.write(b"".join(map(_frame, events[: last + 1])))

    async def _stream(self, bursts: Iterable[bytes | bytearray], pause: float) -> None:
        *early, last = [*map(bytes, bursts)] or [b""]
        await self.response.prepare(self.http)
        for burst in early:
            await self.response.write(burst)
            await asyncio.sleep(pause)
        self._log_end(finished=self.response.status < 400)
        await self.response.write_eof(last)

    async def _send(self, body: bytes, status: int, headers: dict[str, str]) -> None:
        self.response = web.Response(body=body, status=status, headers=headers)
        self._log_end(finished=status < 400)
        await self.response.prepare(self.http)
        await self.response.write_eof()

    def _log_end(self, *, finished: bool) -> None:
        """Comes before the last write, so that a client with its answer finds the log complete."""
        self.request.status = self.response.status
        self.request.finished = finished
        self.request.ended_at = time.time()


def _parts(reply: Any) -> tuple[Held, list[Use]]:
    parts = reply if isinstance(reply, list | tuple) else [reply]
    if uses := [part for part in parts if isinstance(part, Use)]:
        reply = next((part for part in parts if not isinstance(part, Use)), "")
    return reply if isinstance(reply, Held) else Say(reply), uses


def _frame(event: Json) -> bytes:
    if isinstance(event, bytes):
        return event
    name = event.get("type") if isinstance(event, dict) else None
    name, data = event if isinstance(event, tuple) else (name, event)
    return (f"event: {name}\n" * bool(name) + f"data: {as_text(data)}\n\n").encode()
