import asyncio

import pytest

from stretto import Agent, Budget, Price, Stage, cascade, compose, connect, failover, flow
from stretto.testing import Say, Use

a, b, c = (Agent(name, model=f"openai:{name}") for name in "abc")
CALL = 0.02
"""USD for the 10 tokens in and 5 out of a scripted reply."""


@pytest.fixture
async def client(home, models):
    prices = {f"openai:{name}": Price(input=1000, output=2000) for name in ("a", "b", "c", "boss")}
    settings = models.settings.model_copy(update={"prices": prices})
    async with connect(home=home, settings=settings) as priced:
        yield priced


async def test_a_run_stops_at_its_budget_and_a_higher_one_carries_on(client, models, failure, id):
    models.on("*", "ok")
    chain = compose("p", a, b, c)
    partial = await failure(client.run(chain, "x", id=id, budget=0.03))
    assert (partial.error.kind, partial.error.step) == ("budget", "p/c")
    assert (await failure(client.resume(id, chain))).error.kind == "budget"
    result = await client.resume(id, chain, budget=0.05)
    assert (len(models.requests), result.usage.cost_usd) == (3, pytest.approx(3 * CALL))


async def test_an_unpriced_model_is_refused_before_anything_is_spent(client, models, failure):
    chain = compose("p", a, Agent("odd", model="openai:unheard-of"))
    assert "unheard-of" in (await failure(client.run(chain, "x", budget=1))).error.message
    assert not models.requests


async def test_a_steps_budget_counts_rejections_and_propagates(client, models, failure):
    models.on("*", "meh")
    picky = cascade("s", [Stage(x, lambda r: False) for x in (a, b, c)], budget=Budget(tokens=30))
    result = await failure(client.run(failover("f", [picky, c]), "x"))
    assert (result.error.kind, len(models.requests)) == ("budget", 2)
    assert '"f/s"' in result.error.message and "30 of 30 tokens" in result.error.message


async def test_a_budget_counts_calls_that_failed_in_earlier_runs(client, models, failure, id):
    models.on("a", Say("cut off", finish="length"))
    for step in (a.using(budget=0.03), compose("p", a.using(budget=0.03), b)):
        run = f"{id}-{step.name}"
        assert (await failure(client.run(step, "x", id=run))).error.kind == "truncated"
        assert (await failure(client.resume(run, step))).error.kind == "truncated"
        result = await failure(client.resume(run, step))
        assert (result.error.kind, result.usage.cost_usd) == ("budget", pytest.approx(2 * CALL))


async def test_a_server_that_reports_no_usage_cant_outrun_a_budget(client, models, failure):
    models.on("a", Say("word " * 100, usage=None))

    @flow
    async def endless(text):
        while True:
            await a.run(text)

    result = await failure(client.run(endless, "x", budget=Budget(tokens=300)))
    assert (result.error.kind, result.usage.input_tokens) == ("budget", None)
    assert len(models.requests) <= 4


async def test_delegates_spend_under_the_roots_budget(client, models, failure):
    @flow
    async def endless(text):
        while True:
            await a.run(text)
            await asyncio.sleep(0)

    models.on("a", "more").on("boss", [Use("endless", {"input": str(n)}) for n in range(3)])
    boss = Agent("boss", model="openai:boss", tools=[endless.as_tool(approval=False)])
    result = await failure(client.run(boss, "x", budget=0.3))
    paid = sum(call.finished for call in models.requests)
    assert result.error.kind == "budget"
    assert 15 <= paid <= 15 + 3
    if not result.usage.estimated:
        assert result.usage.cost_usd == pytest.approx(paid * CALL)


async def test_a_delegates_own_budget_is_a_tool_error(client, models):
    models.on("*", "ok").on("boss", Use("p", {"input": "x"}), "did without")
    capped = compose("p", a, b).using(budget=CALL).as_tool(approval=False)
    result = await client.run(Agent("boss", model="openai:boss", tools=[capped]), "x", budget=5)
    assert "used up its budget" in models.calls("boss")[1].tool_results[0]
    assert result.usage.cost_usd == pytest.approx(3 * CALL)


async def test_a_lone_call_needs_no_look_up_and_is_still_refused_without_a_price(
    client, models, failure, history
):
    models.on("*", "ok")
    events = await history((await client.run(a, "x", budget=1)).id)
    assert sum(e.HasField("activity_task_scheduled_event_attributes") for e in events) == 1
    odd = await failure(client.run(Agent("odd", model="openai:unheard-of"), "x", budget=1))
    assert ("no known price" in odd.error.message, len(models.requests)) == (True, 1)
