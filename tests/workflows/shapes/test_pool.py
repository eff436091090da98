import asyncio
import shlex
import time
from collections import Counter

import pytest
from pydantic import BaseModel

from stretto import Agent, DefinitionError, RunFailed, flow, pipeline, pool, step
from stretto.testing import Fail, Gate, Say

from ...activities.acp.acp_bot import bot_fixture  # noqa: F401


class Score(BaseModel):
    score: int


async def test_ten_prompts_share_four_warm_agents_and_one_cost(bot):
    bot.script([["echo"], ["cost", 0.25]])
    prompts = [f"prompt {n}" for n in range(10)]
    async with bot.connect():
        async with pool("coders", ["acp:bot"], capacity=4) as coders:
            replies = await asyncio.gather(*map(coders.run, prompts))
            assert 1 <= len(bot.alive) == len(bot.heard("started")) <= 4
        assert not bot.alive
    assert [reply.text for reply in replies] == prompts
    assert coders.cost.total.cost_usd == 2.5


async def test_a_prompt_sees_nothing_of_the_one_before_it(bot):
    late = [["sleep", 0.4], ["say", "too late"], ["wait", "."]]
    async with bot.connect(), pool("p", ["acp:bot"], capacity=1) as one:
        bot.script([["shell", "touch left .behind"], ["echo"], ["end"], *late])
        assert (await one.run("first")).text.startswith("first")
        bot.script([["wait", "go"], ["shell", "ls -A"], ["echo"]])
        second = asyncio.create_task(one.run("second"))
        while len(bot.heard("waiting")) < 2:
            await asyncio.sleep(0.01)
        bot.open("go")
        assert (await second).text == "second"
    assert len(bot.heard("started")) == 1 and len(bot.heard("session/close")) == 2


async def test_agents_take_turns_and_typed_variants_add_to_the_cost(bot, id):
    bot.script([["say", '{"score": 1}'], ["cost", 0.5]])
    coders = pool("p", [Agent("a", model="acp:bot"), "acp:twin"], capacity=1)
    async with bot.connect() as client, coders:
        scored = await coders.using(output=Score).run("x")
        plain = [await client.run(coders, "x", id=id) for _ in range(2)]
        assert len(bot.alive) == 1
        bot.script([["cost", 0.25], ["end", "refusal"]])
        with pytest.raises(RunFailed):
            await coders.run("x")
    assert (scored.winner, scored.output) == ("a", Score(score=1))
    assert (plain[0].winner, plain[0].output) == ("acp:twin", '{"score": 1}')
    spent = {name: usage.cost_usd for name, usage in coders.cost.by_agent.items()}
    assert spent == {"a": 0.75, "acp:twin": 0.5}


async def test_an_agent_that_died_or_failed_is_replaced_after_a_pause(bot, models):
    one = pool("p", ["acp:bot"], capacity=1, retries=0)
    async with bot.connect(settings={"retry_delay": 0.5}):
        bot.script([["echo"]])
        await one.run("x")
        bot.alive[0].kill()
        await models.wait_for(lambda: not bot.alive)
        assert (await one.using(retries=1).run("again")).text == "again"
        for ending in (["fail", -32603, "API Error: 401"], ["exit", 1, "crash"]):
            bot.script([ending])
            crashing = time.monotonic()
            with pytest.raises(RunFailed):
                await one.run("x")
        bot.script([["echo"]])
        assert (await one.run("back")).text == "back"
        assert time.monotonic() - crashing >= 0.5
    assert len(bot.heard("started")) == 4


async def test_prompts_wait_in_order_and_waiting_uses_no_timeout(client, models):
    models.on("m", Say("ok", delay=0.25))
    one = pool("p", ["openai:m"], capacity=1, timeout=1, retries=0)
    handles = []
    for prompt in "012345":
        handles.append(await client.start(one, prompt))
        workflow = client.temporal.get_workflow_handle(handles[-1].id)
        while not (await workflow.describe()).raw_description.pending_activities:
            assert await handles[-1].status() == "running"
    for handle in handles:
        await handle.result()
    calls = models.calls()
    assert [call.prompt for call in calls] == list("012345")
    assert all(calls[n].started_at + 0.25 <= calls[n + 1].started_at for n in range(5))


async def test_a_flow_can_use_a_pool(client, models):
    models.on("*", lambda request: request.model)
    two = pool("p", ["openai:a", "openai:b"], capacity=2)

    @flow
    async def many(count: int) -> list[str]:
        async with two:
            return [r.text for r in await asyncio.gather(*(two.run("x") for _ in range(count)))]

    assert sorted((await many.run(4)).output) == list("aabb")


async def test_the_limits_of_the_pool_and_of_its_agents_hold(client, models):
    models.on("slow", Say("late", until=Gate())).on("m", "ok")
    with pytest.raises(RunFailed, match="timeout"):
        await pool("p", ["openai:slow"], capacity=1, timeout=0.2).run("x")
    gated = pool("p", [Agent("a", model="openai:m", approval=True)], capacity=1)
    with pytest.raises(RunFailed, match="denied"):
        await client.run(gated, "x", on_approval=lambda request: False)
    assert not models.calls("m")


async def test_a_resumed_run_pays_no_other_agent(client, models, id):
    models.on("*", "ok").on("last", Fail(401), "done")
    job = pipeline("job").step(pool("p", ["openai:a", "openai:b"], capacity=2))
    job = job.step(Agent("last", model="openai:last"))
    with pytest.raises(RunFailed):
        await job.run("x", id=id)
    assert (await job.run("x", id=id)).output == "done"
    assert Counter(call.model for call in models.calls()) == {"a": 1, "last": 2}


async def test_a_pool_of_a_built_in_agent_needs_no_client_and_no_settings(
    bot, tmp_path, monkeypatch
):
    bot.script([["echo"]])
    (tmp_path / "cline").write_text(f"#!/bin/sh\nexec {shlex.join(bot.command)}")
    (tmp_path / "cline").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CLINE_API_KEY", "its-own-key")
    async with pool("p", ["acp:cline"], capacity=2) as coders:
        assert [(await coders.run(text)).text for text in "ab"] == ["a", "b"]
    [started] = bot.heard("started")
    assert started["env"]["CLINE_API_KEY"] == "its-own-key" and not bot.alive


@pytest.mark.parametrize(
    ("agents", "capacity", "fault"),
    [
        ([], 1, "has no agents"),
        (["claude"], 1, "provider:model"),
        (["acp:claude"], 0, "capacity"),
        ([step(lambda text: text, name="echo")], 1, "only agents"),
    ],
)
def test_a_bad_pool_is_refused_when_defined(agents, capacity, fault):
    with pytest.raises(DefinitionError, match=fault):
        pool("p", agents, capacity=capacity)
