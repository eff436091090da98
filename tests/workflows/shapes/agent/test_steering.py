"""A person's message reaches the agent once, or the sender hears that it won't."""

import asyncio

import pytest

from stretto import Agent, UsageError, compose, connect, failover, flow, pipeline, race, step
from stretto.testing import Fail, Gate, Say, Stall, Use


def look(topic: str) -> str:
    return f"about {topic}"


a, b = (Agent(name, model=f"openai:{name}", tools=[look]) for name in "ab")
LOOK = Use("look", {"topic": "x"})


def said(request):
    return [text for role, text in request.messages[1:] if role == "user"]


@pytest.fixture
def called(models, eventually):
    def wait(model, count=1):
        return eventually(lambda: asyncio.sleep(0, len(models.calls(model)) >= count))

    return wait


async def test_messages_come_once_and_in_order_before_the_next_call(
    client, models, called, history
):
    held = Gate()
    models.on("a", [LOOK, Say(until=held)], LOOK, "done")
    handle = await client.start(a, "go")
    await called("a")
    await handle.send("one")
    plain = client.temporal.get_workflow_handle(handle.id)
    for given in (None, 5, "", {"to": "a"}, {"text": 5}, ["x"], "two", {"text": "3", "to": "a"}):
        await plain.signal("message", given)
    held.open()
    await handle.result()
    assert [said(request) for request in models.requests] == [[], *[["one", "two", "3"]] * 2]
    assert [role for role, _ in models.requests[1].messages[2:4]] == ["tool", "user"]
    told = [e.text async for e in handle.events() if e.type == "message_delivered"]
    assert told == ["one", "two", "3"]
    await history(handle.id)
    with pytest.raises(UsageError, match='completed, so the signal "message" has no effect'):
        await handle.send("late")


async def test_an_agent_doesnt_finish_before_it_has_read_a_message(client, models, called, id):
    held, plain = Gate(), Agent("a", model="openai:a", instructions="Help.", max_turns=1)
    models.on("a", Say("order 7", until=held), "order 8")
    handle = await client.start(plain, "go", id=id)
    await called("a")
    await handle.send("8, sorry")
    held.open()
    assert (await handle.result()).text == "order 8"
    assert [text for _, text in models.requests[1].messages] == ["go", "order 7", "8, sorry"]
    assert models.requests[1].instructions == "Help."
    assert ((await client.resume(id, plain)).text, len(models.requests)) == ("order 8", 2)


async def test_a_message_is_read_or_refused_however_close_to_the_end_it_comes(client, models):
    models.on("a", lambda request: Say(request.prompt, delay=0.03))

    async def race_the_end(after):
        handle = await client.start(a, "go")
        await asyncio.sleep(after)
        try:
            await handle.send("wait")
        except UsageError:
            return (await handle.result()).text == "go"
        return (await handle.result()).text == "wait"

    assert all([await race_the_end(step / 100) for step in range(12)])


async def test_a_resume_repeats_no_message_and_no_call_and_loses_none(
    home, client, models, called, failure, id
):
    first, second = Gate(), Gate()
    models.on("a", [LOOK, Say(until=first)], LOOK, Say(until=second), Fail(401), "done")
    async with connect(home=home, settings=models.settings) as dying:
        handle = await dying.start(a, "go", id=id)
        await called("a")
        await handle.send("read")
        first.open()
        await called("a", 3)
        await handle.send("taken")
    await client.handle(id).send("with no worker")
    await failure(client.resume(id, a))
    await client.resume(id, a)
    assert len(models.requests) == 5
    assert said(models.requests[-1]) == ["read", "taken", "with no worker"]


async def test_a_message_outlasts_an_edit_that_runs_its_agent_again(client, models, called, id):
    held = Gate()
    models.on("a", [LOOK, Say(until=held)], "done")
    handle = await client.start(a, "go", id=id)
    await called("a")
    await handle.send("in French")
    held.open()
    await handle.result()
    await client.resume(id, a.using(instructions="Be kind."))
    assert said(models.requests[-1]) == ["in French"]
    assert models.requests[-1].instructions == "Be kind."


async def test_it_waits_for_the_agent_that_it_names_and_is_refused_once_none_can_come(
    client, models, eventually
):
    gate = step(str.upper, name="gate", approval=True)
    models.on("*", "ok")
    handle = await client.start(compose("p", gate, a, b, gate), "go")
    [request] = await eventually(handle.approvals)
    await handle.send("for b", to="b")
    await handle.send("for the next")
    with pytest.raises(UsageError, match='no agent "c"'):
        await handle.send("for nobody", to="c")
    await handle.approve(request)
    [request] = await eventually(handle.approvals)
    with pytest.raises(UsageError, match="no agent"):
        await handle.send("too late")
    await handle.approve(request)
    await handle.result()
    assert [said(request) for request in models.requests] == [["for the next"], ["for b"]]


async def test_a_finished_stage_doesnt_take_a_later_ones_message_in_a_resume(
    home, client, models, called, id
):
    models.on("a", "first").on("b", Say(until=Gate()), "second")
    async with connect(home=home, settings=models.settings) as dying:
        await dying.start(compose("p", a, b), "go", id=id)
        await called("b")
    await client.handle(id).send("hurry")
    await client.resume(id, compose("p", a, b))
    assert (len(models.calls("a")), said(models.requests[-1])) == (1, ["hurry"])


