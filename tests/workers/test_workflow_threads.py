"""A user's code in a workflow never runs on the event loop, however its plan got there."""

import sys
import threading

import pytest

from stretto import Agent, compose, connect, flow, step
from stretto.testing import Use

threads = []


@flow
async def noting(text: str) -> str:
    threads.append(threading.current_thread())
    return text


def noting_key(row: str) -> str:
    threads.append(threading.current_thread())
    return row


@step
async def echo(text: str) -> str:
    return text


wordy = Agent("wordy", model="openai:m", instructions="a" * 9000)
WAYS = {
    "alone": (noting, "x"),
    "in a large plan": (compose("both", wordy, noting), "x"),
    "as a tool": (Agent("boss", model="openai:boss", tools=[noting.as_tool(approval=False)]), "x"),
    "in shards": (noting.map(concurrency=60), [str(n) for n in range(60)]),
    "as a map's key": (echo.map(key=noting_key), ["x"]),
}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("way", WAYS)
async def test_a_users_code_runs_in_a_thread(client, models, standing_worker, id, way, plain):
    models.on("m", "said")
    models.on("boss", Use("noting", {"input": "x"}), "done")
    (work, given), threads[:] = WAYS[way], []
    if plain:
        async with standing_worker([work], id, max_cached_workflows=0):
            await client.temporal.execute_workflow(work.name, given, id=id, task_queue=id)
    else:
        await client.run(work, given)
    assert threads
    assert threading.current_thread() not in threads


async def test_a_workflow_on_the_loop_leaves_it_as_it_was(home):
    hooks = sys.get_asyncgen_hooks()
    async with connect(home=home):
        assert (await echo.run("x")).text == "x"
    assert sys.get_asyncgen_hooks() == hooks
