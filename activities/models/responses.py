"""OpenAI's Responses API, used without its server-side state."""

import json
from collections.abc import Callable

from stretto.activities.models.api import (
    Ending,
    ModelApi,
    ModelRequest,
    ServerFault,
    ToolDraft,
    count,
    merged,
    short_id,
)
from stretto.activities.models.attachments import data_url, is_pdf
from stretto.core.data.plain import Json, as_text
from stretto.core.wire.turns import Message

_CHAT_ONLY = {"seed", "stop", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs"}
_CHAT_ONLY |= {"audio", "modalities", "prediction", "web_search_options"}
_LEAST_MAX_TOKENS = 16
_INCOMPLETE: dict[str, Ending] = {"max_output_tokens": "truncated", "content_filter": "refused"}
_NOTES = {"reasoning", "reasoning_deadline", "current_time_reminder", "compaction"}
_NOTES |= {"web_search_call", "file_search_call", "code_interpreter_call"}
"""The items that neither answer nor ask for anything."""


class Responses(ModelApi):
    optional = {
        "encrypted_reasoning": ("encrypted content", "encrypted_content"),
        "schema": ("text.format", "response_format", "json_schema"),
        "cache": ("prompt_cache",),
        "this_api": ("not supported with the responses api", "only supported in v1/chat"),
    }

    def __init__(self, request: ModelRequest, say: Callable[[str], None]) -> None:
        super().__init__(request, say)
        self._items: list[dict[str, Json]] = []
        self._phases: dict[Json, Json] = {}

    @staticmethod
    def path(base: str) -> str:
        return f"{base}/responses"

    @staticmethod
    def can_say(request: ModelRequest, options: dict[str, Json]) -> bool:
        """Whether it can stand in for chat completions."""
        short = 0 < (request.max_tokens or 0) < _LEAST_MAX_TOKENS
        return not short and not options.keys() & _CHAT_ONLY

    def with_options(self, options: dict[str, Json]) -> dict[str, Json]:
        """Options may be written as for chat completions."""
        body = self.body()
        for name, value in options.items():
            body = merged(body, _translated(name, value))
        return body

    def body(self) -> dict[str, Json]:
        request = self.request
        body: dict[str, Json] = {
            "model": request.model,
            "instructions": request.instructions or None,
            "input": [item for message in request.messages for item in _items(message)],
            "stream": True,
            "store": False,
            "temperature": request.temperature,
            "max_output_tokens": request.max_tokens,
        }
        if "encrypted_reasoning" not in request.without:
            body["include"] = ["reasoning.encrypted_content"]
        if request.tools:
            # Left to itself, this API makes every optional parameter a required one.
            body["tools"] = [
                {"type": "function", **dict(t), "strict": False} for t in request.tools
            ]
        if request.schema:
            wanted = {"name": "answer", "strict": True, "schema": request.schema}
            body["text"] = {"format": {"type": "json_schema", **wanted}}
        return body

    def read_event(self, event: dict[str, Json]) -> None:
        match event.get("type"):
            case "response.output_item.added":
                self.request.on_begin()
                self._phases[event.get("output_index")] = event["item"].get("phase")
            case "response.output_text.delta":
                if self._phases.get(event.get("output_index")) in (None, "final_answer"):
                    self.say(event["delta"])
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                self.read_whole({"status": kind.removeprefix("response."), **event["response"]})

    def read_whole(self, body: dict[str, Json]) -> None:
        self.closed = True
        usage = body.get("usage") or {}
        self.input_tokens = count(usage, "input_tokens")
        self.output_tokens = count(usage, "output_tokens")
        self.read_charges(usage, usage.get("input_tokens_details"))
        self.read_terms(body)
        status = body.get("status") or "completed"
        if status not in ("completed", "incomplete"):
            raise ServerFault(body.get("error") or f'the response ended as "{status}"')
        self._items = body.get("output") or self._items
        if status == "completed":
            # llama.cpp says "completed" also when it stopped at the limit.
            at_limit = self.output_tokens and self.output_tokens == self.request.max_tokens
            self.ending = "truncated" if at_limit else "complete"
        else:
            reason = (body.get("incomplete_details") or {}).get("reason") or "max_output_tokens"
            self.end(_INCOMPLETE.get(reason, "unknown"), f'an incomplete end, for "{reason}"')
        for item in self._items:
            self._read_item(item)
        phases = {item.get("phase") for item in self._items if item.get("type") == "message"}
        if phases == {"commentary"} and not self.tools:
            self.end("broken", "commentary, and no answer")

    def reasoning(self) -> Json:
        """All the items: each piece of reasoning must go back beside what followed it."""
        if any(item.get("type") == "reasoning" or item.get("phase") for item in self._items):
            return self._items
        return None

    def _read_item(self, item: dict[str, Json]) -> None:
        kind, phase = item.get("type"), item.get("phase")
        if kind not in _NOTES and item.get("status") == "incomplete":
            self.end("truncated")
        if kind == "function_call":
            arguments = as_text(item.get("arguments") or "")
            self.tools.append(ToolDraft(item.get("call_id") or "", item["name"], [arguments]))
        elif kind == "message" and phase not in (None, "commentary", "final_answer"):
            self.end("unknown", f'a message in the phase "{phase}"')
        elif kind == "message":
            for part in item.get("content") or ():
                self.refusal += part.get("refusal") or ""
                if part.get("type") == "output_text":
                    said = "" if phase == "commentary" else part["text"]
                    self.final_text = (self.final_text or "") + said
                elif part.get("type") != "refusal":
                    self.end("unknown", f'content of type "{part.get("type")}"')
        elif kind not in _NOTES:
            self.end("unknown", f'an item of type "{kind}"')


def _translated(name: str, value: Json) -> dict[str, Json]:
    match name, value:
        case "reasoning_effort", _:
            return {"reasoning": {"effort": value}}
        case "verbosity", _:
            return {"text": {"verbosity": value}}
        case "max_tokens" | "max_completion_tokens", _:
            return {"max_output_tokens": value}
        case "response_format", {"json_schema": dict(wanted)}:
            return {"text": {"format": {"type": "json_schema", **wanted}}}
        case "response_format", _:
            return {"text": {"format": value}}
        case "tool_choice", {"function": dict(function)}:
            return {name: {"type": "function", **function}}
        case "stream_options", dict():
            return {name: {k: v for k, v in value.items() if k != "include_usage"} or None}
    return {name: value}


def _items(message: Message) -> list[Json]:
    if message.role == "user":
        return [{"role": "user", "content": _content(message)}]
    if message.role == "tool":
        output, call_id = _content(message), short_id(message.tool_id, 64)
        return [{"type": "function_call_output", "call_id": call_id, "output": output}]
    calls = [
        {
            "type": "function_call",
            "call_id": short_id(request.id, 64),
            "name": request.name,
            "arguments": json.dumps(request.arguments),
        }
        for request in message.tool_requests
    ]
    if isinstance(message.reasoning, list):
        mended = iter(calls)
        items = [
            {**item, **next(mended)} if item.get("type") == "function_call" else item
            for item in message.reasoning
        ]
        if not any(map(_is_hollow, items)):
            return items
        # An id would make the server look for the reasoning that came before it.
        return [{k: v for k, v in i.items() if k != "id"} for i in items if not _is_hollow(i)]
    said = [{"type": "message", "role": "assistant", "content": message.text}]
    return said + calls if message.text else calls


def _is_hollow(item: Json) -> bool:
    """Reasoning that only names what the server was told not to store."""
    held = item.get("encrypted_content") or item.get("content")
    return item.get("type") == "reasoning" and not held


def _content(message: Message) -> Json:
    if not message.files:
        return message.text
    parts = [
        {"type": "input_file", "filename": file.path, "file_data": data_url(file)}
        if is_pdf(file)
        else {"type": "input_image", "image_url": data_url(file), "detail": "auto"}
        for file in message.files
    ]
    return [{"type": "input_text", "text": message.text}, *parts]
