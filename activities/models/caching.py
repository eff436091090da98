"""Prompt caching: which parts of a request are marked, and who waits for the cache to fill.

A write costs a quarter more than plain input and a read a tenth, so only what will be read again
is marked. Servers with other models cache by themselves or not at all, and are sent nothing.
"""

import asyncio
import hashlib
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from pydantic_core import to_json

from stretto.activities.models.anthropic import Messages
from stretto.activities.models.api import Bridged, ModelApi
from stretto.activities.models.chat import ChatCompletions
from stretto.activities.models.responses import Responses
from stretto.activities.runtime.services import Services
from stretto.core.data.plain import Json
from stretto.core.wire.calls import CallNote
from stretto.core.wire.turns import Caching, Setup

_GPT, _BREAKPOINTS = re.compile(r"(ft:)?gpt-(?!oss)|o\d(-|$)"), re.compile(r"gpt-(5\.[6-9]|[6-9])")
_LEAST_TOKENS = {
    r"claude-(haiku-4-5|opus-4-[56])": 4096,
    r"claude-(opus-4-7|3.*haiku)": 2048,
    r"claude-((opus|fable|mythos)-5|(sonnet|haiku)-5-)": 512,
    rf"claude|:({_GPT.pattern})": 1024,
}
_TOO_FEW_BYTES = 1024
"""For any model's minimum. A mark on too short a prefix costs nothing, so this errs low."""
_FRESH_SECONDS, _PATIENCE, _REMEMBERED = 280, 15, 1000


def cacheable_prefix(model: str, setup: Setup) -> bytes | None:
    """A digest of what every request of this agent starts with, if that is long enough."""
    prefix = to_json([setup.tools, setup.output, setup.instructions])
    if len(prefix) < _TOO_FEW_BYTES:
        return None
    least = next((n for name, n in _LEAST_TOKENS.items() if re.search(name, model)), None)
    return hashlib.sha256(prefix).digest() if least and len(prefix) >= 4 * least else None


@dataclass
class _Prefix:
    filling: asyncio.Lock = field(default_factory=asyncio.Lock)
    fresh_until: float = 0
    last_call: tuple[str, str, float] = "", "", 0
    """Its run, its key and its time."""


class Prefixes:
    """The long prefixes that this worker has sent lately."""

    def __init__(self, services: Services) -> None:
        self._recent: dict[object, _Prefix] = {}

    def of(self, key: object) -> _Prefix:
        prefix = self._recent[key] = self._recent.pop(key, _Prefix())
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        return prefix


def is_sent_again(prefix: _Prefix, note: CallNote) -> bool:
    """Whether this run has just sent it in another call, as a flow may, whose shape is unknown."""
    run, key, then = prefix.last_call
    prefix.last_call = note.lineage, note.key, time.monotonic()
    again = run == note.lineage and key != note.key
    return again and time.monotonic() - then < _FRESH_SECONDS and note.pulse >= 1


@asynccontextmanager
async def once_cached(prefix: _Prefix | None, note: CallNote) -> AsyncIterator[Callable[[], None]]:
    """Lets one call through, and the others when it says that its answer has begun.

    Until then each would pay for a write. If it fails, the next takes its place.
    """
    leading = False

    def make_way(begun: bool = True) -> None:
        nonlocal leading
        if prefix and begun:
            prefix.fresh_until = time.monotonic() + _FRESH_SECONDS
        if prefix and leading:
            leading = False
            prefix.filling.release()

    try:
        if prefix and time.monotonic() > prefix.fresh_until and note.pulse >= 1:  # not in a race
            left = note.deadline - time.time() if note.deadline else 4 * _PATIENCE
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_PATIENCE, left / 4)):
                    leading = await prefix.filling.acquire()
            if not leading or time.monotonic() < prefix.fresh_until:
                make_way()  # after a wait in vain, later calls are spared theirs
        yield make_way
        make_way()
    finally:
        make_way(begun=False)


def marked(api: ModelApi, body: dict[str, Json]) -> dict[str, Json]:
    """The body with what tells its provider what to cache. An agent's own options for that hold."""
    request = api.request
    cache, own = request.cache, any("cache" in name for name in body)
    size = len(request.instructions.encode(errors="replace")) + len(to_json(request.tools))
    for message in request.messages:
        size += len(to_json([message.text[:_TOO_FEW_BYTES], message.tool_requests]))
        if size >= _TOO_FEW_BYTES or message.files:
            break
    else:
        return body
    if "cache" in request.without or (own and cache == "off"):
        return body
    if isinstance(api, Bridged) and not own and cache in ("shared", "conversation"):
        body["cache"] = {"messages": cache == "conversation"}
    elif isinstance(api, Messages) and "claude" in request.model:
        _mark_for_claude(body, cache)
    elif isinstance(api, ChatCompletions | Responses) and _GPT.match(request.model):
        if cache != "off":
            prefix = to_json([request.tools, request.instructions])
            body.setdefault("prompt_cache_key", hashlib.sha256(prefix).hexdigest()[:32])
        if _BREAKPOINTS.match(request.model):
            _mark_for_gpt(body, cache, own)
    return body


def _mark_for_claude(body: dict[str, Json], cache: Caching) -> None:
    """Four marks at most: the instructions, the task, the last request's end and this one's.

    The task outlasts a summary. The last request's end may lie further back than a mark looks.
    """
    if cache not in ("shared", "conversation"):
        return
    if isinstance(body["system"], str) and body["system"].strip():
        body["system"] = [{"type": "text", "text": body["system"]}]
    fixed = body["system"] if isinstance(body["system"], list) else body.get("tools") or []
    blocks = fixed[-1:]
    if cache == "conversation":
        said = [message["content"] for message in body["messages"] if message["role"] == "user"]
        ends = [content[-1] for content in said[-2:]]
        blocks += [said[0][0], *ends[: -1 if body.get("cache_control") else None]]
    for block in blocks:
        block.setdefault("cache_control", body.get("cache_control") or {"type": "ephemeral"})


def _mark_for_gpt(body: dict[str, Json], cache: Caching, own: bool) -> None:
    """Left to itself it writes the whole request, which only a conversation reads again."""
    if cache != "conversation" and not own:
        body["prompt_cache_options"] = {"mode": "explicit"}
    if cache not in ("shared", "conversation"):
        return
    items, kind = (body["input"], "input_text") if "input" in body else (body["messages"], "text")
    if instructions := body.pop("instructions", None):  # that field can't carry a mark
        items.insert(0, {"role": "developer", "content": instructions})
    chosen = [item for item in items[:1] if item.get("role") in ("system", "developer")]
    if cache == "conversation":
        said = [item for item in items if item.get("role") == "user"]
        chosen += [said[0], *said[-2:-1]]
    for item in chosen:
        if isinstance(text := item["content"], str) and text:
            item["content"] = [{"type": kind, "text": text}]
        if item["content"]:
            item["content"][-1]["prompt_cache_breakpoint"] = {"mode": "explicit"}
