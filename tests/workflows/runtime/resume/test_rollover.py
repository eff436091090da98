"""A run that nears Temporal's limit carries on in a fresh history, which is no resume."""

import asyncio
import json
from collections import Counter

import pytest
from temporalio import workflow

from stretto import Agent, Budget, RunFailed, ask, compose, failover, flow, race, step
from stretto.client.history.histories import LiveHistories, start_of
from stretto.client.history.progress import progress
from stretto.client.replay import replay_export
from stretto.testing import Fail, Stall, Use
from stretto.workflows.runtime.resume import rollover

a, down, slow = (Agent(name, model=f"openai:{name}") for name in ("a", "down", "slow"))
done = []


@step
def note(text: str):
    done.append(text)
    return text


@pytest.fixture(autouse=True)
def short_histories(monkeypatch, models):
    monkeypatch.setattr(rollover, "MAX_EVENTS", 100)
    models.on("a", lambda request: request.prompt).on("down", Fail(401)).on("slow", Stall())
    done.clear()


async def histories(client, id, at_least):
    async with asyncio.timeout(20):
        while True:
            runs = [run async for run in client.temporal.list_workflows(f"WorkflowId = '{id}'")]
            if len(runs) >= at_least:
                return runs
            await asyncio.sleep(0.1)


def counting(models, turns):
    def reply(request):
        made = sum(role == "tool" for role, _ in request.messages)
        return Use("note", {"text": str(made)}) if made < turns else "done"

    models.on("m", reply)
    return Agent("counter", model="openai:m", tools=[note], max_turns=100)


async def test_an_agent_goes_on_with_nothing_repeated_or_told_twice(client, models, id, tmp_path):
    job = compose("job", a, counting(models, 25))
    handle = await client.start(job, "x", id=id, budget=Budget(tokens=10**6))
    live = [event async for event in handle.events()]
    result = await handle.result()
    assert (result.text, result.usage.input_tokens, len(result.tool_calls)) == ("done", 270, 25)
    assert [stage.resumed for stage in result.stages] == [False, False]
    assert (done, len(models.requests)) == ([str(number) for number in range(25)], 27)
    await histories(client, id, 3)
    told = Counter(event.type for event in live)
    assert (told["run_started"], told["tool_started"], told["tool_finished"]) == (1, 25, 25)
    assert told["step_started"] == told["step_finished"] == 28
    later = [event.type async for event in client.handle(id).events()]
    assert Counter(later) - told == Counter()
    assert later.count("tool_finished") == 25
    await client.export(id, tmp_path / "run")
    assert (await replay_export(tmp_path / "run", [job])).divergences == []
    assert ((await client.run(job, "x", id=id)).text, len(models.requests)) == ("done", 27)


async def test_a_fresh_history_loads_only_the_last_turn_and_a_resume_still_has_them_all(
    client, models, failure, id
):
    def told(_):
        return "Count."

    counter = counting(models, 30).using(instructions=told, max_turns=25)
    handle = await client.start(counter, "x", id=id)
    partial = await failure(handle.result())
    assert (partial.error.kind, partial.usage.input_tokens) == ("max_turns", 250)
    last = await start_of(LiveHistories(client.temporal), id, None)
    loaded = json.loads(await client.connection.blobs.get(last.request.journal))
    assert last.request.continued and len(loaded["calls"]) <= 3
    assert (await progress(client.connection, id, None)).calls == 1 + 25 + 24

    result = await client.resume(id, counter.using(max_turns=100, temperature=0.5))
    assert (result.text, result.usage.input_tokens, len(models.requests)) == ("done", 310, 31)
    assert [each.result for each in result.tool_calls] == done == [str(n) for n in range(30)]


async def test_checkpoints_change_nothing_that_the_model_sees_or_the_run_gives(
    client, models, monkeypatch, id, tmp_path
):
    @step(budget=Budget(tokens=100))
    def broken(text: str):
        done.append("broken")
        raise ValueError(text)

    script = [
        Use("write_file", {"path": "out.md", "content": "early"}),
        [Use("note", {"text": "one"}), Use("broken", {"text": "no"})],
        Use("gated", {"text": "two"}),
        Use("a", {"input": "delegated"}),
        Use("down", {"input": "in vain"}),
        *(Use("note", {"text": str(number)}) for number in range(8)),
        "over",
    ]
    tools = [note, broken, note.using(name="gated", approval=True), a, down]
    busy = Agent("busy", model="openai:busy", tools=tools, outputs=["out.md"])
    ends, asked = [], []

    def approve(request):
        asked.append(request.path)
        return True

    for name, events in [(id, 10**4), (f"{id}-rolled", 50)]:
        monkeypatch.setattr(rollover, "MAX_EVENTS", events)
        models.on("busy", *script)
        result = await client.run(busy, "x", id=name, on_approval=approve)
        told = [(call.name, call.result, call.is_error) for call in result.tool_calls]
        seen = [text for _, text in models.requests[-1].messages]
        ends.append((told, seen, result.files[0].read_text(), result.usage, sorted(done), asked[:]))
        done.clear()
        asked.clear()
    assert ends[0] == ends[1]
    await histories(client, name, 2)

    await client.export(name, tmp_path / "run")
    paid = len(models.requests)
    copy = await client.resume_export(tmp_path / "run", busy, id=f"{id}-copy")
    assert (await copy.result()).usage == result.usage
    assert (len(models.requests), done) == (paid, [])


