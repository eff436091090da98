"""A flow that blocks its thread: nothing hangs, and only the run's own process gives it up."""

import asyncio
import contextlib
import threading
import time

import pytest

from stretto import Agent, connect, flow
from stretto.testing import Use

pytestmark = pytest.mark.slow

STEPS = """
import time
from stretto import flow

@flow
async def stuck(text):
    time.sleep(3600)
"""


def test_the_command_fails_with_one_message_that_names_the_line_and_exits(cli, tmp_path, id):
    (tmp_path / "steps.py").write_text(STEPS)
    done = cli("run", "stuck", "x", "--id", id)
    assert done.returncode == 1
    assert done.stderr.count("steps.py:7 (`time.sleep(3600)`)") == 1
    assert "Traceback" not in done.stderr
    assert '"failed"' in cli("show", id, "--json").stdout


async def test_a_blocked_delegate_fails_alone(client, models):
    woken = threading.Event()

    @flow
    async def stuck(text: str):
        woken.wait(60)

    models.on("boss", Use("stuck", {"input": "x"}), "carried on")
    boss = Agent("boss", model="openai:boss", tools=[stuck.as_tool(approval=False)])
    result = await client.run(boss, "x")
    woken.set()
    assert result.text == "carried on"
    assert "woken.wait(60)" in models.calls("boss")[1].tool_results[0]


async def test_a_flow_that_swallows_its_eviction_holds_up_no_exit(home, standing_worker, id):
    evicted = threading.Event()

    @flow
    async def deaf(text: str):
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Future()
            evicted.set()

    async with connect(home=home, task_queue=id) as client:
        async with standing_worker([deaf], id, max_cached_workflows=0):
            await client.start("deaf", "x", id=id)
            assert await asyncio.to_thread(evicted.wait, 60)
        await client.temporal.get_workflow_handle(id).terminate()


async def test_waiting_for_a_stuck_run_says_why_and_leaves_it_for_a_mended_worker(
    home, standing_worker, caplog, eventually, id
):
    broken = threading.Event()
    broken.set()

    @flow
    async def slow(text):
        time.sleep(2.5 * broken.is_set())
        return text

    async def told():
        return "is stuck" in caplog.text

    async with connect(home=home, task_queue=id) as client, standing_worker([slow], queue=id):
        waiting = asyncio.create_task((await client.start("slow", "x", id=id)).result())
        await eventually(told)
        assert "time.sleep(2.5" in caplog.text
        assert await client.handle(id).status() == "running"
        broken.clear()
        assert (await waiting).output == "x"
