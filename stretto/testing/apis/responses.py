"""OpenAI Responses."""

import time
from collections.abc import Iterator

from stretto.core.data.plain import Json
from stretto.testing.answer import Answer, split
from stretto.testing.apis import chat
from stretto.testing.log import Message, text_of

NAME = "openai-responses"
_INCOMPLETE = {"length": "max_output_tokens", "stop": None, "tool_calls": None}

error = chat.error


def read(body: Json) -> tuple[str, list[Message]]:
    items = body["input"]
    messages = [Message("system", body.get("instructions") or "")]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type", "message")
        if kind == "message":
            messages.append(Message(item["role"], text_of(item["content"])))
        elif kind.endswith("_call_output"):
            messages.append(Message("tool", text_of(item["output"])))
        elif kind.endswith("_call") and messages[-1].role != "assistant":
            messages.append(Message("assistant", ""))
    return chat.without_instructions(messages)


def whole(answer: Answer) -> Json:
    reason = _INCOMPLETE.get(answer.finish, answer.finish)
    return {
        "id": f"resp_{answer.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": answer.model,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "error": None,
        "output": list(_items(answer)),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": _usage(answer),
    }


def events(answer: Answer) -> Iterator[Json]:
    for number, (kind, fields) in enumerate(_events(answer)):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def is_text(event: Json) -> bool:
    return bool(event["type"] == "response.output_text.delta")


def _events(answer: Answer) -> Iterator[tuple[str, Json]]:
    done = whole(answer)
    begun = done | {
        "status": "in_progress",
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(done["output"]):
        blank = {
            key: type(item[key])() for key in item.keys() & {"content", "summary", "arguments"}
        }
        added = item | blank | {"status": "in_progress"}
        yield "output_item.added", {"output_index": index, "item": added}
        for kind, fields in _filling(item, answer):
            yield kind, {"output_index": index, "item_id": item["id"], **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield done["status"], {"response": done}


def _filling(item: Json, answer: Answer) -> Iterator[tuple[str, Json]]:
    match item:
        case {"type": "reasoning", "summary": [part]}:
            at: Json = {"summary_index": 0}
            yield "reasoning_summary_part.added", at | {"part": part | {"text": ""}}
            yield "reasoning_summary_text.delta", at | {"delta": part["text"]}
            yield "reasoning_summary_text.done", at | {"text": part["text"]}
            yield "reasoning_summary_part.done", at | {"part": part}
        case {"type": "message", "content": [part]}:
            at = {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            for piece in answer.pieces:
                yield "output_text.delta", at | {"delta": piece, "logprobs": []}
            yield "output_text.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        case {"name": name, "arguments": arguments}:
            for piece in split(arguments, 2):
                yield "function_call_arguments.delta", {"delta": piece}
            yield "function_call_arguments.done", {"name": name, "arguments": arguments}


def _items(answer: Answer) -> Iterator[Json]:
    if answer.reasoning:
        yield {
            "type": "reasoning",
            "id": f"rs_{answer.id}",
            "summary": [{"type": "summary_text", "text": answer.reasoning}],
            "encrypted_content": f"sealed-{answer.id}",
        }
    if answer.text or not answer.calls:
        yield {
            "type": "message",
            "id": f"msg_{answer.id}",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": answer.text, "annotations": []}],
        }
    for number, call in enumerate(answer.calls):
        yield {
            "type": "function_call",
            "id": f"fc_{answer.id}{number}",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.arguments,
            "status": "completed",
        }


def _usage(answer: Answer) -> Json:
    return (tokens := answer.tokens) and {
        "input_tokens": tokens.input,
        "output_tokens": tokens.output,
        "total_tokens": tokens.input + tokens.output,
        "input_tokens_details": {
            "cached_tokens": tokens.cached,
            "cache_write_tokens": tokens.written,
            "cache_write_tokens_details": {
                "ttl_30m_tokens": tokens.written - tokens.written_long,
                "ttl_12h_tokens": tokens.written_long,
            },
        },
        "output_tokens_details": {"reasoning_tokens": 0},
    }
