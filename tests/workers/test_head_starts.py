"""Calls that start before Temporal has committed the workflow task which asks for them."""

import asyncio
import contextlib
from contextlib import asynccontextmanager
from datetime import timedelta
from itertools import pairwise

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker

from stretto import Agent, Budget, StrettoPlugin, compose, connect, flow, pipeline, step
from stretto.activities.runtime.deliveries import Deliveries
from stretto.activities.storage.blobs import receipts_folder
from stretto.testing import Gate, Say, Stall, Use
from stretto.workers.worker import make_worker

from ..chaos.relay import Relay, temporal_at

writer = Agent("writer", model="openai:m")
holds, acts = [], []


def hold_commits():
    """From workflow code or a local activity, so before the commit of the task that runs it."""
    while holds:
        holds.pop()()


@pytest.fixture
def relay(client):
    with Relay(client.temporal.service_client.config.target_host) as started:
        holds[:], acts[:] = [started.hold], []
        yield started
        holds.clear()


@pytest.fixture
async def far(relay):
    return await temporal_at(relay.address)


@pytest.fixture
def worker_at(far, relay, client, models, id):
    """`async with worker_at(kind, step) as start:` serves the step from behind the relay."""

    @asynccontextmanager
    async def serve(kind, step):
        async with contextlib.AsyncExitStack() as stack:
            enter, blobs = stack.enter_async_context, client.connection.blobs
            plugin = StrettoPlugin([step], settings=models.settings, blobs=blobs, dynamic=True)
            options = {"settings": models.settings, "blobs": blobs.location}
            if kind == "private":
                starter = await enter(connect(temporal=far, **options))
            else:
                own = Client(**far.config() | {"plugins": [plugin]})
                standing = kind == "standing"
                await enter(
                    make_worker(far, plugin, id) if standing else Worker(own, task_queue=id)
                )
                starter = await enter(connect(temporal=client.temporal, task_queue=id, **options))
            stack.callback(relay.release)
            yield lambda **more: starter.start(step, "x", id=id, **more)

    return serve


@pytest.fixture
def always_quick(monkeypatch):
    """However loaded the machine is."""
    monkeypatch.setattr("stretto.activities.runtime.deliveries._QUICK", 30)


@flow
async def cut_off(text):
    hold_commits()
    return (await writer.run(text)).text


def receipts(client, handle):
    stored = client.connection.blobs.store.list(receipts_folder(handle.run_id))
    return [key for key in stored if "." not in key]


def scheduled(events):
    found = (event.activity_task_scheduled_event_attributes for event in events)
    return [each.activity_type.name for each in found if each.activity_type.name]


@pytest.mark.parametrize("kind", ["private", "standing", "own"])
async def test_a_model_is_asked_before_the_commit_and_its_activity_joins_the_call(
    worker_at, relay, client, models, history, id, kind
):
    models.on("m", "said")
    async with worker_at(kind, cut_off) as start:
        handle = await start()
        await models.wait_for(models.calls, 60)
        assert not scheduled((await client.temporal.get_workflow_handle(id).fetch_history()).events)
        relay.release()
        result = await handle.result()
    assert (result.text, result.usage.output_tokens, len(models.requests)) == ("said", 5, 1)
    assert scheduled(await history(id)) == ["stretto.model"]


@pytest.mark.parametrize("edited", [False, True])
async def test_a_resume_reuses_or_charges_a_call_that_never_reached_history(
    worker_at, client, models, eventually, id, edited
):
    models.on("*", "said")

    async def has_receipt():
        return len(receipts(client, handle)) == 2  # with its trail

    async with worker_at("private", cut_off) as start:
        handle = await start()
        await eventually(has_receipt)
        await client.temporal.get_workflow_handle(id).terminate()
    result = await client.resume(id, cut_off, model="openai:other" if edited else None)
    assert len(models.requests) == 1 + edited
    assert result.usage.output_tokens == 5 * len(models.requests)


