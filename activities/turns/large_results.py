"""Tool results that are too large for the model: stored whole, and read in parts."""

import asyncio
import re
from itertools import islice

from stretto.activities.models.attachments import with_contents
from stretto.activities.runtime.services import Services
from stretto.activities.turns.transcripts import as_prose, everything
from stretto.core.wire.turns import Message, Setup, ToolRequest, ToolSpec

EARLIER = "earlier"
"""The id under which the model reads what a summary has replaced."""
_START, _SHORTEST = 2000, 500
_AROUND = 150
"""Characters on each side of a match."""


def reading_tool(setup: Setup) -> ToolSpec:
    taken = any(tool.name == "read_result" for tool in setup.tools)
    return ToolSpec(
        name="read_stored_result" if taken else "read_result",
        description="Read more of a result that was too large to show, or search it.",
        parameters={
            "type": "object",
            "properties": {
                "id": {"type": "string"},
                "offset": {"type": "integer", "description": "The character to start at."},
                "search": {"type": "string", "description": "Plain text to find, from there on."},
            },
            "required": ["id"],
        },
    )


async def shortened(message: Message, limit: int, tool: str, services: Services) -> Message:
    """The message itself, unless it is a tool's result of over `limit` characters."""
    if message.role != "tool" or (message.whole and len(message.text) <= _SHORTEST):
        return message
    full = await asyncio.to_thread(with_contents, message) if message.files else message
    if len(full.text) <= limit:
        return message
    if message.whole:
        return message.model_copy(update={"text": message.text[: max(limit // 2, _SHORTEST)]})
    blob = await services.blobs.put(services.secrets.scrub(full.text).encode())
    text = (
        f'[This result has {len(full.text)} characters. Use {tool} with id "{_id(blob)}" to read '
        f"or search it. It starts:]\n{full.text[: min(limit // 2, _START)]}"
    )
    attached = {file.path for file in full.files}
    files = [file for file in message.files if file.path in attached]
    return message.model_copy(update={"text": text, "whole": blob, "files": files})


async def answered(
    request: ToolRequest, shown: list[Message], prior: str | None, page: int, services: Services
) -> ToolRequest:
    """With its `answer` or its `problem`. Only this transcript's own results can be read."""
    id, search = str(request.arguments.get("id")), str(request.arguments.get("search") or "")
    offset = str(request.arguments.get("offset") or 0)
    if not re.fullmatch(r"[0-9]{1,15}", offset):
        return request.model_copy(update={"problem": "offset: must be a whole number from 0"})
    if (text := await _stored(id, shown, prior, services)) is None:
        return request.model_copy(update={"problem": f'id: there is no stored result "{id[:40]}"'})
    start = min(int(offset), len(text))
    if search:
        found = re.compile(re.escape(search), re.IGNORECASE).finditer(text, start)
        places = [match.start() for match in islice(found, max(1, page // (3 * _AROUND)))]
        parts = [f"[At {at}:] {text[max(at - _AROUND, 0) : at + _AROUND]}" for at in places]
        more = f"[For any later matches, search from offset {places[-1] + 1}.]" if places else ""
        answer = "\n".join([*parts, more or "[No match.]"])
    else:
        end = min(start + page, len(text))
        answer = f"[Characters {start} to {end} of {len(text)}:]\n{text[start:end]}"
    return request.model_copy(update={"answer": answer})


async def _stored(
    id: str, shown: list[Message], prior: str | None, services: Services
) -> str | None:
    blobs = {_id(message.whole): message.whole for message in shown if message.whole}
    if id not in blobs:
        messages = await everything(services.blobs, prior)
        if id == EARLIER:
            return as_prose(messages)
        blobs = {_id(message.whole): message.whole for message in messages if message.whole}
    return (await services.blobs.get(blobs[id])).decode() if id in blobs else None


def _id(blob: str) -> str:
    return blob[-8:]
