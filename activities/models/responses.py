"""OpenAI's Responses API, used without its server-side state."""

import json
from collections.abc import Callable

from stretto.activities.models.api import ModelApi, ModelRequest, ServerFault, ToolDraft, count
from stretto.activities.models.attachments import data_url, is_pdf
from stretto.core.data.plain import Json, as_text
from stretto.core.wire.turns import Message


class Responses(ModelApi):
    optional = {
        "encrypted_reasoning": ("encrypted content", "encrypted_content"),
        "schema": ("text.format", "response_format", "json_schema"),
    }

    def __init__(self, request: ModelRequest, say: Callable[[str], None]) -> None:
        super().__init__(request, say)
        self._items: list[dict[str, Json]] = []
        self._streamed = False

    @staticmethod
    def path(base: str) -> str:
        return f"{base}/responses"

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
            case "response.output_text.delta":
                self._streamed = True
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
        details = usage.get("input_tokens_details")
        self.cache_read_tokens = count(details, "cached_tokens") or 0
        self.cache_write_tokens = count(details, "cache_write_tokens") or 0
        status = body.get("status") or "completed"
        if status not in ("completed", "incomplete"):
            raise ServerFault(body.get("error") or f'the response ended as "{status}"')
        self._items = body.get("output") or self._items
        for item in self._items:
            self._read_item(item)
        if status == "completed":
            # llama.cpp says "completed" also when it stopped at the limit.
            at_limit = self.output_tokens and self.output_tokens == self.request.max_tokens
            self.ending = "truncated" if at_limit else "complete"
        elif (body.get("incomplete_details") or {}).get("reason") == "content_filter":
            self.ending = "refused"
        else:
            self.ending = "truncated"

    def reasoning(self) -> Json:
        """All the items: each piece of reasoning must go back beside what followed it."""
        if any(item.get("type") == "reasoning" or item.get("phase") for item in self._items):
            return self._items
        return None

    def _read_item(self, item: dict[str, Json]) -> None:
        if item.get("type") == "function_call":
            arguments = as_text(item.get("arguments") or "")
            self.tools.append(ToolDraft(item.get("call_id") or "", item["name"], [arguments]))
        elif item.get("type") == "message":
            for part in item.get("content") or ():
                self.refusal += part.get("refusal") or ""
                if part.get("type") == "output_text" and not self._streamed:
                    self.say(part["text"])


def _items(message: Message) -> list[Json]:
    if message.role == "user":
        return [{"role": "user", "content": _content(message)}]
    if message.role == "tool":
        output = _content(message)
        return [{"type": "function_call_output", "call_id": message.tool_id, "output": output}]
    calls = [
        {
            "type": "function_call",
            "call_id": request.id,
            "name": request.name,
            "arguments": json.dumps(request.arguments),
        }
        for request in message.tool_requests
    ]
    if message.reasoning:
        mended = iter(calls)
        return [
            {**item, **next(mended)} if item.get("type") == "function_call" else item
            for item in message.reasoning
        ]
    said = [{"type": "message", "role": "assistant", "content": message.text}]
    return said + calls if message.text else calls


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
