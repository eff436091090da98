import asyncio
from datetime import timedelta

import pytest

from stretto import Agent, RunNotFound, UsageError, ask, connect, pipeline, step
from stretto.testing import Fail, Use

chat = Agent("chat", model="openai:chat")
NOW = timedelta(0)
paid = []


def pay(order: int) -> str:
    """Pay."""
    paid.append(order)
    return f"receipt R-{order}"


@step(approval=True)
def ship(order: int) -> str:
    """Ship."""
    return f"shipped {order}"


shop = Agent("shop", model="openai:shop", tools=[pay, ship, ask()])


@pytest.fixture(autouse=True)
def replies(models):
    paid.clear()
    models.on("chat", lambda request: f"re {request.prompt}")


def seen(models):
    return [message.text for message in models.requests[-1].messages]


def paying_then_shipping(request):
    last = request.messages[-1]
    if last.role == "user":
        return Use("pay", {"order": 7}) if last.text == "buy" else f"re {last.text}"
    return Use("ship", {"order": 7}) if "receipt" in last.text else "sent"


async def test_turns_are_separate_runs_that_follow_each_other_in_order(client, models, history, id):
    results = await asyncio.gather(*(client.run(chat, n, conversation=id) for n in "123"))
    assert [result.id for result in results] == [f"{id}/1", f"{id}/2", f"{id}/3"]
    assert seen(models) == ["1", "re 1", "2", "re 2", "3"]
    messages = await client.conversation(id).messages()
    assert [(m.role, m.text) for m in messages[-2:]] == [("user", "3"), ("assistant", "re 3")]
    await history(f"{id}/3")


async def test_two_clients_never_share_a_number(home, client, models, id):
    async with connect(home=home, settings=models.settings) as other:
        sends = [
            each.run(chat, f"{n}", conversation=id) for n, each in enumerate([client, other] * 3)
        ]
        results = sorted(await asyncio.gather(*sends), key=lambda result: result.id)
    messages = await client.conversation(id).messages()
    assert [m.text for m in messages[1::2]] == [result.text for result in results]
    assert sorted(m.text for m in messages[::2]) == list("012345")


async def test_a_turn_behind_an_approval_is_stored_and_runs_after_it(
    client, models, eventually, id
):
    models.on("shop", paying_then_shipping)
    first = await client.start(shop, "buy", conversation=id)
    [request] = await eventually(first.approvals)
    second, third, fourth = [await client.start(shop, t, conversation=id) for t in "abc"]
    await third.cancel()
    await eventually(lambda: _is(third, "cancelled"))
    with pytest.raises(UsageError, match="keeps its place"):
        await client.delete(third.id)
    with pytest.raises(UsageError, match="still running"):
        await client.conversation(id).delete()
    assert len(models.requests) == 2
    await first.approve(request)
    assert [(await each.result()).text for each in (second, fourth)] == ["re a", "re c"]
    assert seen(models)[-6:-2] == ["sent", "a", "re a", "b"] and "cancelled" in seen(models)[-2]


async def _is(handle, status):
    return await handle.status() == status


async def test_the_next_process_takes_over_the_open_turns(home, client, models, eventually, id):
    models.on("shop", paying_then_shipping)
    async with connect(home=home, settings=models.settings) as gone:
        await eventually((await gone.start(shop, "buy", conversation=id)).approvals)
        await gone.start(shop, "a", conversation=id)
    result = await client.run(shop, "b", conversation=id, on_approval=lambda request: True)
    assert (result.id, paid, len(models.requests)) == (f"{id}/3", [7], 5)
    assert seen(models)[-5:] == ["shipped 7", "sent", "a", "re a", "b"]


async def test_a_waiting_turn_takes_over_from_a_process_that_ends(
    home, client, models, eventually, id
):
    models.on("shop", paying_then_shipping)
    async with connect(home=home, settings=models.settings) as gone:
        [request] = await eventually((await gone.start(shop, "buy", conversation=id)).approvals)
        second = await client.start(shop, "a", conversation=id)
    await client.handle(f"{id}/1").approve(request)
    assert ((await second.result()).text, paid) == ("re a", [7])
    assert "sent" in seen(models)


async def test_a_standing_worker_runs_a_stored_turn_with_no_client(
    home, client, models, standing_worker, eventually, id
):
    models.on("shop", paying_then_shipping)
    async with standing_worker([shop]) as queue:
        async with connect(home=home, task_queue=queue) as sender:
            await sender.start("shop", "buy", conversation=id)
            await sender.start("shop", "a", conversation=id)
        await client.handle(f"{id}/1").result(on_approval=lambda request: True)
        assert (await client.handle(f"{id}/2").result()).text == "re a"
    assert seen(models)[-2:] == ["sent", "a"]


