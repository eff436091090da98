import asyncio
import itertools
import json
import random

import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.client import WorkflowExecutionStatus

from stretto import Agent, RunFailed, compose, connect, graph, race
from stretto.testing import Fail, Gate, Say, Stall, Use

helper = Agent("helper", model="openai:helper", description="Does research.")


def boss(*tools, **options):
    return Agent("boss", model="openai:boss", tools=tools, **options)


def children(events):
    return [
        event.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id
        for event in events
        if event.event_type == EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED
    ]


def news(request):
    return [m.text for m in request.messages if m.text.startswith("Background task ended")]


async def test_a_delegate_is_a_child_workflow_whose_status_and_text_the_model_sees(
    client, models, history
):
    models.on("boss", Use("helper", {"input": "why?"}), "because").on("helper", "findings")
    result = await client.run(boss(helper), "x")
    assert json.loads(models.calls("boss")[1].tool_results[0]) == {
        "status": "completed",
        "text": "findings",
    }
    assert (models.calls("helper")[0].prompt, result.usage.input_tokens) == ("why?", 30)
    [child] = children(await history(result.id))
    await history(child)


async def test_a_workflow_tool_inherits_the_model_and_falls_back_to_the_users_message(
    client, models
):
    workflow = (
        graph("DraftAndReview")
        .node("draft", Agent("Drafter", instructions="Draft a concise answer."))
        .node("review", Agent("Reviewer", instructions="Improve the draft."), after="draft")
    )
    tool = workflow.as_tool(
        name="draft_and_review", description="Runs a draft and review.", timeout=120
    )
    models.on("boss", Use("draft_and_review", {"input": ""}), "done")
    models.on("boss", "a draft", instructions="Draft").on(
        "boss", "improved", instructions="Improve"
    )
    await client.run(boss(tool), "the user's words", on_approval=lambda request: True)
    assert [call.prompt for call in models.requests[1:3]] == ["the user's words", "a draft"]
    expected = {
        "is_multi_agent": True,
        "approval": True,
        "timeout": 120,
        "mode": "sync",
        "stream_events": True,
    }
    assert tool.metadata.items() >= expected.items()


@pytest.mark.parametrize(
    ("mode", "arguments"),
    [("sync", ["input"]), ("background", ["input"]), ("model_choice", ["input", "invocationMode"])],
)
def test_only_model_choice_adds_an_argument(mode, arguments):
    assert list(helper.as_tool(mode=mode).metadata["parameters"]["properties"]) == arguments


async def test_a_background_call_gives_a_receipt_and_its_result_once_later(client, models, history):
    gate = Gate()
    choices = [Use("helper", {"input": "a", "invocationMode": "background"})]
    models.on("boss", choices, lambda _: gate.open() or "waiting", "all in")
    models.on("helper", Say("late findings", until=gate))
    result = await client.run(boss(helper.as_tool(mode="model_choice")), "x")
    receipt = json.loads(models.calls("boss")[1].tool_results[0])
    [told] = news(models.calls("boss")[-1])
    assert receipt["taskId"] in told and "late findings" in told
    assert (result.text, result.usage.input_tokens) == ("all in", 40)
    await history(result.id)


@pytest.mark.parametrize(
    ("reply", "cause"), [(Fail(400, "no way"), "no way"), (Stall(), "timeout")]
)
async def test_a_background_failure_or_timeout_reaches_the_parent(client, models, reply, cause):
    models.on("boss", Use("helper", {"input": "a"}), "noted").on("helper", reply)
    await client.run(boss(helper.as_tool(mode="background", timeout=0.5)), "x")
    [told] = news(models.calls("boss")[-1])
    assert '"failed"' in told and cause in told


async def test_a_background_child_that_outlives_its_failed_parent_is_reused(
    client, models, failure, history, id
):
    gate = Gate()
    agent = boss(helper.as_tool(mode="background"))
    models.on("boss", Use("helper", {"input": "a"}), Fail(401, delay=0.1), "done")
    models.on("helper", Say("findings", until=gate))
    await failure(client.run(agent, "x", id=id))
    gate.open()
    [child] = children(await history(id))
    await client.temporal.get_workflow_handle(child).result()
    assert (await client.resume(id, agent)).text == "done"
    assert (len(models.calls("helper")), len(news(models.calls("boss")[-1]))) == (1, 1)


async def test_a_resume_joins_a_background_call_that_is_still_in_flight(
    client, models, failure, id
):
    gate = Gate()
    agent = boss(helper.as_tool(mode="background"))
    models.on("boss", Use("helper", {"input": "a"}), Fail(401, delay=0.1), Say("done", delay=0.3))
    models.on("helper", Say("findings", until=gate))
    await failure(client.run(agent, "x", id=id))
    await models.wait_for(lambda: models.calls("helper"))
    handle = await client.start_resume(id, agent)
    await models.wait_for(lambda: models.calls("boss")[-1].finished)
    gate.open()
    assert ((await handle.result()).text, len(models.calls("helper"))) == ("done", 1)


async def test_a_resume_reuses_what_a_delegate_had_finished(client, models, failure, id):
    second = Agent("second", model="openai:second")
    agent = boss(compose("both", helper, second).as_tool(approval=False))
    models.on("boss", Use("both", {"input": "a"}), "done").on("helper", "one").on(
        "second", Stall(), "two"
    )
    handle = await client.start(agent, "x", id=id)
    await models.wait_for(lambda: models.calls("second"))
    await handle.cancel()
    assert (await failure(handle.result())).usage.input_tokens >= 20
    assert (await client.resume(id, agent)).text == "done"
    assert [len(models.calls(name)) for name in ("boss", "helper", "second")] == [2, 1, 2]


