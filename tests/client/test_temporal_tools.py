"""What Temporal's web UI and its command can do to a run."""

import asyncio
import json
import random

import pytest
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client, WorkflowFailureError, WorkflowUpdateFailedError
from temporalio.common import RawValue

from stretto import Agent, Context, Price, RunFailed, Usage, compose, connect, pipeline, race, step
from stretto.testing import Fail, Say, Stall, Use
from stretto.workers.local_server.binary import temporal_binary

a, b, c = (Agent(name, model=f"openai:{name}") for name in "abc")
three = compose("three", a, b, c)


@step(approval=True)
def gate(text: str) -> str:
    return text


boss = Agent("boss", model="openai:boss", tools=[compose("job", a, gate).as_tool(approval=False)])

GATE = """
from stretto import step

@step(approval=True)
def gate(text: str) -> str:
    return text
"""


@pytest.fixture
def dimes(models):
    """Settings under which each call costs $0.10."""
    models.on("*", Say("ok", usage=(10, 0)))
    prices = {f"openai:{name}": Price(input=10_000, output=0) for name in "abc"}
    return models.settings.model_copy(update={"prices": prices})


@pytest.fixture
async def plain(client):
    return await Client.connect(client.temporal.service_client.config.target_host)


@pytest.fixture
def temporal(plain):
    async def run(*arguments):
        address = plain.service_client.config.target_host
        process = await asyncio.create_subprocess_exec(
            temporal_binary(), "workflow", *arguments, "--address", address, stdout=-1
        )
        return (await process.communicate())[0].decode()

    return run


async def reset_to_start(client, id):
    await client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=id),
            workflow_task_finish_event_id=await first_task(client, id),
            request_id=id,
            reason="test",
        )
    )


async def first_task(client, id):
    events = (await client.get_workflow_handle(id).fetch_history()).events
    completed = EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
    return next(event.event_id for event in events if event.event_type == completed)


async def child_of(client, id):
    described = await client.get_workflow_handle(id).describe()
    return described.raw_description.pending_children[0].workflow_id


def raw(encoding, data, **metadata):
    return RawValue(Payload(metadata={"encoding": encoding, **metadata}, data=data))


STRAY = [
    "hello",
    7,
    [1, {}],
    {"id": 5, "race": []},
    {"id": "x", "reason": {}, "candidate": 1},
    {"topic": "reply", "sender": "", "number": 1},
    {"topic": "spent", "sender": "", "number": 1, "data": {"total": {"usd": 99}}},
    {"id": "x", "path": "x", "input": 1, "step": "x"},
    b"\xff\x00",
    WorkflowExecution(workflow_id="x"),
    raw(b"json/plain", b"{not json"),
    raw(b"json/plain", b'"\\ud800"'),
    raw(b"json/plain", b'{"id": "x", "reason": "\\ud800"}'),
    raw(b"json/plain", b"[" * 5000 + b"]" * 5000),
    raw(b"no/such", b"x"),
    raw(b"json/protobuf", b"{}", messageType=b"no.Such"),
    RawValue(Payload()),
]


@pytest.mark.slow
async def test_no_stray_signal_or_update_harms_a_root_or_a_child(
    client, plain, models, eventually, history
):
    models.on("a", "A").on("boss", Use("job", {"input": "x"}), "done")
    handle = await client.start(boss, "x")
    [approval] = await eventually(handle.approvals)
    pick = random.Random(0)
    arguments = [[], *([each] for each in STRAY), *(pick.sample(STRAY, 2) for _ in range(4))]
    for id in (handle.id, await child_of(plain, handle.id)):
        target = plain.get_workflow_handle(id)
        metadata = await target.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
        offered = [signal.name for signal in metadata.definition.signal_definitions]
        assert {"stretto.message", "cancel_race", "approve"} <= set(offered)
        # An agent takes any text as a message.
        for name in ["unknown", *(name for name in offered if name != "message")]:
            await asyncio.gather(*(target.signal(name, args=args) for args in arguments))
        for name in ("stretto.ask", "unknown"):
            for args in arguments:
                with pytest.raises(WorkflowUpdateFailedError):
                    await target.execute_update(name, args=args)

    assert await handle.approvals() == [approval]
    await handle.approve(approval)
    result = await handle.result()
    assert (result.text, len(models.requests)) == ("done", 3)
    assert [event.type async for event in handle.events()][-1] == "run_finished"
    await history(handle.id)
    assert (await client.resume(handle.id, boss)).text == "done"