@pytest.mark.parametrize("api", ["openai", "anthropic", "openai-responses"])
async def test_a_failed_turn_stays_in_view(client, models, failure, id, api):
    agent = Agent("shop", model=f"{api}:shop", tools=[pay])
    models.on("shop", "hello", Use("pay", {"order": 7}), Fail(401), Fail(401), "yes")
    await client.run(agent, "hi", conversation=id)
    await failure(client.run(agent, "buy", conversation=id))
    await failure(client.run(agent, "well?", conversation=id))
    await client.run(agent, "did you pay?", conversation=id)
    *before, failed, well, failed_too, _ = seen(models)
    assert [text for text in before if text] == ["hi", "hello", "buy", "receipt R-7"]
    assert "failed" in failed and "failed" in failed_too and well == "well?"
    assert not models.refused


async def test_a_turn_that_is_cancelled_without_a_worker_leaves_no_call_unanswered(
    home, client, models, eventually, id
):
    models.on("shop", [Use("pay", {"order": 7}), Use("ship", {"order": 7})], "ok")
    async with connect(home=home, settings=models.settings) as gone:
        first = await gone.start(shop, "buy", conversation=id)
        async for event in first.events():
            if event.type == "call_finished" and event.path == "shop/pay":
                break
    await client.handle(first.id).cancel()
    await client.run(shop, "so?", conversation=id)
    shown = "\n".join(seen(models))
    assert shown.count("receipt R-7") == 1 and "before this call gave a result" in shown
    assert (paid, models.refused) == ([7], [])


async def test_a_failed_last_turn_that_is_resumed_replaces_its_failure(client, models, failure, id):
    models.on("shop", Use("pay", {"order": 7}), Fail(401), "paid", "bye")
    await failure(client.run(shop, "buy", conversation=id))
    await client.resume(f"{id}/1")
    await client.run(shop, "thanks", conversation=id)
    assert ([text for text in seen(models) if text], paid) == (
        ["buy", "receipt R-7", "paid", "thanks"],
        [7],
    )


async def test_the_agents_of_any_step_see_inputs_and_answers_but_delegates_do_not(
    client, models, id
):
    helper = Agent("helper", model="openai:helper")
    models.on("helper", "helped").on("last", lambda r: "done" if r.tool_results else Use("helper"))
    both = pipeline("both").step(chat).step(Agent("last", model="openai:last", tools=[helper]))
    for text in ("one", "two"):
        await client.run(both, text, conversation=id)
    shown = {r.model: [m.text for m in r.messages][:3] for r in models.requests}
    assert shown == {
        "chat": ["one", "done", "two"],
        "last": ["one", "done", "re two"],
        "helper": ["re two"],
    }


async def test_a_failed_pipelines_effects_stay_in_view(client, models, failure, id):
    models.on("down", Fail(401))
    both = pipeline("both").step(pay).step(Agent("d", model="openai:down"))
    await failure(client.run(both, 7, conversation=id))
    await client.run(chat, "so?", conversation=id)
    assert seen(models)[0] == "7" and "receipt R-7" in seen(models)[1]


async def test_history_seeds_a_run_or_a_new_conversation(client, models, id):
    history = [{"role": "user", "text": "a"}, {"role": "assistant", "text": "b"}]
    await client.run(chat, "c", history=history, id=f"{id}-alone/1")
    assert seen(models) == ["a", "b", "c"]
    with pytest.raises(UsageError, match="another step or input"):
        await client.run(chat, "c", history=history[:1], id=f"{id}-alone/1")
    await client.run(chat, "c", history=history, conversation=id)
    await client.run(chat, "d", history=await client.conversation(id).messages())
    assert seen(models) == ["a", "b", "c", "re c", "d"]
    with pytest.raises(UsageError, match="has begun"):
        await client.run(chat, "e", history=history, conversation=id)
    for wrong in ("text", [{"role": "system", "text": "a"}], [{"role": "user", "content": "a"}]):
        with pytest.raises(UsageError, match="message 1 of `history`"):
            await client.run(chat, "c", history=wrong)


@pytest.mark.slow
async def test_a_conversation_outlives_its_runs_until_it_is_deleted(models, tmp_path):
    from stretto.workers.local_server.server import stop_server

    try:
        async with connect(home=tmp_path, settings=models.settings) as client:
            for text in ("one", "two", "three"):
                await client.run(chat, text, conversation="d")
            assert (await client.delete("d/1", grace=NOW)).conversations == ["d"]
            assert (await client.run(chat, "four", conversation="d")).id == "d/4"
            for number in (2, 3, 4):
                await client.delete(f"d/{number}", grace=NOW)
            await client.prune(NOW, grace=NOW)
            assert (await client.run(chat, "five", conversation="d")).id == "d/5"
            assert seen(models)[::2] == ["one", "two", "three", "four", "five"]

            assert (await client.conversation("d").delete(grace=NOW)).runs == ["d/5"]
            kept = [path for path in (tmp_path / "store").rglob("*") if path.is_file()]
            assert [path for path in kept if b"re t" in path.read_bytes()] == []
            assert await client.conversation("d").messages() == []
            with pytest.raises(RunNotFound):
                await client.conversation("d").delete()
            assert (await client.run(chat, "anew", conversation="d")).id == "d/1"
            assert seen(models) == ["anew"]
    finally:
        stop_server(tmp_path)