async def test_a_delegate_goes_on_under_its_parents_budget(client, models, failure, id):
    models.on("boss", Use("counter", {"input": "go"}), "over")
    boss = Agent("boss", model="openai:boss", tools=[counting(models, 20)])
    partial = await failure(client.run(boss, "x", id=id, budget=Budget(tokens=15 * 16)))
    assert (partial.error.kind, len(models.requests), partial.usage.input_tokens) == (
        "budget",
        16,
        160,
    )
    result = await client.resume(id, boss, budget=Budget(tokens=10**6))
    assert (result.text, result.usage.input_tokens, len(models.requests)) == ("over", 230, 23)
    assert done == [str(number) for number in range(20)]


@pytest.mark.parametrize("notes", [28, 29, 30])  # so that one rolls over just after the approval
async def test_failures_winners_children_and_open_requests_are_kept(
    client, models, eventually, id, notes
):
    @flow
    async def long(x):
        seen = [workflow.uuid4().hex, (await race("quick", [slow, a]).run("won")).text]
        gate = asyncio.create_task(note.using(approval=True, name="gate").run("gated"))
        seen += (await a.map(concurrency=51).run(["row"] * 51)).output[:1]
        try:
            await down.run(x)
        except RunFailed as failure:
            seen.append(failure.error.kind)
        for number in range(notes):
            await note.run(f"{seen[0]} {number}")
        return [*seen[1:], (await gate).text]

    handle = await client.start(long, "x", id=id)
    await histories(client, id, 3)
    await models.wait_for(lambda: len(done) == notes, timeout=60)
    [request] = await eventually(handle.approvals)
    await handle.approve(request)
    assert (await handle.result()).output == ["won", "row", "auth", "gated"]
    assert (len(done), len({each.split()[0] for each in done})) == (notes + 1, 2)
    assert [len(models.calls(name)) for name in ("a", "down")] == [52, 1]
    assert len(models.calls("slow")) <= 1


async def test_a_flow_whose_agent_comes_before_its_effects_tells_nothing_twice(client, id):
    @flow
    async def ordered(x):
        await a.run(x)
        for number in range(15):
            await note.run(str(number))

    handle = await client.start(ordered, "x", id=id)
    await handle.result()
    await histories(client, id, 2)
    told = Counter([event.type async for event in client.handle(id).events()])
    assert told["step_started"] == told["step_finished"] == 17


async def test_a_deadline_is_kept(client, failure, id):
    @flow(timeout=3)
    async def endless(x):
        while True:
            await a.run(x)

    assert (await failure(client.run(endless, "x", id=id))).error.kind == "timeout"


async def test_a_run_is_cancelled_and_resumed_in_its_fresh_history(client, models, failure, id):
    job = compose("job", counting(models, 12), slow)
    handle = await client.start(job, "x", id=id)
    await models.wait_for(lambda: models.calls("slow"), timeout=60)
    assert await handle.status() == "running"
    await handle.cancel()
    assert (await failure(handle.result())).status == "cancelled"
    models.on("slow", "at last")
    assert ((await client.resume(id, job)).text, len(done)) == ("at last", 12)


async def test_a_stand_in_gets_what_was_read_in_an_earlier_history_and_no_later_agent_does(
    client, models
):
    def reply(request):
        made = sum(role == "tool" for role, _ in request.messages)
        if request.model == "first" and made == 15:
            return Fail(503)
        return Use("note", {"text": str(made)}) if made < 15 else "done"

    def heard(model):
        return [text for role, text in models.calls(model)[-1].messages[1:] if role == "user"]

    @step
    async def sent(text):
        await go.wait()
        return text

    go = asyncio.Event()
    first, second = (
        Agent(name, model=f"openai:{name}", tools=[note], max_turns=100)
        for name in ("first", "second")
    )
    models.on("first", reply).on("second", reply)
    handle = await client.start(compose("job", sent, failover("either", [first, second]), a), "x")
    await handle.send("in French")
    go.set()
    assert (await handle.result()).unread == []
    assert [*map(heard, ("first", "second", "a"))] == [["in French"], ["in French"], []]
    await histories(client, handle.id, 3)


async def test_messages_are_read_once_and_a_question_keeps_its_deadline(client, models, id):
    @flow
    async def both(x):
        question = asyncio.create_task(ask(timeout=600, default="none").run("?"))
        await counter.run(x)
        return (await question).text

    counter = counting(models, 30)
    handle, sent = await client.start(both, "x", id=id), []
    for number in range(0, 25, 3):
        await models.wait_for(lambda number=number: len(done) >= number, timeout=60)
        if len(done) < 27:
            await handle.send(f"at {number}")
            sent.append(f"at {number}")
    await models.wait_for(lambda: len(models.requests) > 30, timeout=60)
    await histories(client, id, 3)
    [question] = await handle.approvals()
    assert question.timeout < 600
    await handle.answer(question, "yes")
    assert (await handle.result()).text == "yes"
    assert [text for role, text in models.requests[-1].messages[1:] if role == "user"] == sent
