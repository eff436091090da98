"""However wide or deep a run is, it keeps to its budget, and a roomy one holds nothing up."""

import asyncio
import random

import pytest

from stretto import Agent, Budget, Meter, Price, RunFailed, compose, connect, flow, race, step
from stretto.testing import Fail, Gate, Say, Use

a, b = (Agent(name, model=f"openai:{name}") for name in "ab")
CALL = 0.02
"""USD for the 10 tokens in and 5 out of a scripted reply."""
SLOW = Say("ok", delay=0.05)


@pytest.fixture
def settings(models):
    prices = {f"openai:{name}": Price(input=1000, output=2000) for name in "ab"}
    prices |= {f"openai:{name}": Price(input=0, output=0) for name in ("boss", "middle")}
    return models.settings.model_copy(update={"prices": prices})


@pytest.fixture
async def client(home, settings):
    async with connect(home=home, settings=settings) as priced:
        yield priced


def paid(models):
    """Counts each request that reached the server and wasn't turned down, as if in full."""
    return sum(r.model in "ab" and r.status in (None, 200) for r in models.requests)


def delegating(name, tool):
    return Agent(name, model=f"openai:{name}", tools=[tool.as_tool(approval=False)])


def fan_out(tool, width, then="done"):
    asks = [Use(tool, {"input": str(n)}) for n in range(width)]
    return lambda request: then if request.tool_results else asks


def rows(count):
    return [f"row {n}" for n in range(count)]


async def signals(history, id):
    return sum(
        e.HasField("workflow_execution_signaled_event_attributes") for e in await history(id)
    )


@flow
async def gathered(count: int):
    return await asyncio.gather(*(a.run(row) for row in rows(count)))


@pytest.mark.parametrize("on_step", [False, True])
@pytest.mark.parametrize("budget", [1.4, Budget(tokens=1050)])
@pytest.mark.parametrize(
    ("wide", "input"),
    [(a.map(concurrency=500), rows(500)), (gathered, 100)],
    ids=["map", "gather"],
)
async def test_a_wide_run_spends_its_budget_and_no_more(
    client, models, failure, history, wide, input, budget, on_step
):
    models.on("a", SLOW)
    if on_step:
        result = await failure(client.run(compose("p", wide.using(budget=budget)), input))
    else:
        result = await failure(client.run(wide, input, budget=budget))
    assert (result.error.kind, paid(models)) == ("budget", 70)
    assert result.usage.cost_usd == pytest.approx(1.4)
    await history(result.id)


@pytest.mark.slow
async def test_nested_delegates_share_one_budget(client, models, failure):
    models.on("a", SLOW).on("boss", fan_out("middle", 4)).on("middle", fan_out("a", 8))
    result = await failure(client.run(delegating("boss", delegating("middle", a)), "x", budget=0.4))
    assert (result.error.kind, paid(models)) == ("budget", 20)


async def test_calls_run_side_by_side_once_one_has_shown_what_they_cost(client, models, eventually):
    held = Gate()
    models.on("a", "first", Say("ok", until=held))
    handle = await client.start(a.map(concurrency=60), rows(60), budget=10)
    await eventually(lambda: asyncio.sleep(0, paid(models) == 60))
    held.open()
    await handle.result()


@pytest.mark.parametrize("wide", [a.map(concurrency=120), compose("p", len, gathered)])
async def test_a_roomy_budget_lets_all_start_at_once(client, models, eventually, wide):
    held = Gate()
    models.on("a", Say("ok", until=held))
    handle = await client.start(wide, rows(120), budget=10_000)
    await eventually(lambda: asyncio.sleep(0, paid(models) == 120))
    held.open()
    await handle.result()


async def test_max_tokens_bounds_what_a_first_call_reserves(client, models, eventually):
    held = Gate()
    models.on("a", Say("ok", until=held))
    brief = Agent("a", model="openai:a", max_tokens=10)
    handle = await client.start(brief.map(), rows(10), budget=1)
    await eventually(lambda: asyncio.sleep(0, paid(models) == 10))
    held.open()
    await handle.result()


