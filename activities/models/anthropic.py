"""Anthropic's Messages API."""

import json
import re
from collections import defaultdict
from collections.abc import Callable

from stretto.activities.models.api import Ending, ModelApi, ModelRequest, ToolDraft, count
from stretto.activities.models.attachments import is_pdf
from stretto.core.data.plain import Json, Schema
from stretto.core.wire.turns import Message

# The API demands a limit. Old models and small servers refuse the first.
_MAX_TOKENS, _MODEST_MAX_TOKENS = 32_000, 4096
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "complete"),
    **dict.fromkeys(("schema_enforcement_failed", "pause_turn", "server_timeout"), "broken"),
    "max_tokens": "truncated",
    "refusal": "refused",
    "model_context_window_exceeded": "context_length",
}
_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "server_tool_use")
"""Any other, but for a server tool's result, may change what the rest of the answer means."""
_SERVER_RESULT = re.compile(r"(web_search|web_fetch|\w*code_execution|tool_search)_tool_result")
_FIELD_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_NOT_IN_IDS = re.compile(r"[^a-zA-Z0-9_-]")


class Messages(ModelApi):
    optional = {
        "long_answers": ("max_tokens",),
        "cache": ("cache_control", "prompt caching"),
        "schema": ("output_config", "output format", "structured output", "schema", "grammar"),
    }

    def __init__(self, request: ModelRequest, say: Callable[[str], None]) -> None:
        super().__init__(request, say)
        self._blocks: dict[int, dict[str, Json]] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._uncached: int | None = None

    @staticmethod
    def path(base: str) -> str:
        return f"{base.removesuffix('/v1')}/v1/messages"

    @staticmethod
    def headers(key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def body(self) -> dict[str, Json]:
        request = self.request
        limit = _MODEST_MAX_TOKENS if "long_answers" in request.without else _MAX_TOKENS
        body: dict[str, Json] = {
            "model": request.model,
            "system": request.instructions or None,
            "messages": _messages(request.messages),
            "stream": True,
            "temperature": request.temperature,
            "max_tokens": request.max_tokens or limit,
        }
        if request.tools:
            body["tools"] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": _input_schema(tool.parameters),
                }
                for tool in request.tools
            ]
        if request.schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": request.schema}}
        return body

    def read_event(self, event: dict[str, Json]) -> None:
        match event.get("type"):
            case "content_block_delta":
                for name in ("text", "partial_json", "thinking", "signature"):
                    if piece := event["delta"].get(name):
                        self._pieces[event.get("index", 0), name].append(piece)
                        if name == "text":
                            self.say(piece)
            case "content_block_start":
                self._start(event.get("index", 0), event["content_block"])
            case "message_start":
                self.request.on_begin()
                self._read_input((event.get("message") or {}).get("usage"))
            case "message_delta":
                self._read_end(event["delta"].get("stop_reason"), event.get("usage"))
            case "message_stop":
                self._read_end("end_turn", None)
                self.closed = True

    def read_whole(self, body: dict[str, Json]) -> None:
        for index, block in enumerate(body["content"]):
            self._start(index, block)
        self._read_end(body.get("stop_reason") or "end_turn", body.get("usage"))

    def reasoning(self) -> Json:
        """All the blocks: thinking must go back unchanged, and in its place among the others."""
        if not any(block["type"].endswith("thinking") for block in self._blocks.values()):
            return None
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, name), pieces in self._pieces.items():
            if name != "partial_json" and index in blocks:
                blocks[index][name] = (blocks[index].get(name) or "") + "".join(pieces)
        return [block for block in blocks.values() if block.get("text", "-").strip()]

    def _start(self, index: int, block: dict[str, Json]) -> None:
        self._blocks[index] = block
        if block["type"] not in _BLOCKS and not _SERVER_RESULT.fullmatch(block["type"]):
            self.end("unknown", f'a block of type "{block["type"]}"')
        elif block["type"] == "text" and block.get("text"):
            self.say(block["text"])
        elif block["type"] == "tool_use":
            given = block.pop("input", None)
            pieces = [json.dumps(given)] if given else self._pieces[index, "partial_json"]
            self.tools.append(ToolDraft(block.get("id") or "", block["name"], pieces))

    def _read_end(self, reason: str | None, usage: Json) -> None:
        self._read_input(usage)
        if (written := count(usage, "output_tokens")) is not None:
            self.output_tokens = written
        if reason:
            self.end(_ENDINGS.get(reason, "unknown"), f'the stop reason "{reason}"')

    def _read_input(self, usage: Json) -> None:
        """Counts are cumulative, and `input_tokens` leaves out the cached ones."""
        if (uncached := count(usage, "input_tokens")) is not None:
            self._uncached = uncached or self._uncached or 0
        self.cache_read_tokens = count(usage, "cache_read_input_tokens") or self.cache_read_tokens
        self.cache_write_tokens = (
            count(usage, "cache_creation_input_tokens") or self.cache_write_tokens
        )
        lifetimes = usage.get("cache_creation") if isinstance(usage, dict) else None
        if long := count(lifetimes, "ephemeral_1h_input_tokens"):  # only a stream's start has it
            self.long_write_tokens = long
            self.cache_write_tokens = max(self.cache_write_tokens, long)
        self.read_terms(usage)
        self.read_cost(usage)
        if self._uncached is not None:
            self.input_tokens = self._uncached + self.cache_read_tokens + self.cache_write_tokens


def _input_schema(schema: Schema) -> Schema:
    """A field such as `$filter` may not be among the `properties`, but a pattern can name it."""
    fields = schema["properties"]
    if not (odd := [name for name in fields if not _FIELD_NAME.fullmatch(name)]):
        return schema
    patterns = {f"^{re.escape(name)}$": fields[name] for name in odd}
    return schema | {
        "properties": {name: field for name, field in fields.items() if name not in odd},
        "patternProperties": schema.get("patternProperties", {}) | patterns,
    }


def _messages(messages: list[Message]) -> list[Json]:
    """All the results of one turn must share a message, and no message may be empty."""
    written: list[Json] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = _blocks(message)
        if written and written[-1]["role"] == role:
            written[-1]["content"] += blocks
        elif blocks or role == "user":
            written.append({"role": role, "content": blocks or [_text("(empty)")]})
    return written


def _blocks(message: Message) -> list[Json]:
    calls = [
        {"type": "tool_use", "id": _id(call.id), "name": call.name, "input": call.arguments}
        for call in message.tool_requests
    ]
    if isinstance(message.reasoning, list):
        mended = iter(calls)
        return [next(mended) if b["type"] == "tool_use" else b for b in message.reasoning]
    content = [_text(message.text)] if message.text.strip() else []
    for file in message.files:
        source = {"type": "base64", "media_type": file.media_type, "data": file.base64}
        content.append({"type": "document" if is_pdf(file) else "image", "source": source})
    if message.role != "tool":
        return content + calls
    result = {
        "type": "tool_result",
        "tool_use_id": _id(message.tool_id or ""),
        "content": content if message.files else message.text or "(error)" * message.is_error,
        "is_error": message.is_error,
    }
    return [result]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _id(tool_id: str) -> str:
    """Another provider's model may have made it."""
    return _NOT_IN_IDS.sub("_", tool_id)
