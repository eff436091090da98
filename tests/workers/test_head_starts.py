"""Calls that start before Temporal has committed the workflow task which asks for them."""

import asyncio
import contextlib
from contextlib import asynccontextmanager

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker

from stretto import Agent, Budget, StrettoPlugin, compose, connect, flow, pipeline, step
from stretto.testing import Gate, Say, Use
from stretto.workers.worker import make_worker


class Line:
    """A relay to Temporal. While it is `held`, nothing that its client sends arrives."""

    held = armed = False

    def __init__(self):
        self.acts = []

    def hold_once(self):
        self.held, self.armed = self.held or self.armed, False

    async def carry(self, source, sink, upward):
        with contextlib.suppress(ConnectionError), contextlib.closing(sink):
            while data := await source.read(2**16):
                while upward and self.held:
                    await asyncio.sleep(0.01)
                sink.write(data)


line = Line()
writer = Agent("writer", model="openai:m")


@pytest.fixture
async def far(client):
    """A Temporal client at the end of `line`."""
    line.__init__()
    line.held, line.armed, relays = False, True, []
    host, port = client.temporal.service_client.config.target_host.rsplit(":", 1)

    async def relay(reader, sink):
        source, upward = await asyncio.open_connection(host, int(port))
        both = line.carry(reader, upward, True), line.carry(source, sink, False)
        relays.extend(map(asyncio.create_task, both))

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    yield await Client.connect(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
    server.close()
    for task in relays:
        task.cancel()


@pytest.fixture
def worker_at(far, client, models, id):
    """`async with worker_at(kind, step) as start:` serves the step from the end of the line."""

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
            stack.callback(setattr, line, "held", False)
            yield lambda **more: starter.start(step, "x", id=id, **more)

    return serve


@pytest.fixture
def always_quick(monkeypatch):
    """However loaded the machine is."""
    monkeypatch.setattr("stretto.activities.runtime.deliveries._QUICK", 30)


@flow
async def cut_off(text):
    line.hold_once()
    return (await writer.run(text)).text


def scheduled(events):
    found = (event.activity_task_scheduled_event_attributes for event in events)
    return [each.activity_type.name for each in found if each.activity_type.name]


def receipts(client):
    return {key for key in client.connection.blobs.store.list("receipts") if "." not in key}


@pytest.mark.parametrize("kind", ["private", "standing", "own"])
async def test_a_model_is_asked_before_the_commit_and_its_activity_joins_the_call(
    worker_at, models, history, id, kind
):
    models.on("m", "said")
    async with worker_at(kind, cut_off) as start:
        handle = await start()
        await models.wait_for(models.calls, 60)
        assert line.held
        line.held = False
        result = await handle.result()
    assert (result.text, result.usage.output_tokens, len(models.requests)) == ("said", 5, 1)
    assert scheduled(await history(id)) == ["stretto.model"]


@pytest.mark.parametrize("edited", [False, True])
async def test_a_resume_reuses_or_charges_a_call_that_never_reached_history(
    worker_at, client, models, eventually, id, edited
):
    models.on("*", "said")
    before = receipts(client)

    async def has_receipt():
        return len(receipts(client) - before) == 2  # with its trail

    async with worker_at("private", cut_off) as start:
        await start()
        await eventually(has_receipt)
        await client.temporal.get_workflow_handle(id).terminate()
    result = await client.resume(id, cut_off, model="openai:other" if edited else None)
    assert len(models.requests) == 1 + edited
    assert result.usage.output_tokens == 5 * len(models.requests)


async def test_another_worker_takes_a_task_that_timed_out_and_waits_for_its_call(
    worker_at, standing_worker, client, models, eventually, id
):
    models.on("m", Say("said", until=(gate := Gate())))

    async def is_delivered():
        run = await client.temporal.get_workflow_handle(id).describe()
        return any(each.last_worker_identity for each in run.raw_description.pending_activities)

    async with worker_at("standing", cut_off) as start:
        handle = await start()
        await models.wait_for(models.calls, 60)
        async with standing_worker([cut_off], id):
            await eventually(is_delivered)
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
    wide, before = writer.map(concurrency=51), receipts(client)
    async with standing_worker([wide], id), connect(home=home, task_queue=id) as starter:
        result = await starter.run(wide, [str(n) for n in range(102)])
    assert result.output == ["said"] * 102
    assert len(models.requests) == 102 == len(receipts(client) - before)  # and no trail


async def test_a_call_whose_activity_never_comes_is_stopped(
    worker_at, client, models, id, monkeypatch
):
    monkeypatch.setattr("stretto.activities.runtime.deliveries._ORPHAN_CHECK", 0.1)
    models.on("m", Say("said", until=Gate()))
    async with worker_at("private", cut_off) as start:
        await start()
        [request] = await models.wait_for(models.calls, 60)
        await client.temporal.get_workflow_handle(id).terminate()
        line.held = False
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


def refund(order: int) -> str:
    """Refund an order."""
    line.hold_once()
    line.acts.append(order)
    return "refunded"


def asks_for_a_refund(request):
    return "done" if request.tool_results else Use("refund", {"order": 7})


async def test_a_quick_tool_is_a_local_activity_that_all_readers_see(
    client, models, history, always_quick, id
):
    line.acts.clear()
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
    assert not (await client.replay(id)).divergences
    assert {each.action for each in await client.plan_resume(id, clerk)} == {"reuse"}
    assert line.acts == [7]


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
    assert line.acts == [7]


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
