"""A fork reuses what a resume would, leaves the original alone, and repeats no effect unasked."""

import asyncio
import threading

import pytest

from stretto import Agent, RunFailed, UsageError, step
from stretto.testing import Fail, Gate, Say, Stall, Use

SHOP = """
    @step
    def charge(x: str):
        did("charge", x)
        return f"paid {x}"
"""


async def fork(app, name, of=None, **options):
    async with app.connect() as client:
        try:
            return await client.fork(of or app.id, f"{app.id}-{name}", **options)
        except RunFailed as failure:
            return failure.result


async def test_a_fork_pays_only_for_the_edit_and_leaves_the_original(app, models):
    app.write(SHOP + "    main = compose('main', writer, charge, last)")
    first = await app.run("x" * 20_000)
    app.edit('"last", model', '"last", instructions="Be brief.", model')
    second = await fork(app, "b")
    assert (second.id, second.text) == (f"{app.id}-b", first.text)
    assert [stage.resumed for stage in second.stages] == [True, True, False]
    assert second.usage == second.stages[2].usage
    async with app.connect() as client:
        assert await client.handle(app.id).result() == first
    app.edit("Be brief.", "Be briefer.")
    assert (await fork(app, "c", of=second.id)).text == first.text
    assert (len(app.effects), len(models.calls("writer")), len(models.calls("last"))) == (1, 1, 3)


@pytest.mark.parametrize("main", ["shop", "shop.map(concurrency=51)", "boss"])
async def test_another_model_stops_before_an_effect_until_it_is_asked_for(main, app, models):
    app.write(f"""{SHOP}
    shop = compose("shop", writer, charge)
    boss = Agent("boss", model="openai:boss", tools=[shop.as_tool(approval=False)])
    main = compose("main", {main})
    """)
    models.on("boss", Use("shop", {"input": "x"}), "done").on("other", "else")
    rows = [str(number) for number in range(51)] if "map" in main else "x"
    assert (await app.run(rows)).error is None
    done = app.effects
    assert done
    assert (await fork(app, "same")).error is None
    stopped = await fork(app, "b", model="openai:other")
    assert stopped.error.kind == "changed"
    assert f"stretto resume {app.id}-b --redo" in stopped.error.message
    assert app.effects == done
    if main == "shop":
        assert (await fork(app, "c", model="openai:other", keep=["charge"])).text == "paid Write.x"
        assert (await fork(app, "d", model="openai:other", redo=["charge"])).text == "paid else"
        assert app.effects == [*done, "charge else"]


async def test_a_fork_keeps_a_flows_random_numbers_and_an_unfinished_effects_key(app):
    app.write("""
        from temporalio import workflow
        @step
        def send(x, ctx: Context):
            did(x, ctx.idempotency_key)
            return 1 / 0
        @flow
        async def main(x):
            return (await send.run(str(workflow.uuid4()))).output
    """)
    await app.run()
    app.edit("1 / 0", "'sent'")
    assert (await fork(app, "b")).text == "sent"
    first, second = app.effects
    assert first == second


async def test_forks_that_run_at_once_share_neither_answers_nor_a_budget(client, models, id):
    gate, agent = Gate(), Agent("agent", model="openai:m")
    models.on("m", "first", Say("second", until=gate), Say("third", until=gate))
    first = await client.run(agent, "x", id=id, budget={"tokens": 15})
    forks = [await client.start_fork(id, step=agent, from_stage="agent") for _ in "ab"]
    await models.wait_for(lambda: len(models.requests) == 3, timeout=60)
    with pytest.raises(UsageError, match="still running"):
        await client.fork(forks[0].id)
    gate.open()
    results = [await each.result() for each in forks]
    assert {each.text for each in results} == {"second", "third"}
    assert results[0].usage == first.usage
    with pytest.raises(UsageError, match="exists"):
        await client.fork(id, forks[0].id, agent)
    assert (await client.resume(id, agent)).text == "first"


async def test_an_effect_that_ends_after_its_run_is_waited_for(client, id, failure):
    began, may_end, made = threading.Event(), threading.Event(), []

    @step
    def send(x: str) -> str:
        began.set()
        may_end.wait(120)
        made.append(x)
        return "sent"

    handle = await client.start(send, "x", id=id)
    try:
        await asyncio.to_thread(began.wait, 60)
        await handle.cancel()
        await failure(handle.result())
        with pytest.raises(UsageError, match=r"a function of run .* is still running"):
            await client.fork(id, step=send)
    finally:
        may_end.set()
    assert ((await client.fork(id, step=send)).text, made) == ("sent", ["x"])


async def test_the_fork_of_a_turn_sees_the_conversation_and_adds_nothing(client, models, id):
    agent = Agent("agent", model="openai:m")
    models.on("m", lambda request: f"{len(request.messages)}").on("other", Fail(401), "else")
    for text in "ab":
        await client.run(agent, text, conversation=id)
    fork = await client.start_fork(f"{id}/2", step=agent, model="openai:other")
    with pytest.raises(RunFailed):
        await fork.result()
    assert (await client.resume(fork.id, agent)).text == "else"
    assert [each.text for each in models.requests[-1].messages] == ["a", "1", "b"]
    assert (await client.run(agent, "c", conversation=id)).text == "5"
    assert models.requests[-1].messages[3].text == "3"


@pytest.mark.parametrize("model", ["openai:gpt-6-luna", "anthropic:claude-haiku-4-5"])
async def test_a_fork_takes_what_the_originals_batch_has_answered(
    client, models, id, failure, model
):
    models.on("*", "A").on("*", Stall(), "B", "B", prompt="b")
    rows = Agent("writer", model=model).map()
    handle = await client.start(rows, ["a", "b"], within="6h", id=id)
    await models.wait_for(lambda: len(models.requests) == 2 and models.batches[0].results, 60)
    await handle.cancel()
    await failure(handle.result())
    await models.wait_for(lambda: models.batches[0].status == "cancelled", 60)
    forked = await client.fork(id, step=rows)
    resumed = await client.resume(id, rows)
    assert forked.output == resumed.output == ["A", "B"]
    assert [request.prompt for request in models.requests].count("a") == 1
    assert forked.usage.cost_usd + resumed.usage.cost_usd == pytest.approx(models.bill)


async def test_a_fork_is_refused_until_the_originals_batch_has_ended(client, models, id, failure):
    models.on("*", Say("A", until=(gate := Gate()))).batches.slow_cancel = True
    writer = Agent("writer", model="openai:gpt-6-luna")
    handle = await client.start(writer, "a", within="6h", id=id)
    await models.wait_for(lambda: models.batches and models.batches[0].polls, 60)
    await handle.cancel()
    await failure(handle.result())
    with pytest.raises(UsageError, match=f"at the provider.*stretto resume {id}"):
        await client.fork(id, step=writer)
    gate.open()
    await models.wait_for(lambda: models.batches[0].status == "cancelled", 60)
    forked = await client.fork(id, step=writer)
    assert (forked.output, forked.usage.cost_usd, len(models.requests)) == ("A", 0, 1)
    assert (await client.resume(id, writer)).usage.cost_usd == pytest.approx(models.bill)
