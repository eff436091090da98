"""What a turn adds to its conversation's transcript, read from its history however it ended."""

from collections.abc import Sequence
from typing import Any

from stretto.activities.storage.blobs import Blobs
from stretto.activities.turns.transcripts import Link
from stretto.client.history.family import walk
from stretto.client.history.histories import LiveHistories, records
from stretto.client.history.records import CallEnded, Closed, Started
from stretto.core.data.plain import as_text
from stretto.core.data.results import Result
from stretto.core.wire.calls import LogEntry
from stretto.core.wire.runs import PRIOR, SAID
from stretto.core.wire.turns import Message

_UNKNOWN = "The turn ended before this call gave a result. It may or may not have taken effect."
_MOST_EFFECTS = 50


async def extended(blobs: Blobs, prior: str | None, messages: list[Message]) -> str:
    link = Link(format=1, prior=prior, messages=messages)
    return await blobs.put(link.model_dump_json(exclude_defaults=True).encode())


async def transcript_after(
    source: LiveHistories,
    blobs: Blobs,
    id: str,
    run_ids: Sequence[str],
    prior: str | None,
    result: Result[Any] | None,
    *,
    completed: bool,
) -> str | None:
    """`prior` is for a turn that never began, and `result` for one that is about to close."""
    start, ended, transcript = None, None, None
    said: list[Message] = []
    effects: dict[str, tuple[str, str]] = {}
    for run_id in run_ids:
        async for record in (records if completed else walk)(source, id, run_id):
            match record:
                case Started(request) if start is None:
                    start = request
                    if request.conversation is None:  # some other run has this id
                        return prior
                    prior = prior if request.conversation.waits else request.conversation.prior
                case LogEntry(type="decision", data=data) if data["key"] == PRIOR:
                    prior = data["value"]["prior"]
                case LogEntry(data=data) if record.type == SAID and "transcript" in data:
                    transcript, said, effects = data["transcript"], [], {}
                case LogEntry(data=data) if record.type == SAID:
                    said.append(Message(**data))
                    effects = {k: each for k, each in effects.items() if each[0] != record.path}
                case CallEnded("function" | "mcp", note, outcome) if not outcome.error:
                    if outcome.effect or not outcome.depends:  # format 1 doesn't say
                        gave = outcome.value.get("text") or as_text(outcome.value.get("output"))
                        effects[note.key] = note.path, gave[:500]
                case Closed():  # the root's comes last
                    ended = record
    result = result or (ended.result if ended else None)
    assert start and result
    if transcript := transcript or (ended.transcript if ended and completed else None):
        if completed:
            return transcript
        last = Link.model_validate_json(await blobs.get(transcript)).messages[-1:]
        results = {message.tool_id: message for message in said}
        messages = [
            results.get(r.id) or Message(role="tool", tool_id=r.id, text=_UNKNOWN, is_error=True)
            for message in last
            for r in message.tool_requests
        ]
    else:
        value = start.value
        messages = [Message(role="user", text=value.prompt, files=value.files, is_task=True)]
    messages += [message for message in said if not message.tool_id]
    lines = [result.text or "[No answer.]"]
    if error := result.error:
        how = "was cancelled" if result.status == "cancelled" else "failed"
        done = [f"[{path} had run, and gave: {gave}]" for path, gave in effects.values()]
        lines = [f"[This turn {how}: {error.message[:500]}]", *done[-_MOST_EFFECTS:]]
    messages.append(Message(role="assistant", text="\n".join(lines)))
    return await extended(blobs, transcript or prior, messages)