@pytest.mark.slow
async def test_another_worker_takes_a_task_that_timed_out_and_waits_for_its_call(
    worker_at, standing_worker, client, models, id
):
    models.on("m", Say("said", until=(gate := Gate())))

    async def is_delivered():
        run = await client.temporal.get_workflow_handle(id).describe()
        return any(each.last_worker_identity for each in run.raw_description.pending_activities)

    async with worker_at("standing", cut_off) as start:
        handle = await start()
        await models.wait_for(models.calls, 60)
        async with standing_worker([cut_off], id):
            while not await is_delivered():
                await asyncio.sleep(0.1)
            gate.open()
            result = await handle.result()
    assert (result.text, result.usage.output_tokens, len(models.requests)) == ("said", 5, 1)


async def test_activities_that_go_to_any_worker_repeat_no_call(
    standing_worker, client, far, models, home, id
):
    models.on("m", lambda request: Say("said", delay=0.02))
    chain = compose("chain", writer, writer, writer)
    lazy = {"disable_eager_activity_execution": True}
    blobs = client.connection.blobs
    plugin = StrettoPlugin([chain], settings=models.settings, blobs=blobs, dynamic=True)
    async with (
        make_worker(far, plugin, id, **lazy),
        standing_worker([chain], id, **lazy),
        connect(home=home, task_queue=id) as starter,
    ):
        results = await asyncio.gather(*(starter.run(chain, n) for n in "abcd"))
    assert len(models.requests) == 12 == sum(each.usage.output_tokens for each in results) / 5


async def test_rows_that_queue_in_a_wide_map_get_no_head_start(
    standing_worker, client, models, home, id
):
    models.on("m", "said")
    wide = writer.map(concurrency=51)
    async with standing_worker([wide], id), connect(home=home, task_queue=id) as starter:
        handle = await starter.start(wide, [str(n) for n in range(102)])
        result = await handle.result()
    assert result.output == ["said"] * 102
    assert len(models.requests) == 102 == len(receipts(client, handle))  # and no trail


async def test_a_call_whose_activity_never_comes_is_stopped(
    worker_at, relay, client, models, id, monkeypatch
):
    monkeypatch.setattr("stretto.activities.runtime.deliveries._ORPHAN_CHECK", 0.1)
    models.on("m", Say("said", until=Gate()))
    async with worker_at("private", cut_off) as start:
        await start()
        [request] = await models.wait_for(models.calls, 60)
        await client.temporal.get_workflow_handle(id).terminate()
        relay.release()
        await models.wait_for(lambda: request.disconnected, 60)


async def test_no_call_starts_past_a_budget_or_an_approval(client, models, failure, eventually):
    models.on("m", "said")
    await failure(client.run(compose("p", writer, writer), "x", budget=Budget(tokens=15)))
    handle = await client.start(writer.using(approval=True), "x")
    await handle.deny((await eventually(handle.approvals))[0])
    await failure(handle.result())
    assert len(models.requests) == 1


async def test_an_activity_interceptor_comes_before_the_call(standing_worker, home, models, id):
    seen = []

    class Inbound(ActivityInboundInterceptor):
        async def execute_activity(self, input):
            if activity.info().activity_type == "stretto.model":
                await asyncio.sleep(0.2)
                seen.append(len(models.requests))
            return await super().execute_activity(input)

    class Guard(Interceptor):
        def intercept_activity(self, next):
            return Inbound(next)

    models.on("m", "said")
    async with (
        standing_worker([writer], id, interceptors=[Guard()]),
        connect(home=home, task_queue=id) as starter,
    ):
        await starter.run(writer, "x")
    assert seen == [0]


async def test_a_workers_own_limit_on_activities_holds(standing_worker, home, models, id):
    models.on("m", Say("said", delay=0.05))
    async with (
        standing_worker([writer], id, max_concurrent_activities=1),
        connect(home=home, task_queue=id) as starter,
    ):
        await starter.run(writer.map(), list("abc"))
    assert all(a.started_at + 0.04 < b.started_at for a, b in pairwise(models.requests))


