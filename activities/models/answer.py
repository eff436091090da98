"""An answer as it arrives: what it has cost so far, and the message that it becomes."""

import json
from typing import Literal

import pydantic_core

from stretto.activities.models.api import ModelApi, ModelRequest, ToolDraft
from stretto.activities.models.failures import unfinished
from stretto.activities.models.prices import estimate_tokens, spend_of
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.deltas import Stream
from stretto.activities.runtime.model_text import parse_json, whole_characters
from stretto.core.data.digits import with_digits
from stretto.core.data.plain import digest
from stretto.core.data.usage import NOTHING, Spend
from stretto.core.wire.turns import Message, ToolRequest

_TOKENS_PER_ATTACHMENT = 1500
_THINK, _END_THINK, _LONGEST_START = "<think>", "</think>", 100


class _Text:
    """Passes text on in whole characters, and without a leading block of reasoning.

    A server may split a character, or a tag, between two events.
    """

    def __init__(self, stream: Stream | None) -> None:
        self.parts: list[str] = []
        self.received = 0
        self._held = ""
        self._place: Literal["start", "thought", "after", "answer"] = "start"
        self._stream = stream

    @property
    def whole(self) -> str | None:
        """None while the reasoning has no end."""
        return None if self._place == "thought" else "".join(self.parts) + self._held

    def say(self, delta: str) -> None:
        self.received += len(delta)
        delta, self._held = self._held + delta, ""
        if self._place == "start":
            if len(delta) < _LONGEST_START and _THINK.startswith(delta.lstrip()):
                self._held = delta
                return
            self._place = "thought" if delta.lstrip().startswith(_THINK) else "answer"
        if self._place == "thought":
            thought, closed, delta = delta.partition(_END_THINK)
            if not closed:
                self._held = thought[-len(_END_THINK) :]
                return
            self._place = "after"
        if self._place == "after" and (delta := delta.lstrip()):
            self._place = "answer"
        if "\ud800" <= delta[-1:] <= "\udbff":
            delta, self._held = delta[:-1], delta[-1]
        if delta := whole_characters(delta):
            self.parts.append(delta)
            if self._stream:
                self._stream.text(delta)


class Answer:
    def __init__(self, model: str, api: type[ModelApi], request: ModelRequest, call: Call) -> None:
        self._text = _Text(call.stream)
        self.api = api(request, self._text.say)
        self._model = model
        self.call = call

    def set_billable(self, billable: bool) -> None:
        """Whenever it changes whether the server may be charging for this."""
        self.call.meter = self._spend if billable else lambda: NOTHING

    def message(self) -> Message:
        """Raises for an answer that is broken off, truncated or refused."""
        api, text = self.api, self._text
        if api.final_text is not None:
            text = _Text(None)
            text.say(api.final_text)
        said = text.whole
        if api.ending and said is None and not api.tools:
            api.end("broken", f"reasoning that has no {_END_THINK}")
        if api.ending != "complete" or api.refusal:
            raise unfinished(api.ending, self._model, *map(self._clean, (api.reason, api.refusal)))
        requests: dict[str, ToolRequest] = {}
        used = {request.id for message in api.request.messages for request in message.tool_requests}
        for number, draft in enumerate(api.tools):
            tool_id = self._clean(str(draft.id))
            if not tool_id or tool_id in requests or tool_id in used:
                tool_id = digest(self.call.note.key, number)[:9]  # Mistral takes no other length
            requests[tool_id] = self._request(draft, tool_id)
        if reasoning := api.reasoning():
            reasoning = json.loads(self._clean(json.dumps(reasoning, ensure_ascii=False)))
        return Message(
            role="assistant",
            text=self._clean(said or ""),
            tool_requests=list(requests.values()),
            model=self._model,
            reasoning=reasoning,
            afresh="reasoning" in api.request.without,
        )

    def _spend(self) -> Spend:
        api = self.api
        counted = api.input_tokens is not None and api.output_tokens is not None
        read, written = (0, 0) if counted else self._estimates()
        return spend_of(
            self._model,
            self.call.services.settings,
            api.input_tokens,
            api.output_tokens,
            cache_read_tokens=api.cache_read_tokens,
            cache_write_tokens=api.cache_write_tokens,
            long_write_tokens=api.long_write_tokens,
            terms=api.terms,
            cost_usd=api.stated_usd,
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
        asked = sum(len(piece) for tool in self.api.tools for piece in tool.arguments)
        return read, estimate_tokens(self._text.received + asked + len(str(thought or "")))

    def _clean(self, text: str) -> str:
        return self.call.services.secrets.scrub(whole_characters(text))

    def _request(self, draft: ToolDraft, tool_id: str) -> ToolRequest:
        name = self._clean(str(draft.name)) or "unnamed"
        try:
            arguments = parse_json(text := self._clean("".join(draft.arguments)).strip() or "null")
            if isinstance(arguments, str):  # encoded twice
                arguments = parse_json(text := arguments or "null")
        except ValueError as error:
            return ToolRequest(id=tool_id, name=name, problem=f"arguments: not valid JSON: {error}")
        if not isinstance(arguments, dict | None):
            return ToolRequest(id=tool_id, name=name, problem="arguments: must be a JSON object")
        schemas = (tool.parameters for tool in self.api.request.tools if tool.name == name)
        arguments = with_digits(arguments or {}, text, *schemas)
        return ToolRequest(id=tool_id, name=name, arguments=arguments)
