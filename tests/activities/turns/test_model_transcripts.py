"""Turns as workers take them: the workflow sends only what is new."""

import json

import pytest

from stretto.activities.runtime.call import Call
from stretto.activities.runtime.services import Services
from stretto.activities.storage.blobs import Blobs
from stretto.activities.turns.turn import take_turn
from stretto.core.data.errors import StepError
from stretto.core.wire.calls import CallNote
from stretto.core.wire.turns import Message, Setup, Turn
from stretto.testing import Say, Use

APIS = ["openai", "openai-responses", "anthropic"]


@pytest.fixture
def turn(models, tmp_path):
    """Takes each turn on a worker of its own, which has only the blobs to go by."""

    async def take(*messages, **fields):
        services = Services(models.settings, Blobs(tmp_path / "store"))
        call = Call(CallNote(run="r", lineage="l", key="k", path="a"), services)
        said = [Message(role="user", text=m) if isinstance(m, str) else m for m in messages]
        try:
            return await take_turn(Turn(messages=said, **fields), call)
        finally:
            await services.aclose()

    return take


def stored(folder):
    return sum(file.stat().st_size for file in folder.glob("store/**/*") if file.is_file())


async def test_any_worker_carries_on_and_stored_bytes_grow_linearly(turn, models, tmp_path):
    models.on("m", "Go on")
    reply = await turn(
        "x" * 100_000, setup=Setup(model="openai:m", instructions="Listen."), keep=True
    )
    for number in range(10):
        reply = await turn(f"Part {number}", prior=reply.transcript, keep=True)
    last = models.requests[-1]
    assert last.instructions == "Listen." and len(last.messages) == 21
    assert (last.messages[0].text, last.prompt) == ("x" * 100_000, "Part 9")
    assert stored(tmp_path) < 105_000


async def test_nothing_is_stored_when_no_turn_can_follow(turn, models, tmp_path):
    models.on("m", "Bye")
    reply = await turn("Hi", setup=Setup(model="openai:m"))
    assert reply.transcript is None and stored(tmp_path) == 0


@pytest.mark.parametrize("maker", APIS)
@pytest.mark.parametrize("other", APIS)
async def test_reasoning_is_kept_from_other_models(turn, models, maker, other):
    models.on("first", [Say("Looking.", reasoning="Private thought."), Use("look", id="look.0")])
    models.on("second", "Found")
    reply = await turn("Hi", setup=Setup(model=f"{maker}:first"))
    seen = Message(role="tool", tool_id="look.0", text="A cat")
    await turn(seen, prior=reply.transcript, setup=Setup(model=f"{other}:second"))
    [request] = models.calls("second")
    assert ("assistant", "Looking.") in request.messages and request.tool_results == ["A cat"]
    assert "Private" not in json.dumps(request.body) + reply.model_dump_json()


async def test_a_lost_transcript_is_an_error(turn):
    with pytest.raises(StepError) as raised:
        await turn("Hi", prior="sha256:" + "0" * 64)
    assert raised.value.kind == "missing_blob"
