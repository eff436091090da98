import asyncio
import time

import pytest

from stretto import Agent, connect
from stretto.testing import Say

writer = Agent("writer", model="openai:writer")


async def heartbeats_of(temporal, id):
    """Those that the server has had by the end of the run."""
    handle, seen = temporal.get_workflow_handle(id), set()
    while not (run := await handle.describe()).close_time:
        calls = run.raw_description.pending_activities
        seen |= {
            (c.attempt, c.last_heartbeat_time.ToNanoseconds())
            for c in calls
            if c.heartbeat_details.payloads
        }
        await asyncio.sleep(0.1)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("watched", [False, True], ids=["unwatched", "watched"])
async def test_only_a_reader_elsewhere_gets_quick_heartbeats(client, models, home, watched):
    models.on("writer", Say("word " * 35, chunks=35, chunk_delay=0.2))
    began = time.monotonic()
    handle = await client.start(writer, "x")
    counting = asyncio.create_task(heartbeats_of(client.connection.temporal, handle.id))
    async with connect(home=home) as other:
        events = (other.handle(handle.id) if watched else handle).events()
        pieces = [event.text async for event in events if event.type == "text_delta"]
    assert "".join(pieces) == "word " * 35
    assert len(pieces) > 4
    beats, took = len(await counting), time.monotonic() - began
    assert beats > 4 if watched else 1 <= beats <= took / 5