@pytest.mark.parametrize(("to", "hear"), [(None, "ab"), ("b", "b"), ("p/a", "a")])
async def test_agents_side_by_side_all_hear_it_unless_it_names_one(
    client, models, called, to, hear
):
    held = Gate()
    models.on("*", Say("ok", until=held))
    handle = await client.start(pipeline("p").parallel([a, b]), "go")
    await called("a")
    await called("b")
    await handle.send("stop", to=to)
    held.open()
    await handle.result()
    assert sorted(request.model for request in models.requests if said(request)) == list(hear)


@pytest.mark.parametrize("shape", [race, failover])
async def test_a_races_winner_and_a_failovers_successor_have_heard_it(
    client, models, called, shape
):
    held = Gate()
    models.on("*", lambda request: Say(request.prompt, until=held))
    if shape is failover:
        models.on("a", Fail(503, until=held))
    handle = await client.start(shape("s", [a, b]).using(retries=0), "go")
    await called("a")
    await handle.send("stop")
    held.open()
    assert (await handle.result()).text == "stop"


async def test_a_delegate_at_any_depth_gets_what_names_it_and_nothing_else(client, models, called):
    held = Gate()
    middle = Agent("middle", model="openai:middle", tools=[a])
    models.on("boss", Use("middle", {"input": "x"}), "done")
    models.on("middle", Use("a", {"input": "x"}), "ok").on("a", Say("ok", until=held))
    handle = await client.start(Agent("boss", model="openai:boss", tools=[middle]), "go")
    await called("a")
    await handle.send("deep", to="a")
    await handle.send("top")
    async for event in handle.events():
        if event.type == "message_delivered" and event.path.endswith("/a"):
            break
    held.open()
    await handle.result()
    last = {request.model: said(request) for request in models.requests}
    assert last == {"boss": ["top"], "middle": [], "a": ["deep"]}


async def test_what_comes_too_late_for_a_delegate_goes_to_its_agent(client, models, called):
    held = Gate()
    models.on("a", "ok").on("boss", Use("a", {"input": "x"}), Say("done", until=held), "mended")
    handle = await client.start(Agent("boss", model="openai:boss", tools=[a]), "go")
    await called("boss", 2)
    await handle.send("use metres", to="a")
    held.open()
    assert (await handle.result()).text == "mended"
    assert models.requests[-1].prompt == 'For "a", which is not at work: use metres'


async def test_it_wakes_an_agent_that_waits_for_background_work(client, models, called):
    held = Gate()
    models.on("a", Say("ok", until=held))
    models.on("boss", Use("a", {"input": "x"}), "waiting", "still waiting", "done")
    boss = Agent("boss", model="openai:boss", tools=[a.as_tool(mode="background")])
    handle = await client.start(boss, "go")
    await called("boss", 2)
    await handle.send("any news?")
    await called("boss", 3)
    held.open()
    assert (await handle.result()).text == "done"
    assert models.calls("boss")[2].prompt == "any news?"


@pytest.mark.slow
async def test_what_a_person_said_to_a_delegate_survives_its_process(
    client, models, spawn, cli, tmp_path, called, eventually, id
):
    (tmp_path / "agents").mkdir()
    for name, tool in [("boss", "clerk"), ("clerk", "ask")]:
        text = f"---\nmodel: openai:{name}\ntools: [{tool}]\n---\nHelp."
        (tmp_path / f"agents/{name}.md").write_text(text)
    models.on("boss", Use("clerk", {"input": "x"}), "done")
    models.on("clerk", Use("ask", {"input": "Which?"}), Say(until=Gate()), "ok")
    running, handle = spawn("run", "boss", "go", "--id", id), client.handle(id)
    await called("clerk")
    [question] = await eventually(handle.approvals)
    await handle.send("one", to="clerk")
    await handle.answer(question, "seven")
    await called("clerk", 2)
    await handle.send("two", to="clerk")
    running.kill()
    running.wait()
    assert not await handle.send("three", to="clerk")
    assert cli("resume", id).stdout == "done\n"
    heard = [text for _, text in models.calls("clerk")[-1].messages[2:]]
    assert (heard, len(models.requests)) == (["seven", "one", "two", "three"], 5)
    assert said(models.requests[-1]) == []


async def test_one_that_no_agent_came_for_is_reported_and_kept(client, models, eventually, id):
    @flow
    async def maybe(text):
        return await step(str.upper, name="gate", approval=True).run(text)

    handle = await client.start(maybe, "go", id=id)
    [request] = await eventually(handle.approvals)
    assert not await handle.send("anyone?")
    await handle.approve(request)
    assert [e.text async for e in handle.events() if e.type == "message_unread"] == ["anyone?"]
    assert (await handle.result()).unread == ["anyone?"]
    models.on("a", "ok")
    assert not (await client.resume(id, compose("maybe", a), on_approval=lambda _: True)).unread
    assert said(models.requests[0]) == ["anyone?"]


async def test_a_stand_in_gets_what_was_read_before_a_resume(client, models, called, failure, id):
    held, either = Gate(), failover("s", [a, b])
    models.on("a", [Say(until=held), LOOK], Stall(), Fail(503))
    models.on("b", lambda request: request.prompt)
    handle = await client.start(either, "go", id=id)
    await called("a")
    await handle.send("stop")
    held.open()
    await called("a", 2)
    await handle.cancel()
    await failure(handle.result())
    assert (await client.resume(id, either)).text == "stop"