def refund(order: int) -> str:
    """Refund an order."""
    hold_commits()
    acts.append(order)
    return "refunded"


def asks_for_a_refund(request):
    return "done" if request.tool_results else Use("refund", {"order": 7})


async def test_a_quick_tool_is_a_local_activity_that_all_readers_see(
    client, models, history, always_quick, id
):
    acts.clear()
    models.on("m", asks_for_a_refund)
    clerk = Agent("clerk", model="openai:m", tools=[refund])
    handle = await client.start(clerk, "x", id=id)
    await handle.result()
    assert scheduled(await history(id)) == ["stretto.model"] * 2
    told = [(e.type, e.path) async for e in handle.events() if e.path == "clerk/refund"]
    assert [type for type, _ in told] == [
        "step_started",
        "call_started",
        "call_finished",
        "step_finished",
    ]
    [call] = [each for each in await handle.calls() if each.kind == "function"]
    assert (call.path, call.status) == ("clerk/refund", "completed")
    assert not (await client.replay(id)).divergences
    assert {each.action for each in await client.plan_resume(id, clerk)} == {"reuse"}
    assert acts == [7]


async def test_a_tool_whose_task_was_never_committed_does_not_act_again_after_an_edit(
    worker_at, client, models, always_quick, id
):
    models.on("m", asks_for_a_refund)
    async with worker_at("private", Agent("clerk", model="openai:m", tools=[refund])) as start:
        await start()
        await models.wait_for(lambda: len(models.requests) == 2, 60)
        await client.temporal.get_workflow_handle(id).terminate()
    edited = Agent("clerk", model="openai:m", instructions="Be brief.", tools=[refund])
    assert (await client.resume(id, edited)).text == "done"
    assert acts == [7]


async def test_a_slow_function_becomes_an_ordinary_activity_and_runs_once(
    client, history, eventually, id
):
    runs, go = [], asyncio.Event()

    @step(read_only=True)
    async def slow(text):
        runs.append(activity.info().is_local)
        await go.wait()
        return text

    async def is_scheduled():
        return scheduled(await history(id))

    handle = await client.start(slow, "x", id=id)
    await eventually(is_scheduled)
    go.set()
    assert ((await handle.result()).output, runs) == ("x", [True])
    assert not (await client.replay(id)).divergences


@step(read_only=True)
async def look(_):
    return activity.info().is_local


@step
async def act(_):
    return activity.info().is_local


@flow
async def one_by_one(rows):
    return [(await look.run(row)).output for row in rows]


@flow
async def by_the_clock(_):
    return [(await look.run(each)).output for each in (str(workflow.now()), "later")]


@pytest.mark.parametrize(
    ("shape", "local"),
    [
        (look, True),
        (act, False),
        (pipeline("both").parallel([look, look]), [False, False]),
        (by_the_clock, [False, True]),
        (one_by_one, [True] * 8 + [False, True]),
    ],
    ids=["read-only", "an effect", "in parallel", "after an unrecorded clock", "many in a row"],
)
async def test_which_functions_are_local(client, history, always_quick, id, shape, local):
    assert (await client.run(shape, list(range(10)), id=id)).output == local
    await history(id)


async def test_a_worker_that_stops_hands_on_a_call_whose_activity_has_yet_to_come(
    standing_worker, relay, far, client, models, home, id
):
    models.on("m", Stall(), "said")
    blobs = client.connection.blobs
    plugin = StrettoPlugin([cut_off], settings=models.settings, blobs=blobs, dynamic=True)
    first = make_worker(far, plugin, id, graceful_shutdown_timeout=timedelta(hours=1))
    async with connect(home=home, task_queue=id) as starter:
        async with first:
            handle = await starter.start(cut_off, "x")
            await models.wait_for(models.calls, 60)
            plugin.services.get(Deliveries).hand_back()  # as a second signal does
            relay.release()
        async with standing_worker([cut_off], id):
            assert (await handle.result()).text == "said"