async def test_an_answer_sent_to_the_child_that_waits_counts(client, plain, models, eventually):
    models.on("a", "A").on("boss", Use("job", {"input": "x"}), "done")
    handle = await client.start(boss, "x")
    [approval] = await eventually(handle.approvals)
    await plain.get_workflow_handle(await child_of(plain, handle.id)).signal("approve", approval.id)
    assert (await handle.result()).text == "done"


async def test_costs_are_stored_and_shown_without_the_noise_of_floats(home, dimes, plain):
    async with connect(home=home, settings=dimes) as client:
        result = await client.run(three, "x")
    stored = await plain.get_workflow_handle(result.id).result()
    assert result.usage.cost_usd == stored["usage"]["cost_usd"] == 0.3
    assert sum([Usage(cost_usd=0.1)] * 200, Usage()).cost_usd == 20.0
    assert sum([Usage(cost_usd=1e-8)] * 3, Usage()).cost_usd == 3e-8


async def test_a_reset_run_without_a_worker_says_how_to_go_on_and_keeps_its_cost(
    home, dimes, plain, models, eventually, id
):
    async with connect(home=home, settings=dimes) as client:
        await client.run(three, "x", id=id)
    await reset_to_start(plain, id)
    details = await (await plain.get_workflow_handle(id).describe()).static_details()
    assert f"stretto resume {id}" in details and f"stretto cancel {id}" in details

    async with connect(home=home, settings=dimes) as client:

        async def listed():
            return [run for run in await client.runs(status="running", limit=500) if run.id == id]

        [run] = await eventually(listed)
        assert (run.orphaned, run.usage.cost_usd) == (True, 0.3)
        assert (await client.resume(id, three)).usage.cost_usd == 0.3
    assert len(models.requests) == 3


@pytest.mark.slow
@pytest.mark.parametrize("command", ["show", "approvals", "watch", "runs"])
async def test_a_cancel_that_no_worker_can_act_on_closes_the_run(
    spawn, cli, plain, client, tmp_path, command, eventually, id
):
    (tmp_path / "steps.py").write_text(GATE)
    process = spawn("run", "gate", "x", "--id", id)
    assert "needs an approval" in process.stderr.readline()
    process.kill()
    process.wait()
    run = plain.get_workflow_handle(id)
    await run.cancel()

    shown = cli("runs", "--step", "gate") if command == "runs" else cli(command, id)

    assert "stretto approve" not in shown.stdout or command == "watch"  # which tells the past too
    assert command == "approvals" or "cancelled" in shown.stdout
    assert (await run.describe()).close_time
    assert await client.handle(id).status() == "cancelled"


async def test_temporals_command_prints_any_runs_result_as_json(client, models, temporal, id):
    models.on("*", "ok")
    handles = [
        await client.start(three, "x", id=id),
        await client.start(a, "x", conversation=f"chat-{id}"),
    ]
    for handle in handles:
        await handle.result()
        shown = json.loads(await temporal("result", "-w", handle.id, "-o", "json"))
        assert shown["result"]["text"] == "ok"
        assert [event.type async for event in handle.events()][-2] == "step_finished"


async def test_a_closed_runs_details_tell_its_end_and_its_whole_cost(
    standing_worker, dimes, plain, models, id
):
    async def details():
        query = plain.get_workflow_handle(id).query
        metadata = await query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
        return metadata.current_details

    async with standing_worker([three], settings=dimes) as queue:
        await plain.execute_workflow("three", "x", id=id, task_queue=queue)
        assert await details() == "**Completed**\n\n**Spent:** 30 tokens, $0.3000"

        models.on("c", Fail(401))
        with pytest.raises(WorkflowFailureError) as raised:
            await plain.execute_workflow("three", "x", id=id, task_queue=queue)
        assert raised.value.cause.message.endswith(f"stretto resume {id}")
        told = await details()
        assert told.startswith("**Failed** at ` three/c `") and "$0.2000" in told
        assert "Running" not in told


async def test_a_plain_clients_run_can_be_found_by_its_attributes(
    standing_worker, plain, client, eventually, history, id
):
    async with standing_worker([gate]) as queue:
        await plain.start_workflow("gate", "x", id=id, task_queue=queue)
        query = f"StrettoState = 'waiting' AND StrettoProject = '{queue}' AND StrettoStep = 'gate'"

        async def found():
            return [run.id async for run in plain.list_workflows(query)]

        assert await eventually(found) == [id]
        [approval] = await client.handle(id).approvals()
        await client.handle(id).approve(approval)
        await client.handle(id).result()
    await history(id)