async def test_a_supervisor_cancelled_just_as_it_delegates_stops_both(client, models, history):
    chance = random.Random(5)
    models.on("boss", Use("helper", {"input": "a"})).on("helper", Stall())
    for round in range(1, 9):
        handle = await client.start(boss(helper), "x")
        await models.wait_for(lambda n=round: len(models.calls("boss")) == n)
        await asyncio.sleep(chance.uniform(0, 0.04))
        await handle.cancel()
        with pytest.raises(RunFailed):
            await handle.result()
        for child in children(await history(handle.id)):
            described = await client.temporal.get_workflow_handle(child).describe()
            assert described.status == WorkflowExecutionStatus.CANCELED
    await models.wait_for(lambda: all(call.disconnected for call in models.calls("helper")))
    assert len(models.calls("boss")) == 8


async def test_a_losing_racers_children_are_cancelled_and_cancel_race_reaches_them(client, models):
    inner = race("inner", [helper]).as_tool(approval=False)
    models.on("boss", Use("inner", {"input": "a"}), Use("inner", {"input": "b"})).on(
        "helper", Stall()
    )
    gate = Gate()
    models.on("quick", Say("won", until=gate))
    handle = await client.start(race("outer", [boss(inner), "openai:quick"]), "x")
    await models.wait_for(lambda: models.calls("helper"))
    await handle.cancel_race("inner")
    await models.wait_for(lambda: len(models.calls("helper")) == 2)
    gate.open()
    assert (await handle.result()).winner == "openai:quick"
    await models.wait_for(lambda: all(call.disconnected for call in models.calls("helper")))


async def test_endless_delegation_stops_at_a_depth_limit_and_shows_the_chain(home, models, failure):
    a = Agent("a", model="openai:a", tools=["b"])
    b = Agent("b", model="openai:b", tools=[a])
    models.on("a", Use("b", {"input": "you"})).on("b", Use("a", {"input": "no, you"}))
    async with connect(home=home, settings=models.settings, steps=[a, b]) as client:
        error = (await failure(client.run(a, "x"))).error
    assert (error.kind, len(models.requests)) == ("depth", 9)
    assert "a -> b -> a -> b" in error.message


async def test_a_saga_splits_its_job_among_copies_of_itself(client, models):
    def work(request):
        if "delegate" not in request.tools:
            return Say(f"did {request.prompt}", delay=0.05)
        if request.tool_results:
            return ", ".join(json.loads(told)["text"] for told in request.tool_results)
        return [Use("delegate", {"input": part}) for part in "abc"]

    models.on("boss", work)
    assert (await client.run(boss(saga=True, parallelism=1), "x")).text == "did a, did b, did c"
    parts = models.requests[1:4]
    assert all(a.ended_at <= b.started_at for a, b in itertools.pairwise(parts))


async def test_a_key_that_fails_a_delegate_and_its_parent_is_mended_for_both(
    client, models, failure, id
):
    models.on("boss", Use("helper", {"input": "a"}), Fail(401), "done")
    models.on("helper", Fail(401), "findings")
    await failure(client.run(boss(helper), "x", id=id))
    await client.resume(id, boss(helper))
    assert "findings" in models.calls("boss")[-1].tool_results[0]


async def test_a_delegates_failure_stands_once_the_model_has_acted_on_it(
    client, models, failure, id
):
    chain = compose("p", boss(helper), Agent("last", model="openai:last"))
    models.on("boss", Use("helper", {"input": "a"}), "did without").on("helper", Fail(400))
    models.on("last", Fail(401), "done")
    await failure(client.run(chain, "x", id=id))
    await client.resume(id, chain)
    assert [len(models.calls(name)) for name in ("boss", "helper", "last")] == [2, 1, 2]


SUPERVISOR = """
from stretto import Agent, compose, step

@step(approval=True)
def publish(text: str) -> str:
    with open("published", "a") as log:
        log.write(text)
    return "published"

research = compose("research", *(Agent(n, model=f"openai:{n}") for n in ("search", "write")))
tools = [publish, research.as_tool(mode="background", approval=False)]
boss = Agent("boss", model="openai:boss", tools=tools)
"""


@pytest.mark.slow
async def test_a_supervisor_with_background_work_and_an_open_approval_survives_sigkill(
    home, models, spawn, tmp_path, eventually, id
):
    (tmp_path / "steps.py").write_text(SUPERVISOR)
    models.on("boss", Use("research", {"input": "a"}), Use("publish", {"text": "once"}), "done")
    models.on("search", "sources").on("write", Stall(), "findings")
    worker = spawn("worker", "--task-queue", id)
    async with connect(home=home, task_queue=id) as remote:
        handle = await remote.start("boss", "x")
        [request] = await eventually(handle.approvals)
        await models.wait_for(lambda: models.calls("write"))
        worker.kill()
        worker.wait()
        await handle.approve(request)
        spawn("worker", "--task-queue", id)
        assert (await handle.result()).text == "done"
    answered = [json.dumps(call.body) for call in models.requests if call.finished]
    assert len(answered) == len(set(answered))
    assert [len(models.calls(name)) for name in ("search", "write")] == [1, 2]
    [told] = news(models.calls("boss")[-1])
    assert "findings" in told and (tmp_path / "published").read_text() == "once"
