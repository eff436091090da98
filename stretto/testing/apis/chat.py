"""OpenAI chat completions."""

import time
from collections.abc import Iterator

from stretto.core.data.plain import Json
from stretto.testing.answer import Answer, Call
from stretto.testing.log import Message, text_of
from stretto.testing.replies import Fail

NAME = "openai"
_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


def read(body: Json) -> tuple[str, list[Message]]:
    return without_instructions(
        [Message(message["role"], text_of(message.get("content"))) for message in body["messages"]]
    )


def without_instructions(messages: list[Message]) -> tuple[str, list[Message]]:
    roles = ("system", "developer")
    instructions = "\n\n".join(text for role, text in messages if role in roles and text)
    return instructions, [message for message in messages if message.role not in roles]


def whole(answer: Answer) -> Json:
    content = answer.text or (None if answer.calls else "")
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.calls:
        message["tool_calls"] = [_call(call, call.arguments) for call in answer.calls]
    choice = {"index": 0, "message": message, "finish_reason": answer.finish, "logprobs": None}
    return {**_head(answer, "chat.completion"), "choices": [choice], "usage": _usage(answer)}


def events(answer: Answer) -> Iterator[Json]:
    head = _head(answer, "chat.completion.chunk")

    def chunk(finish: str | None = None, **delta: Json) -> Json:
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk(role="assistant", content="")
    if answer.reasoning:
        yield chunk(reasoning_content=answer.reasoning)
    for piece in answer.pieces:
        yield chunk(content=piece)
    for index, call in enumerate(answer.calls):
        yield chunk(tool_calls=[{"index": index, **_call(call, "")}])
        for piece in call.pieces:
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    yield chunk(answer.finish)
    if answer.tokens and (answer.body.get("stream_options") or {}).get("include_usage"):
        yield {**head, "choices": [], "usage": _usage(answer)}
    yield "[DONE]"


def is_text(event: Json) -> bool:
    return event != "[DONE]" and any(choice["delta"].get("content") for choice in event["choices"])


def error(fail: Fail) -> Json:
    kind = "server_error" if fail.status >= 500 else "invalid_request_error"
    code = fail.code or _CODES.get(fail.status)
    return {"error": {"message": fail.message, "type": kind, "param": fail.param, "code": code}}


def _head(answer: Answer, kind: str) -> Json:
    created = int(time.time())
    return {
        "id": f"chatcmpl-{answer.id}",
        "object": kind,
        "created": created,
        "model": answer.model,
    }


def _call(call: Call, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _usage(answer: Answer) -> Json:
    return (tokens := answer.tokens) and {
        "prompt_tokens": tokens.input,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.input + tokens.output,
        "prompt_tokens_details": {
            "cached_tokens": tokens.cached,
            "cache_write_tokens": tokens.written,
        },
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
