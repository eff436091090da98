"""A request in pydantic-ai's terms, and its response in ours."""

import base64

from pydantic_ai import messages as theirs
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from stretto.activities.models.api import Bridged, Ending, ModelRequest, ToolDraft
from stretto.core.data.plain import Json, as_text
from stretto.core.wire.turns import MISFIT, Message

_ENDINGS: dict[str | None, Ending] = {
    "stop": "complete",
    "tool_call": "complete",
    "length": "truncated",
    "content_filter": "refused",
    "error": "broken",
}
_KEPT = {"kind", "parts", "model_name", "provider_name", "provider_url", "canonical_system"}
_FORM = theirs.ModelMessagesTypeAdapter


def parameters(request: ModelRequest, model: Model) -> ModelRequestParameters:
    """Many models call no tool once a schema is enforced, so it waits until an answer misfits."""
    tools = [
        ToolDefinition(
            name=tool.name,
            description=tool.description,
            parameters_json_schema=tool.parameters,
            strict=False,
        )
        for tool in request.tools
    ]
    last = request.messages[-1]
    answering = not tools or (last.role == "user" and last.text.startswith(MISFIT))
    if not (answering and request.schema and model.profile.get("supports_json_schema_output")):
        return ModelRequestParameters(function_tools=tools)
    output = OutputObjectDefinition(request.schema, name="answer", strict=True)
    return ModelRequestParameters(output_mode="native", output_object=output)


def history(request: ModelRequest) -> list[theirs.ModelMessage]:
    made: list[theirs.ModelMessage] = []
    names: dict[str | None, str] = {}
    for message in request.messages:
        if message.role == "assistant":
            names |= {call.id: call.name for call in message.tool_requests}
            made.append(_response(message))
            continue
        files = [
            theirs.BinaryContent(base64.b64decode(file.base64 or ""), media_type=file.media_type)
            for file in message.files
        ]
        content: Json = [message.text, *files] if files else message.text
        part: theirs.ModelRequestPart = theirs.UserPromptPart(content or "(empty)")
        if message.role == "tool":
            name, tool_id = names[message.tool_id], message.tool_id or ""
            part = theirs.ToolReturnPart(
                name, content, tool_id, outcome="failed" if message.is_error else "success"
            )
        # The results of one turn must share a message.
        before = made.pop().parts if made and isinstance(made[-1], theirs.ModelRequest) else []
        parts = [*before, part]
        made.append(theirs.ModelRequest(parts, instructions=request.instructions or None))
    return made


def _response(message: Message) -> theirs.ModelResponse:
    calls = [theirs.ToolCallPart(c.name, c.arguments, c.id) for c in message.tool_requests]
    if not message.reasoning:
        return theirs.ModelResponse([theirs.TextPart(message.text)] * bool(message.text) + calls)
    [response] = _FORM.validate_python([message.reasoning])
    assert isinstance(response, theirs.ModelResponse)
    signed = [part for part in response.parts if isinstance(part, theirs.ToolCallPart)]
    for part, call in zip(signed, calls, strict=True):  # whose ids and arguments may be mended
        part.tool_name, part.args, part.tool_call_id = call.tool_name, call.args, call.tool_call_id
    return response


def hear(event: theirs.ModelResponseStreamEvent, api: Bridged) -> None:
    api.request.on_begin()
    match event:
        case theirs.PartStartEvent(part=theirs.TextPart(content=text)):
            api.say(text)
        case theirs.PartDeltaEvent(delta=theirs.TextPartDelta(content_delta=text)):
            api.say(text)


def read(response: theirs.ModelResponse, api: Bridged) -> None:
    """Also of one that broke off, for what it has cost."""
    usage, texts = response.usage, []
    api.input_tokens = usage.input_tokens or None
    api.cache_read_tokens = usage.cache_read_tokens
    api.cache_write_tokens = usage.cache_write_tokens
    api.long_write_tokens = usage.cache_write_1h_tokens
    api.read_terms(details := response.provider_details or {})
    api.read_cost(details | {"cost_details": details})
    reason = details.get("finish_reason")
    if response.state in ("incomplete", "interrupted") or not (reason or response.finish_reason):
        return
    api.output_tokens = usage.output_tokens if usage.input_tokens else None
    ending = _ENDINGS.get(response.finish_reason if response.state == "complete" else None)
    api.end(ending or "unknown", f"the finish reason {reason or response.finish_reason}")
    for part in response.parts:
        if isinstance(part, theirs.ToolCallPart):
            api.tools.append(ToolDraft(part.tool_call_id, part.tool_name, [as_text(part.args)]))
        elif isinstance(part, theirs.TextPart):
            texts += [part.content] * ((part.provider_details or {}).get("phase") != "commentary")
        elif not isinstance(part, theirs.ThinkingPart):
            api.end("unknown", f"a part of the kind {part.part_kind}")
    api.final_text = "".join(texts)
    if any(p.part_kind == "thinking" or getattr(p, "provider_details", 0) for p in response.parts):
        [whole] = _FORM.dump_python([response], mode="json", exclude_none=True)
        api.parts = {name: value for name, value in whole.items() if name in _KEPT}
