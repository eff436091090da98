"""Between a run's result and its closing commit, which a relay holds back for as long as needed."""

import asyncio
import gc
import os
import sys
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.client import WorkflowExecutionStatus

from stretto import Agent, UsageError, flow

CLOSE = b'"status":"completed"'
a = Agent("a", model="openai:a")


def kinds(events):
    return [event.WhichOneof("attributes").removesuffix("_event_attributes") for event in events]


@pytest.fixture
def has(plain, eventually):
    """`await has(id, "workflow_task_timed_out")` waits for such an event."""

    def wait(id, kind):
        async def found():
            return kind in kinds((await plain.get_workflow_handle(id).fetch_history()).events)

        return eventually(found)

    return wait


async def test_the_result_comes_first_and_what_is_asked_next_waits_for_the_commit(
    behind_relay, relay, models, plain, client, id
):
    models.on("a", "hello")
    async with behind_relay() as own:
        relay.hold_from(CLOSE)
        result = await own.run(a, "go", id=id)
        assert (await plain.get_workflow_handle(id).describe()).close_time is None
        asked = asyncio.create_task(client.handle(id).status())  # which no relay holds back
        assert (await client.run(a, "another run")).text == "hello"
        assert not asked.done()
        relay.release()
        assert await asked == "completed"
    assert await client.handle(id).result() == result


async def test_leaving_waits_for_the_commit_also_when_the_first_close_is_refused(
    behind_relay, relay, models, plain, id
):
    models.on("a", "hello")
    async with behind_relay() as own:
        relay.hold_from(CLOSE)
        await own.run(a, "go", id=id)
        await plain.get_workflow_handle(id).signal("message", "wait")
        relay.release()
    described = await plain.get_workflow_handle(id).describe()
    assert described.status == WorkflowExecutionStatus.COMPLETED


@pytest.mark.parametrize("late", ["message", "cancel"])
async def test_a_message_or_a_cancel_after_the_result_is_too_late(
    behind_relay, relay, models, plain, client, history, caplog, id, late
):
    models.on("a", "first", "second")
    async with behind_relay() as own:
        relay.hold_from(CLOSE)
        result = await own.run(a, "go", id=id)
        run = plain.get_workflow_handle(id)
        await (run.cancel() if late == "cancel" else run.signal("message", "no, stop"))
        relay.release()
        assert await client.handle(id).status() == "completed"
    assert await client.handle(id).result() == result
    assert "came too late" in caplog.text
    assert kinds(await history(id))[-1] == "workflow_execution_completed"
    told = [event.type async for event in client.handle(id).events()]
    assert told[-2:] == ["step_finished", "run_finished"]
    assert (await client.replay(id)).divergences == []
    assert (await client.resume(id, a)).text == "first"
    assert len(models.requests) == 1


@pytest.mark.slow
async def test_a_flow_gives_the_same_result_when_its_closing_task_times_out(
    behind_relay, relay, models, plain, client, has, id
):
    """The next task has another time and a signal, and nobody holds the flow any more."""

    def made():
        @flow
        async def stamped(text: str) -> str:
            heard = []
            workflow.set_signal_handler("nudge", lambda: heard.append("nudged"))
            return f"{(await a.run(text)).text} {heard} at {workflow.time_ns()}"

        return stamped

    models.on("a", "hello")
    async with behind_relay() as own:
        relay.hold_from(b"hello [] at")
        result = await own.run(made(), "go", id=id)
        gc.collect()
        await plain.get_workflow_handle(id).signal("nudge")
        await has(id, "workflow_task_timed_out")
        relay.release()
    assert await client.handle(id).result() == result


async def test_the_next_turn_of_a_conversation_follows_the_commit(behind_relay, relay, models, id):
    models.on("a", "one", "two")
    async with behind_relay() as own:
        await own.run(a, "first", conversation=id)
        assert (await own.run(a, "second", conversation=id)).id == f"{id}/2"
        said = [message.text for message in await own.conversation(id).messages()]
    assert said == ["first", "one", "second", "two"]


async def test_the_commit_goes_through_while_the_caller_blocks_its_loop(client, models, cli, id):
    models.on("a", "hello " * 150_000)  # as text and output, which go to the blob store first
    await client.run(a, "go", id=id)
    assert cli("watch", id).returncode == 0


async def test_after_a_death_before_the_commit_a_message_is_refused_and_the_result_stands(
    relay, models, client, home, plain, id
):
    models.on("a", "first", "second")
    relay.hold_from(CLOSE)
    script = f"""
import asyncio, os, stretto
from chaos.relay import temporal_at
async def main():
    async with stretto.connect(temporal=await temporal_at({relay.address!r})) as client:
        result = await client.run(stretto.Agent("a", model="openai:a"), "go", id={id!r})
        print(result.text, flush=True)
        os._exit(0)
asyncio.run(main())
"""
    env = os.environ | models.env | {"PYTHONPATH": str(Path(__file__).parents[1])}
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, env=env, stdout=-1)
    assert (await process.communicate())[0] == b"first\n"
    with pytest.raises(UsageError, match="Nobody got the message"):
        await client.handle(id).send("no, stop")
    assert (await client.resume(id, a)).text == "first"
    assert len(models.requests) == 1