async def test_a_long_input_reserves_more_than_a_short_one(client, models, failure):
    models.on("a", lambda r: Say("ok", usage=(len(r.prompt) // 4, 5), delay=0.05))
    long = [f"{n} " + "word " * 80 for n in range(30)]
    result = await failure(client.run(a.map(concurrency=31), ["hi", *long], budget=1))
    assert 0.999 <= result.usage.cost_usd <= 1.1


@pytest.mark.slow
@pytest.mark.parametrize("budget", [10_000, 11])
async def test_signals_grow_with_child_workflows_and_not_with_rows(
    client, models, history, id, budget
):
    models.on("a", "ok")
    await client.run(a.map(concurrency=100), rows(500), id=id, budget=budget)
    assert await signals(history, id) < 100


async def test_both_the_runs_budget_and_its_root_steps_hold(client, models, failure, id):
    models.on("a", "ok")
    chain = compose("p", *[a] * 12).using(budget=5 * CALL)
    result = await failure(client.run(chain, "x", id=id, budget=100))
    assert (paid(models), result.error.kind) == (5, "budget")
    assert '"p" has used up its budget' in result.error.message
    edited = compose("p", *[b] * 12).using(budget=7 * CALL)
    models.on("b", "ok")
    await failure(client.resume(id, edited))
    assert paid(models) == 7
    result = await failure(client.resume(id, edited.using(budget=100), budget=Budget(tokens=120)))
    assert (paid(models), "the run has used up" in result.error.message) == (8, True)


@pytest.mark.slow
async def test_a_resumed_step_counts_what_all_its_children_spent_before(
    client, models, failure, id
):
    models.on("a", "ok")
    for budget, calls in [(1, 50), (1, 50), (1.5, 75)]:
        wide = compose("p", a.map(concurrency=200).using(budget=budget))
        await failure(client.run(wide, rows(200), id=id))
        assert paid(models) == calls


async def test_a_metered_function_reserves_too(client, failure):
    made = []

    @step
    async def embed(text: str, meter: Meter) -> str:
        made.append(text)
        await asyncio.sleep(0.02)
        meter.add("own:model", 10, 0, cost_usd=0.1)
        return text

    result = await failure(client.run(embed.map(concurrency=40), rows(40), budget=1))
    assert (result.error.kind, len(made)) == ("budget", 10)


async def test_a_call_that_waits_for_a_retry_holds_nothing(client, models, eventually):
    models.on("a", Fail(503, retry_after=200)).on("b", "ok")

    @flow
    async def both(text):
        return await asyncio.gather(a.run(text), b.run(text))

    handle = await client.start(both, "x", budget=0.1)
    await eventually(lambda: asyncio.sleep(0, models.calls("b")))
    await handle.cancel()


async def test_a_child_that_waits_for_an_approval_gives_back_its_loan(client, models, eventually):
    models.on("*", "ok").on("boss", [Use("middle", {"input": "x"}), Use("many", {"input": "x"})])
    models.on("middle", Use("a", {"input": "x"}))
    gated = Agent("middle", model="openai:middle", tools=[a.using(approval=True)])
    many = compose("many", *[b] * 12)
    tools = [each.as_tool(approval=False) for each in (gated, many)]
    handle = await client.start(Agent("boss", model="openai:boss", tools=tools), "x", budget=0.2)
    await eventually(handle.approvals)
    await eventually(lambda: asyncio.sleep(0, paid(models) == 10))
    await handle.approve((await handle.approvals())[0])
    with pytest.raises(RunFailed, match="used up its budget"):
        await handle.result()
    assert paid(models) == 10


async def test_a_races_losers_free_what_they_held(client, models):
    models.on("a", Say("ok", delay=0.02)).on("b", Say("late", until=Gate()))
    racing = race("r", [a.using(max_tokens=10), b.using(max_tokens=10)])
    result = await client.run(compose("p", *[racing] * 8), "x", budget=0.4)
    assert result.usage.cost_usd <= 0.4


async def test_background_work_keeps_to_the_budget(client, models, failure):
    models.on("a", SLOW).on("boss", [Use("a", {"input": row}) for row in rows(12)], "waiting")
    tool = a.as_tool(mode="background", approval=False)
    boss = Agent("boss", model="openai:boss", tools=[tool])
    result = await failure(client.run(boss, "x", budget=0.1))
    assert (result.error.kind, paid(models)) == ("budget", 5)


async def test_a_run_that_is_cancelled_while_calls_wait_ends_and_resumes(
    client, models, failure, eventually, id
):
    models.on("a", Say("never", until=Gate()), "ok")
    wide = a.map(concurrency=100)
    handle = await client.start(wide, rows(100), id=id, budget=0.5)
    await eventually(lambda: asyncio.sleep(0, models.requests))
    await handle.cancel()
    assert (await failure(handle.result())).status == "cancelled"
    assert paid(models) == 1
    result = await failure(client.resume(id, wide))
    assert 0.5 <= result.usage.cost_usd <= 0.5 + CALL


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
async def test_random_trees_with_budgets_at_every_level_neither_hang_nor_overspend(
    client, models, seed
):
    rng = random.Random(seed)
    models.on("a", lambda _: Say("ok", delay=rng.random() / 20))
    width, length = rng.randint(2, 3), rng.choice([3, 60])
    models.on("boss", fan_out("middle", width)).on("middle", fan_out("leaves", 2))

    def some(part):
        return part.using(budget=rng.choice([0.1, 0.3, 50, Budget(usd=9, tokens=600), None, None]))

    leaves = compose("leaves", lambda text: rows(length), some(a.map(concurrency=length)), len)
    tree = delegating("boss", some(delegating("middle", some(leaves))))
    budget = rng.choice([0.2, 1])
    try:
        async with asyncio.timeout(90):
            result = await client.run(tree, "x", budget=budget)
    except RunFailed as failure:
        result = failure.result
        assert result.error.kind == "budget"
        assert result.usage.cost_usd >= budget - 1e-9
    assert paid(models) * CALL <= budget + CALL
