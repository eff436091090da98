"""OpenAI's chat completions, and the many servers that imitate them."""

import json
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby

from stretto.activities.models.api import (
    Ending,
    ModelApi,
    ModelRequest,
    ServerFault,
    ToolDraft,
    count,
    short_id,
)
from stretto.activities.models.attachments import data_url, is_pdf
from stretto.core.data.files import File
from stretto.core.data.plain import Json
from stretto.core.wire.turns import Message

_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("stop", "stop_sequence", "eos", "eos_token", "end_turn"), "complete"),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "complete"),
    **dict.fromkeys(("length", "max_tokens"), "truncated"),
    **dict.fromkeys(("model_length", "model_context_window_exceeded"), "context_length"),
    **dict.fromkeys(("content_filter", "refusal", "safety", "sensitive", "recitation"), "refused"),
    **dict.fromkeys(("malformed_function_call", "schema_enforcement_failed"), "broken"),
}
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource", "network_error")


class ChatCompletions(ModelApi):
    optional = {
        "stream_options": ("stream_options",),
        "max_tokens": ("max_completion_tokens",),
        "schema": ("response_format", "json_schema"),
        "cache": ("prompt_cache",),
        "this_api": ("/responses", "responses api"),
    }

    def __init__(self, request: ModelRequest, say: Callable[[str], None]) -> None:
        super().__init__(request, say)
        self._open: dict[Json, ToolDraft] = {}
        self._thoughts: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[dict[str, Json]] = []
        self._signatures: dict[str, Json] = {}
        self._begun = False

    @staticmethod
    def path(base: str) -> str:
        return f"{base}/chat/completions"

    def body(self) -> dict[str, Json]:
        request = self.request
        at_openai = request.host.endswith(_OPENAI_HOSTS)
        # OpenAI's reasoning models refuse the old name; other servers may ignore the new one.
        new_name = at_openai or "max_tokens" in request.without
        body: dict[str, Json] = {
            "model": request.model,
            "messages": _messages(request),
            "stream": True,
            "temperature": request.temperature,
            "max_completion_tokens" if new_name else "max_tokens": request.max_tokens,
        }
        if "stream_options" not in request.without:
            body["stream_options"] = {"include_usage": True}
        if request.tools:
            body["tools"] = [{"type": "function", "function": dict(t)} for t in request.tools]
        # Elsewhere a schema becomes a grammar, which leaves the model no way to call a tool.
        if request.schema and (at_openai or not request.tools):
            wanted = {"name": "answer", "strict": True, "schema": request.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return body

    def read_event(self, event: dict[str, Json]) -> None:
        self.read_terms(event)
        if usage := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self._read_usage(usage)
        for choice in event.get("choices") or ():  # Azure's first chunk has none
            if choice.get("index"):
                continue
            self.request.on_begin()
            reason = choice.get("finish_reason")
            if choice.get("error") or reason in _BROKEN_OFF:
                raise ServerFault(choice.get("error") or f'the answer ended with "{reason}"')
            self._read_delta(choice.get("delta") or choice.get("message") or {})
            if reason:  # Gemini puts a kind and a colon before some
                ending = _ENDINGS.get(reason.lower().rpartition(" ")[2], "unknown")
                self.end(ending, f'the finish reason "{reason}"')

    def read_whole(self, body: dict[str, Json]) -> None:
        self.read_event(body)
        self.read_done()

    def read_done(self) -> None:
        self.closed = True
        if self._begun:  # some servers never give a finish_reason
            self.ending = self.ending or "complete"

    def reasoning(self) -> Json:
        fields: dict[str, Json] = {name: "".join(parts) for name, parts in self._thoughts.items()}
        if self._details:
            fields["reasoning_details"] = _rejoined(self._details)
        if fields or self._signatures:
            return {"fields": fields, "signatures": self._signatures}
        return None

    def _read_delta(self, delta: dict[str, Json]) -> None:
        content, calls = delta.get("content"), delta.get("tool_calls")
        self._begun = self._begun or bool(content or calls)
        if isinstance(content, list):  # Mistral mixes text and thinking chunks
            for kind in {part.get("type") for part in content} - {"text", "thinking", "reference"}:
                self.end("unknown", f'content of type "{kind}"')
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        if content:
            self.say(content)
        self.refusal += delta.get("refusal") or ""
        for name in ("reasoning_content", "reasoning"):
            if isinstance(thought := delta.get(name), str):
                self._thoughts[name].append(thought)
        self._details += delta.get("reasoning_details") or ()
        for position, piece in enumerate(calls or ()):
            self._read_call(piece, position)

    def _read_call(self, piece: dict[str, Json], position: int) -> None:
        if (kind := piece.get("type") or "function") != "function":
            self.end("unknown", f'a tool call of type "{kind}"')
        function = piece.get("function") or {}
        call_id, name = piece.get("id") or "", function.get("name") or ""
        index = piece.get("index")
        draft = self._open.get(index)
        # Some servers give every call the index 0, or none: a new id or name starts the next.
        if draft is None or (name and draft.name and _is_another(draft, call_id, name, position)):
            draft = self._open[index] = ToolDraft()
            self.tools.append(draft)
        draft.id, draft.name = draft.id or call_id, draft.name or name
        if arguments := function.get("arguments"):
            draft.arguments.append(arguments if type(arguments) is str else json.dumps(arguments))
        if signature := piece.get("extra_content"):  # Gemini's thought signature
            self._signatures[str(self.tools.index(draft))] = signature

    def _read_usage(self, usage: Json) -> None:
        read, written = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
        if not read and not written:  # zeros stand in for "not counted"
            return
        if read is not None and written is not None:
            # Gemini and xAI count reasoning only in the total.
            written = max(written, (count(usage, "total_tokens") or 0) - read)
        self.input_tokens, self.output_tokens = read, written
        self.read_charges(usage, usage.get("prompt_tokens_details"))


def _rejoined(pieces: list[dict[str, Json]]) -> list[Json]:
    """OpenRouter streams a block of reasoning in pieces, but its signature is for the whole."""
    blocks: list[Json] = []
    for (kind, _), run in groupby(pieces, lambda piece: (piece.get("type"), piece.get("index"))):
        parts = list(run)
        if kind in ("reasoning.text", "reasoning.summary"):
            name = kind.removeprefix("reasoning.")
            fields = {k: v for part in parts for k, v in part.items() if v not in (None, "")}
            parts = [fields | {name: "".join(part.get(name) or "" for part in parts)}]
        blocks += parts
    return blocks


def _is_another(draft: ToolDraft, call_id: str, name: str, position: int) -> bool:
    if call_id and draft.id and call_id != draft.id:
        return True
    finished = not call_id and bool(draft.arguments) and draft.arguments[-1].endswith("}")
    return name != draft.name or position > 0 or finished


def _messages(request: ModelRequest) -> list[Json]:
    written: list[Json] = []
    if request.instructions:
        written.append({"role": "system", "content": request.instructions})
    shown: list[File] = []
    for message, following in zip(request.messages, [*request.messages[1:], None], strict=False):
        if message.role == "user":
            written.append(_user(message.text, message.files))
        elif message.role == "assistant":
            written.append(_assistant(message, request))
        else:
            tool_id = _id(message.tool_id, request)
            written.append({"role": "tool", "tool_call_id": tool_id, "content": message.text})
            # A tool message holds only text, and nothing may come between one turn's results.
            shown += message.files
            if shown and (following is None or following.role != "tool"):
                written.append(_user("The files that the tools returned:", shown))
                shown = []
    return written


def _user(text: str, files: list[File]) -> Json:
    if not files:
        return {"role": "user", "content": text}
    parts = [
        {"type": "file", "file": {"filename": file.path, "file_data": data_url(file)}}
        if is_pdf(file)
        else {"type": "image_url", "image_url": {"url": data_url(file)}}
        for file in files
    ]
    return {"role": "user", "content": [{"type": "text", "text": text}, *parts]}


def _id(tool_id: str | None, request: ModelRequest) -> str | None:
    """A gateway may keep a signature in a long id, so only other models' ids are shortened."""
    return tool_id if request.one_model else short_id(tool_id, 40)


def _assistant(message: Message, sent: ModelRequest) -> Json:
    kept = message.reasoning if isinstance(message.reasoning, dict) else {}
    written = {"role": "assistant", "content": message.text, **kept.get("fields", {})}
    for number, request in enumerate(message.tool_requests):
        function = {"name": request.name, "arguments": json.dumps(request.arguments)}
        call = {"id": _id(request.id, sent), "type": "function", "function": function}
        if signature := kept.get("signatures", {}).get(str(number)):
            call["extra_content"] = signature
        written.setdefault("tool_calls", []).append(call)
        written["content"] = message.text or None
    return written
