"""An answer as it arrives: what it has cost so far, and the message that it becomes."""

import json

import pydantic_core

from stretto.activities.models.api import ModelApi, ModelRequest, ToolDraft
from stretto.activities.models.failures import unfinished
from stretto.activities.models.prices import estimate_tokens, spend_of
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.deltas import Stream
from stretto.activities.runtime.model_text import parse_json, whole_characters
from stretto.core.data.plain import digest
from stretto.core.data.usage import NOTHING, Spend
from stretto.core.wire.turns import Message, ToolRequest

_TOKENS_PER_ATTACHMENT = 1500


class _Text:
    """Passes text on in whole characters: a server may split one between two events."""

    def __init__(self, stream: Stream) -> None:
        self.parts: list[str] = []
        self.half = ""
        self._stream = stream

    def say(self, delta: str) -> None:
        delta, self.half = self.half + delta, ""
        if "\ud800" <= delta[-1:] <= "\udbff":
            delta, self.half = delta[:-1], delta[-1]
        if delta := whole_characters(delta):
            self.parts.append(delta)
            self._stream.text(delta)


class Answer:
    def __init__(self, model: str, api: type[ModelApi], request: ModelRequest, call: Call) -> None:
        self._text = _Text(call.stream)
        self.api = api(request, self._text.say)
        self._model = model
        self._call = call

    def set_billable(self, billable: bool) -> None:
        self._call.meter = self._spend if billable else lambda: NOTHING

    def message(self) -> Message:
        """Raises for an answer that is broken off, truncated or refused."""
        api = self.api
        if api.ending != "complete" or api.refusal:
            raise unfinished(api.ending, self._model, self._clean(api.refusal))
        requests: dict[str, ToolRequest] = {}
        for number, draft in enumerate(api.tools):
            tool_id = self._clean(str(draft.id))
            if not tool_id or tool_id in requests:
                tool_id = digest(self._call.note.key, number)[:9]  # Mistral takes no other length
            requests[tool_id] = self._request(draft, tool_id)
        if reasoning := api.reasoning():
            reasoning = json.loads(self._clean(json.dumps(reasoning, ensure_ascii=False)))
        return Message(
            role="assistant",
            text=self._clean("".join(self._text.parts) + self._text.half),
            tool_requests=list(requests.values()),
            model=self._model,
            reasoning=reasoning,
        )

    def _spend(self) -> Spend:
        api = self.api
        counted = api.input_tokens is not None and api.output_tokens is not None
        read, written = (0, 0) if counted else self._estimates()
        return spend_of(
            self._model,
            self._call.services.settings,
            api.input_tokens,
            api.output_tokens,
            cache_read_tokens=api.cache_read_tokens,
            cache_write_tokens=api.cache_write_tokens,
            input_estimate=read,
            output_estimate=written,
            cut_off=api.ending is None and not (counted and api.closed),
        )

    def _estimates(self) -> tuple[int, int]:
        request, thought = self.api.request, self.api.reasoning()
        said = [(message.text, message.tool_requests) for message in request.messages]
        read = estimate_tokens(
            len(pydantic_core.to_json([request.instructions, request.tools, said]))
        )
        read += _TOKENS_PER_ATTACHMENT * sum(len(message.files) for message in request.messages)
        pieces = self._text.parts + [piece for tool in self.api.tools for piece in tool.arguments]
        return read, estimate_tokens(sum(map(len, pieces)) + len(str(thought or "")))

    def _clean(self, text: str) -> str:
        return self._call.services.secrets.scrub(whole_characters(text))

    def _request(self, draft: ToolDraft, tool_id: str) -> ToolRequest:
        name = self._clean(str(draft.name)) or "unnamed"
        try:
            arguments = parse_json(self._clean("".join(draft.arguments)).strip() or "null")
            if isinstance(arguments, str):  # encoded twice
                arguments = parse_json(arguments or "null")
        except ValueError as error:
            return ToolRequest(id=tool_id, name=name, problem=f"arguments: not valid JSON: {error}")
        if not isinstance(arguments, dict | None):
            return ToolRequest(id=tool_id, name=name, problem="arguments: must be a JSON object")
        return ToolRequest(id=tool_id, name=name, arguments=arguments or {})
