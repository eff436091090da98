"""Ordinary Python in flows, also where every workflow task is a replay."""

import asyncio
import itertools
import textwrap

import pytest

from stretto import Agent, Context, connect, flow, step
from stretto.testing import Stall

echo, silent = (Agent(name, model=f"openai:{name}") for name in ("echo", "silent"))


@pytest.fixture
def uncached(home, standing_worker):
    async def run(step, input=None):
        async with (
            standing_worker([step], max_cached_workflows=0) as queue,
            connect(home=home, task_queue=queue) as remote,
        ):
            return await remote.run(step.name, input)

    return run


async def test_a_function_defined_in_a_flow_sees_its_own_runs_values(client, uncached):
    class Customer:
        def __init__(self, name):
            self.name = name

    @flow
    async def greet(names: list[str]) -> list[str]:
        async def one(customer):
            return (await step(lambda _: customer.name).run(None)).output

        return await asyncio.gather(*(one(Customer(name)) for name in names))

    assert (await client.run(greet, ["a", "b"])).output == ["a", "b"]
    assert (await client.run(greet, ["c", "d"])).output == ["c", "d"]
    assert (await uncached(greet, ["e", "f"])).output == ["e", "f"]


@pytest.mark.slow
async def test_a_function_defined_in_a_flow_outlives_its_worker(
    home, tmp_path, spawn, eventually, id
):
    source = """
        import asyncio, pathlib
        from stretto import flow, step

        @flow
        async def outer(text: str) -> str:
            @step
            async def inner(_):
                if not (started := pathlib.Path("started")).exists():
                    started.touch()
                    await asyncio.Event().wait()
                return text.upper()

            return (await inner.run(None)).output
    """
    (tmp_path / "steps.py").write_text(textwrap.dedent(source))
    first = spawn("worker", "--task-queue", id)
    async with connect(home=home, task_queue=id) as remote:
        handle = await remote.start("outer", "kept")
        await eventually(lambda: asyncio.to_thread((tmp_path / "started").exists))
        first.kill()
        spawn("worker", "--task-queue", id)
        assert (await handle.result()).output == "KEPT"


async def test_task_groups_timeouts_and_waits_replay(models, uncached):
    models.on("echo", lambda request: request.prompt).on("silent", Stall())

    @flow
    async def idioms(_) -> list[str]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(echo.run(text)) for text in "ab"]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(silent.run("c"), 0.05)
        rivals = [asyncio.create_task(agent.run("d")) for agent in (silent, echo)]
        done, _ = await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
        return [task.result().text for task in (*tasks, *done)]

    assert (await uncached(idioms)).output == ["a", "b", "d"]


async def test_a_flow_that_leaves_its_history_fails_and_says_why(models, uncached, failure):
    models.on("echo", "x")
    replays = itertools.count()

    @flow
    async def fickle(_):
        await echo.run(next(replays))

    assert "other calls than its history" in (await failure(uncached(fickle))).error.message


async def test_a_flow_gets_its_context(client, id):
    @flow
    async def who(_, ctx: Context):
        return [ctx.run_id, ctx.path, ctx.values]

    result = await client.run(who, id=id, context={"user": 7})
    assert result.output == [id, "who", {"user": 7}]


async def test_a_step_called_directly_in_a_flow_doesnt_get_round_its_approval(client, failure):
    published = []

    @step(approval=True)
    def publish(text):
        published.append(text)

    @flow
    async def hasty(text):
        publish(text)

    assert "await publish.run(x)" in (await failure(client.run(hasty, "x"))).error.message
    assert not published


async def test_a_flow_that_wants_a_thread_is_pointed_to_steps(client, failure):
    @flow
    async def threaded(text):
        return await asyncio.to_thread(len, text)

    message = (await failure(client.run(threaded, "x"))).error.message
    assert "test_flow_idioms.py:" in message and "@step" in message


async def test_a_flow_that_exits_fails_only_its_run(client, failure):
    @flow
    async def quits(_):
        raise SystemExit(2)

    assert "exit(2)" in (await failure(client.run(quits))).error.message
