"""Anthropic Messages."""

import json
from collections.abc import Iterator

from stretto.core.data.plain import Json
from stretto.testing.answer import Answer
from stretto.testing.checks.anthropic import signature
from stretto.testing.log import Message, text_of
from stretto.testing.replies import Fail

NAME = "anthropic"
_STOPS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
}
_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def read(body: Json) -> tuple[str, list[Message]]:
    messages: list[Message] = []
    for message in body["messages"]:
        content = message["content"]
        blocks = [] if isinstance(content, str) else content
        results = [block for block in blocks if block["type"] == "tool_result"]
        messages += [Message("tool", text_of(result.get("content"))) for result in results]
        if (text := text_of(content)) or not results:
            messages.append(Message(message["role"], text))
    return text_of(body.get("system")), messages


def whole(answer: Answer) -> Json:
    content: list[Json] = []
    if answer.reasoning:
        signed = signature(answer.reasoning, answer.body)
        content.append({"type": "thinking", "thinking": answer.reasoning, "signature": signed})
    if answer.text:
        content.append({"type": "text", "text": answer.text})
    for call in answer.calls:
        arguments = json.loads(call.arguments)
        content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
    return _message(answer) | _stop(answer) | {"content": content} | _usage(answer)


def events(answer: Answer) -> Iterator[Json]:
    yield {"type": "message_start", "message": _message(answer) | _usage(answer, output_tokens=1)}
    yield {"type": "ping"}
    for index, (block, deltas) in enumerate(_blocks(answer)):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": _stop(answer)} | _usage(answer, lifetimes=False)
    yield {"type": "message_stop"}


def is_text(event: Json) -> bool:
    return "text" in event.get("delta", ())


def error(fail: Fail) -> Json:
    usual = "api_error" if fail.status >= 500 else "invalid_request_error"
    kind = fail.code or _ERRORS.get(fail.status, usual)
    return {"type": "error", "error": {"type": kind, "message": fail.message}}


def _blocks(answer: Answer) -> Iterator[tuple[Json, list[Json]]]:
    if answer.reasoning:
        deltas = [
            {"type": "thinking_delta", "thinking": answer.reasoning},
            {"type": "signature_delta", "signature": signature(answer.reasoning, answer.body)},
        ]
        yield {"type": "thinking", "thinking": "", "signature": ""}, deltas
    if answer.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in answer.pieces]
        yield {"type": "text", "text": ""}, deltas
    for call in answer.calls:
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in call.pieces]
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}, deltas


def _message(answer: Answer) -> Json:
    return {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "model": answer.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
    }


def _stop(answer: Answer) -> Json:
    return {"stop_reason": _STOPS.get(answer.finish, answer.finish), "stop_sequence": None}


def _usage(answer: Answer, lifetimes: bool = True, **so_far: int) -> Json:
    if not (tokens := answer.tokens):
        return {}
    usage: Json = {
        "input_tokens": tokens.input - tokens.cached - tokens.written,  # it counts those apart
        "output_tokens": tokens.output,
        "cache_read_input_tokens": tokens.cached,
        "cache_creation_input_tokens": tokens.written,
    }
    if lifetimes:
        usage["cache_creation"] = {
            "ephemeral_5m_input_tokens": tokens.written - tokens.written_long,
            "ephemeral_1h_input_tokens": tokens.written_long,
        }
    return {"usage": usage | so_far}
