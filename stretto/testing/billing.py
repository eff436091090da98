"""What the providers would charge, from their price pages and their guides to prompt caching.

It shares nothing with Stretto's own pricing, so that each checks the other.
"""

import math
import re
import time
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from stretto.core.data.plain import Json, digest
from stretto.testing.answer import Answer, Tokens
from stretto.testing.log import Request, characters

_PRICES = {
    "claude-haiku-4-5": (1, 0.1, 5),
    "claude-sonnet-4-6": (3, 0.3, 15),
    "claude-sonnet-5-6": (2, 0.1, 10),
    "gpt-5-mini": (0.25, 0.025, 2),
    "gpt-6-luna": (0.1, 0.01, 0.5),
    "gpt-6.2-sol": (2, 0.1, 10),
}
"""USD for a million tokens of input, of cached input and of output."""
_SHORTEST = {
    r"claude-(haiku-4-5|opus-4-[56])": 4096,
    r"claude-(opus-4-7|3.*haiku)": 2048,
    r"claude-((opus|fable|mythos)-5|(sonnet|haiku)-5-)": 512,
    "": 1024,
}
_SECONDS = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43_200}
_LONG, _LOOKBACK = ("1h", "12h"), 20
_SETTINGS = ("tool_choice", "thinking", "reasoning", "reasoning_effort", "parallel_tool_calls")
BREAKPOINTS = re.compile(r"gpt-(5\.[6-9]|[6-9])")
_INSTRUCTIONS_LAST = ("gpt-6.2", "gpt-6.3")
"""These put the Responses API's `instructions` after its `input`, where nothing is cached."""


class _Block(NamedTuple):
    content: Json
    ttl: str | None = None
    """Set where the request asks for a cache entry that ends here."""


class Billing:
    def __init__(self) -> None:
        self.metered = False
        self.skipped = 0.0
        """Seconds by which the cache's clock is ahead."""
        self._entries: dict[str, tuple[float, float, int]] = {}
        """By prefix: when it became readable, when it was last used, and how long it lives."""

    def charge(self, request: Request, answer: Answer, *, batch: bool = False) -> None:
        """Call it as the answer begins. Sets `request.cost`, and the answer's tokens if metered."""
        if self.metered and answer.tokens:
            said = [answer.text, answer.reasoning, [call.arguments for call in answer.calls]]
            answer.tokens = self._read(request)._replace(output=_tokens(said))
        if (tokens := answer.tokens) and request.model in _PRICES:
            fresh, cached, output = _PRICES[request.model]
            long = 1.5 if request.model == "gpt-6-luna" else 1
            premium = 0.25 * (tokens.written - tokens.written_long) + long * tokens.written_long
            usd = (tokens.input - tokens.cached + premium) * fresh + tokens.cached * cached
            request.cost = (usd + tokens.output * output) / 1e6 * (0.5 if batch else 1)
        else:
            request.cost = None

    def _read(self, request: Request) -> Tokens:
        body, anthropic = request.body, request.api == "anthropic"
        automatic = not anthropic and not BREAKPOINTS.match(request.model)
        blocks = blocks_of(body, request.api)
        sizes = [*accumulate(_tokens(block.content) for block in blocks)]
        start = digest(request.model, body.get("prompt_cache_key"))
        keys = [*accumulate((block.content for block in blocks), digest, initial=start)][1:]
        shortest = next(n for name, n in _SHORTEST.items() if re.match(name, request.model))
        ttls = ["5m" if automatic else block.ttl for block in blocks]
        marks = {at: ttl for at, ttl in enumerate(ttls) if ttl and sizes[at] >= shortest}
        back = _LOOKBACK if anthropic else 1 if _is_explicit(body) or automatic else len(blocks)
        sought = {at for mark in marks for at in range(max(0, mark - back + 1), mark + 1)}
        arrived, now = request.started_at + self.skipped, time.time() + self.skipped
        hit = max((at for at in sought if self._is_there(keys[at], arrived)), default=-1)
        for at in {*marks, hit} - {-1}:
            ready, _, life = self._entries.get(keys[at], (now, 0, 0))
            if not self._is_there(keys[at], now):
                ready, life = now, _SECONDS[marks.get(at, "5m")]
            self._entries[keys[at]] = ready, now, life
        cached = sizes[hit] if hit >= 0 else 0
        if automatic:  # writes are free, and reads come in steps
            return Tokens(sizes[-1], 0, cached - cached % 128)
        end = max([cached, *(sizes[at] for at in marks)])
        long_end = max([cached, *(sizes[at] for at in marks if marks[at] in _LONG)])
        return Tokens(sizes[-1], 0, cached, end - cached, long_end - cached)

    def _is_there(self, key: str, at: float) -> bool:
        ready, used, life = self._entries.get(key, (math.inf, 0, 0))
        return ready <= at < used + life


def blocks_of(body: Json, api: str) -> list[_Block]:
    """The request in the order in which the model reads it."""
    options = body.get("prompt_cache_options") or {}
    usual = "5m" if api == "anthropic" else options.get("ttl", "30m")

    def split(role: str, content: Json) -> Iterator[_Block]:
        for part in [{"text": content}] if isinstance(content, str) else content or ():
            rest: Json = {name: value for name, value in part.items() if name != "type"}
            mark = rest.pop("cache_control", None) or rest.pop("prompt_cache_breakpoint", None)
            yield _Block(rest | {"role": role}, mark and mark.get("ttl", usual))

    instructions = [*split("system", body.get("system") or body.get("instructions"))]
    late = api == "openai-responses" and body["model"].startswith(_INSTRUCTIONS_LAST)
    schema = body.get("output_config") or body.get("response_format") or body.get("text")
    blocks = [*split("tool", body.get("tools")), _Block(schema), *([] if late else instructions)]
    # These count as no tokens, but a change in them spoils all that follows.
    settings = _Block({"id": [body.get(name) for name in _SETTINGS]})
    blocks.insert(len(blocks) if api == "anthropic" else 0, settings)
    items = body.get("messages") or body["input"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if item.get("role") and not item.get("tool_calls"):
            blocks += split(item["role"], item.get("content"))
        else:
            blocks.append(_Block(item))
    if (last := body.get("cache_control")) or (api != "anthropic" and not _is_explicit(body)):
        blocks[-1] = blocks[-1]._replace(ttl=(last or {}).get("ttl", usual))
    return blocks + [_Block(block.content) for block in instructions if late]


def _is_explicit(body: Json) -> bool:
    return (body.get("prompt_cache_options") or {}).get("mode") == "explicit"


def _tokens(content: Json) -> int:
    return -(-characters(content) // 4)
