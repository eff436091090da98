import asyncio
import contextlib

import pytest

from stretto import Agent, RunFailed, UsageError, compose, connect, race, step
from stretto.testing import Gate, Say, Use


@pytest.fixture
def published():
    return []


@pytest.fixture
def publish(published):
    @step(approval=True)
    def publish(text: str) -> str:
        published.append(text)
        return f"published {text}"

    return publish


def boss(*tools):
    return Agent("boss", model="openai:boss", tools=tools)


async def test_each_answer_reaches_its_own_call_once(
    client, models, publish, published, eventually
):
    models.on("boss", [Use("publish", {"text": text}) for text in "abc"], "done")
    handle = await client.start(boss(publish), "x")
    a, b, c = await eventually(handle.approvals)
    assert (await handle.status(), c.path, c.input) == ("waiting", "boss/publish", {"text": "c"})
    plain = client.temporal.get_workflow_handle(handle.id)
    await plain.signal("approve", {"junk": True})
    await plain.signal("approve", c.id)
    await handle.approve(c)
    await plain.signal("deny", c.id)
    await handle.deny(b, "not yet")
    with pytest.raises(UsageError, match="already denied"):
        await handle.approve(b)
    with pytest.raises(UsageError, match="no open approval"):
        await handle.approve("nope")
    await handle.approve(a)
    await handle.result()
    assert sorted(published) == ["a", "c"]
    assert models.requests[1].tool_results == [
        "published a",
        'the approval for "publish" was denied: not yet',
        "published c",
    ]


async def test_of_two_opposite_answers_at_once_the_later_is_refused(
    client, publish, published, eventually
):
    handle = await client.start(publish, "x")
    [request] = await eventually(handle.approvals)
    yes, no = await asyncio.gather(
        handle.approve(request), handle.deny(request), return_exceptions=True
    )
    with contextlib.suppress(RunFailed):
        await handle.result()
    accepted, refused = (yes, no) if published else (no, yes)
    assert accepted is None
    assert isinstance(refused, UsageError)


async def test_a_gate_two_delegations_deep_is_answered_by_the_root_id(
    home, client, models, publish, published, eventually, history, id
):
    inner = Agent("inner", model="openai:inner", tools=[publish])
    middle = Agent("middle", model="openai:middle", tools=[inner])
    models.on("boss", Use("middle", {"input": "x"}), "done").on(
        "middle", Use("inner", {"input": "x"}), "ok"
    )
    models.on("inner", Use("publish", {"text": "deep"}), "ok")
    handle = await client.start(boss(middle), "x", id=id)
    async with connect(home=home) as other:
        [request] = await eventually(other.handle(id).approvals)
        await other.handle(id).approve(request.id)
    await handle.result()
    assert (request.path, published) == ("boss/middle/inner/publish", ["deep"])
    await history(id)


async def test_always_lasts_for_the_run_and_no_longer(client, models, publish, published):
    asked = []
    for _ in range(2):
        models.on(
            "boss",
            [Use("publish", {"text": t}) for t in "ab"],
            Use("publish", {"text": "c"}),
            "done",
        )
        await client.run(boss(publish), "x", on_approval=lambda r: asked.append(r) or "always")
    assert (len(asked), len(published)) == (2, 6)


async def test_a_denied_stage_fails_the_run_and_a_resume_asks_again(
    client, publish, published, failure, id
):
    chain = compose("p", step(str.upper, name="shout"), publish)

    async def no(request):
        return False

    assert (await failure(client.run(chain, "x", id=id, on_approval=no))).error.kind == "denied"
    assert (await client.resume(id, chain, on_approval=lambda _: True)).output == "published X"
    assert (await client.resume(id, chain, on_approval=no)).output == "published X"
    assert published == ["X"]


async def test_an_answer_given_while_no_worker_is_up_is_kept(
    home, client, models, publish, eventually, id
):
    async with connect(home=home, settings=models.settings) as first:
        [request] = await eventually((await first.start(publish, "x", id=id)).approvals)
    assert await client.handle(id).status() == "waiting"
    await client.handle(id).approve(request)
    assert (await client.resume(id, publish)).output == "published x"


async def test_a_losers_request_is_withdrawn(client, models, publish, published, eventually):
    won, ended = Gate(), Gate()
    inner = Agent("inner", model="openai:inner", tools=[publish])
    models.on("boss", Use("inner", {"input": "x"})).on("inner", Use("publish", {"text": "x"}))
    models.on("quick", Say("won", until=won)).on("last", Say("done", until=ended))
    chain = compose(
        "p", race("r", [boss(inner), "openai:quick"]), Agent("last", model="openai:last")
    )
    handle = await client.start(chain, "x")
    await eventually(handle.approvals)
    won.open()

    async def running():
        return await handle.status() == "running"

    await eventually(running)
    assert (await handle.approvals(), published) == ([], [])
    ended.open()
    await handle.result()


async def test_a_tool_cant_switch_off_a_steps_own_approval(client, models, publish, published):
    models.on("boss", Use("publish", {"text": "x"}), "done")
    await client.run(boss(publish.as_tool(approval=False)), "x", on_approval=lambda _: False)
    assert published == []
