"""An answer as it arrives, and as the message that it becomes."""

import json

from stretto.activities.call import Call
from stretto.activities.model_text import parse_json, whole_characters
from stretto.activities.models.api import ModelApi, ToolDraft
from stretto.core.data import digest
from stretto.core.turns import Message, ToolRequest


class Answer:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._parts: list[str] = []
        self._half = ""

    def say(self, delta: str) -> None:
        """Passes text on in whole characters: a server may split one between two events."""
        delta, self._half = self._half + delta, ""
        if "\ud800" <= delta[-1:] <= "\udbff":
            delta, self._half = delta[:-1], delta[-1]
        if delta := whole_characters(delta):
            self._parts.append(delta)
            self._call.stream.text(delta)

    def characters(self, api: ModelApi) -> int:
        """How much the model has written so far."""
        pieces = self._parts + [piece for tool in api.tools for piece in tool.arguments]
        thought = api.reasoning()
        return sum(map(len, pieces)) + (len(json.dumps(thought)) if thought else 0)

    def message(self, api: ModelApi, model: str) -> Message:
        requests: dict[str, ToolRequest] = {}
        for number, draft in enumerate(api.tools):
            tool_id = self.clean(str(draft.id))
            if not tool_id or tool_id in requests:
                tool_id = digest(self._call.note.key, number)[:9]  # Mistral takes no other length
            requests[tool_id] = self._request(draft, tool_id)
        if reasoning := api.reasoning():
            reasoning = json.loads(self.clean(json.dumps(reasoning, ensure_ascii=False)))
        return Message(
            role="assistant",
            text=self.clean("".join(self._parts) + self._half),
            tool_requests=list(requests.values()),
            model=model,
            reasoning=reasoning,
        )

    def clean(self, text: str) -> str:
        return self._call.services.secrets.scrub(whole_characters(text))

    def _request(self, draft: ToolDraft, tool_id: str) -> ToolRequest:
        name = self.clean(str(draft.name)) or "unnamed"
        try:
            arguments = parse_json(self.clean("".join(draft.arguments)).strip() or "null")
            if isinstance(arguments, str):  # encoded twice
                arguments = parse_json(arguments or "null")
        except ValueError as error:
            return ToolRequest(id=tool_id, name=name, problem=f"arguments: not valid JSON: {error}")
        if not isinstance(arguments, dict | None):
            return ToolRequest(id=tool_id, name=name, problem="arguments: must be a JSON object")
        return ToolRequest(id=tool_id, name=name, arguments=arguments or {})