@pytest.mark.parametrize("indent", [None, 2])
async def test_a_copy_of_a_resumed_run_starts_afresh(
    standing_worker, dimes, home, plain, models, indent, id
):
    keys = []

    @step
    def pay(text: str, ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        return text

    job = compose("job", pay, a, b)
    async with (
        standing_worker([job], settings=dimes) as queue,
        connect(home=home, task_queue=queue, settings=dimes) as client,
    ):
        models.on("b", Fail(401), Say("ok", usage=(10, 0)), Fail(401), Say("ok", usage=(10, 0)))
        with pytest.raises(RunFailed):
            await client.run("job", "x", id=id)
        await client.resume(id)
        events = (await plain.get_workflow_handle(id).fetch_history()).events
        [given] = events[0].workflow_execution_started_event_attributes.input.payloads
        retyped = raw(b"json/plain", json.dumps(json.loads(given.data), indent=indent).encode())

        await plain.start_workflow("job", retyped, id=f"copy-{id}", task_queue=queue)
        with pytest.raises(RunFailed):
            await client.handle(f"copy-{id}").result()
        copy = await client.resume(f"copy-{id}")

    assert len(set(keys)) == len(keys) == 2
    assert [request.model for request in models.requests] == list("abbabb")
    assert copy.usage.cost_usd == 0.2


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
async def test_a_reset_takes_over_an_open_delegate_and_its_call(
    standing_worker, plain, models, eventually, depth, id
):
    def delegate(request):
        return "done" if request.tool_results else Use(request.tools[0], {"input": "x"})

    models.on("a", Say("A", delay=4)).on("boss", delegate)
    top = a
    for level in range(depth):
        top = Agent(f"boss{level}", model="openai:boss", tools=[top])

    async def is_in_its_call():
        return any(request.model == "a" for request in models.requests)

    async with standing_worker([top]) as queue:
        await plain.start_workflow(top.name, "x", id=id, task_queue=queue)
        await eventually(is_in_its_call)
        await reset_to_start(plain, id)
        assert (await plain.get_workflow_handle(id).result())["text"] == "done"
    assert sorted(request.model for request in models.requests) == ["a", *["boss"] * 2 * depth]


@pytest.mark.parametrize(
    ("order", "whole"),
    [
        ("outer/left/quick", True),
        ("outer/left/quick/a", False),
        ({"race": "outer/left/quick", "candidate": "a"}, False),
        ({"candidate": "outer/left/quick/a"}, False),
    ],
)
async def test_a_path_stops_one_of_two_races_with_one_name(
    client, plain, models, eventually, order, whole
):
    @step(approval=True)
    def held(text: str) -> str:
        return text

    models.on("a", Stall())
    quick = race("quick", [a, held])
    outer = pipeline("outer").parallel([compose("left", quick), compose("right", quick)])
    handle = await client.start(outer, "x")

    async def both_are_racing():
        return len(models.requests) == len(await handle.approvals()) == 2

    await eventually(both_are_racing)
    await plain.get_workflow_handle(handle.id).signal("cancel_race", order)
    if whole:
        with pytest.raises(RunFailed) as raised:
            await handle.result()
        assert raised.value.result.error.step == "outer/left/quick"
        return

    async def one_was_stopped():
        return [e.path async for e in handle.events(follow=False) if e.type == "call_finished"]

    assert await eventually(one_was_stopped) == ["outer/left/quick/a"]
    await handle.result(on_approval=lambda approval: True)


async def test_current_details_list_a_cancel_race_that_matched_nothing(
    client, plain, models, eventually
):
    models.on("a", Stall())
    handle = await client.start(race("quick", [a, a, a]), "x")

    async def all_are_racing():
        return len(models.requests) == 3

    await eventually(all_are_racing)
    for names in (["quik"], ["quick", "b"], ["quick", "a#2"]):
        await handle.cancel_race(*names)
    query = plain.get_workflow_handle(handle.id).query
    shown = (
        await query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
    ).current_details
    listed = shown.partition("has matched nothing")[2].partition("**Running**")[0]
    assert ('"quik"' in listed, '"b"' in listed, "a#2" in listed) == (True, True, False)
    await handle.cancel()
