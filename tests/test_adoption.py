"""Stretto inside an application that already has Temporal workflows, or another agent library.

Temporal's sandbox imports `adopting_app` again for each run, which a test module can't be.
"""

import asyncio
import importlib
import zlib
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleSpec,
    WorkflowFailureError,
)
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.worker import Replayer, Worker

from stretto import (
    Agent,
    Budget,
    DefinitionError,
    Meter,
    Price,
    StrettoPlugin,
    compose,
    connect,
    flow,
    step,
)
from stretto.testing import Fail, Say, Stall
from stretto.workers.local_server.server import server_status


class Scrambling(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"scrambled"}, data=zlib.compress(data, 0)[::-1])
            for data in (payload.SerializeToString() for payload in payloads)
        ]

    async def decode(self, payloads):
        return [Payload.FromString(zlib.decompress(payload.data[::-1])) for payload in payloads]


CONVERTERS = {
    "default": DataConverter.default,
    "pydantic": pydantic_data_converter,
    "codec": DataConverter(payload_codec=Scrambling()),
}


@pytest.fixture
def app(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("adopting_app")


@pytest.fixture
def own_worker(app, home, models, id):
    """The application's client, with its worker running on the queue `id`."""

    @asynccontextmanager
    async def serve(converter=DataConverter.default, **options):
        server = server_status(home)
        plugin = StrettoPlugin(settings=models.settings, blobs=home / "store")
        temporal = await Client.connect(
            server.address, namespace=server.namespace, data_converter=converter, plugins=[plugin]
        )
        async with Worker(
            temporal, task_queue=id, workflows=app.WORKFLOWS, activities=[app.store], **options
        ):
            yield temporal

    return serve


@pytest.fixture
def start(id):
    return lambda temporal, workflow, argument: temporal.start_workflow(
        workflow.run, argument, id=id, task_queue=id, execution_timeout=timedelta(seconds=30)
    )


@pytest.mark.parametrize("converter", CONVERTERS.values(), ids=CONVERTERS)
async def test_a_step_runs_in_the_applications_sandboxed_workflow(
    app, own_worker, start, models, home, converter
):
    models.on("judge", {"score": 4})
    async with own_worker(converter, max_cached_workflows=0) as temporal:
        handle = await start(temporal, app.Review, app.Post("  Durability  "))
        assert await handle.result() == "stored: 4 stars for 15 tokens"
        history = await handle.fetch_history()
    assert [call.prompt for call in models.calls()] == ["Durability"]
    plugins = [StrettoPlugin(blobs=home / "store")]
    replayer = Replayer(workflows=app.WORKFLOWS, data_converter=converter, plugins=plugins)
    await replayer.replay_workflow(history)


@pytest.mark.parametrize("converter", CONVERTERS.values(), ids=CONVERTERS)
async def test_the_workflow_can_catch_a_failure(app, own_worker, start, models, converter):
    models.on("judge", Fail(401))
    async with own_worker(converter) as temporal:
        assert await (await start(temporal, app.Careful, "A post")).result() == "auth at rate/judge"


async def test_steps_from_one_factory_stay_apart_in_the_sandbox(app, own_worker, start):
    async with own_worker() as temporal:
        assert await (await start(temporal, app.Twins, "")).result() == ["second", "first"]


@pytest.mark.parametrize("cached", [0, 10])
async def test_each_workflow_runs_the_functions_that_it_made(app, own_worker, id, cached):
    async with own_worker(max_cached_workflows=cached) as temporal:
        for name in ("Alice", "Bob"):
            letters = await temporal.execute_workflow(
                app.Letter.run, name, id=f"{id}-{name}", task_queue=id
            )
            assert letters == [f"Dear {name}", name, name, name, name, name.upper()]


async def test_an_uncaught_failure_fails_the_workflow(app, own_worker, start, models):
    models.on("judge", Fail(401))
    async with own_worker() as temporal:
        with pytest.raises(WorkflowFailureError) as raised:
            await (await start(temporal, app.Review, app.Post("A post"))).result()
    assert raised.value.cause.type == "RunFailed"
    assert "failed at rate/judge" in raised.value.cause.message


async def test_cancelling_the_workflow_stops_the_model_call(app, own_worker, start, models):
    models.on("judge", Stall())
    async with own_worker() as temporal:
        handle = await start(temporal, app.Review, app.Post("A post"))
        await models.wait_for(models.calls)
        await handle.cancel()
        with pytest.raises(WorkflowFailureError):
            await handle.result()
        assert (await handle.describe()).status.name == "CANCELED"
        await models.wait_for(lambda: models.calls()[0].disconnected)


async def test_a_bug_in_the_applications_workflow_still_waits_for_a_fix(
    app, own_worker, start, eventually
):
    async with own_worker() as temporal:
        handle = await start(temporal, app.Buggy, "")

        async def task_failed():
            events = (await handle.fetch_history()).events
            return any(e.HasField("workflow_task_failed_event_attributes") for e in events)

        await eventually(task_failed)
        assert (await handle.describe()).status.name == "RUNNING"
        await handle.terminate()


@pytest.mark.parametrize("name", ["default", "codec"])
async def test_the_applications_large_payloads_stay_readable_without_stretto(
    app, own_worker, start, id, name
):
    text = "x" * 400_000
    async with own_worker(CONVERTERS[name]) as temporal:
        await (await start(temporal, app.Plain, text)).result()
    plain = Client(**temporal.config() | {"plugins": []})
    assert await plain.get_workflow_handle(id).result() == f"stored: {text}"


async def test_a_codec_covers_a_runs_history_and_its_large_values_stay_out(
    app, own_worker, start, models, id
):
    models.on("judge", {"score": 4})
    async with own_worker(CONVERTERS["codec"]) as temporal:
        await (await start(temporal, app.Review, app.Post("confidential " * 5000))).result()
        history = await temporal.get_workflow_handle(f"{id}-rating").fetch_history()
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert b"confidential" not in stored
    assert len(stored) < 30_000


async def test_a_client_without_the_codec_is_told_so(app, own_worker, start, models, id, client):
    models.on("judge", {"score": 4})
    async with own_worker(CONVERTERS["codec"]) as temporal:
        await (await start(temporal, app.Review, app.Post("A post"))).result()
    with pytest.raises(DefinitionError, match="payload codec"):
        await client.resume(f"{id}-rating")


@pytest.mark.parametrize("converter", CONVERTERS.values(), ids=CONVERTERS)
async def test_connect_takes_the_applications_client_and_resumes_its_steps(
    app, own_worker, start, models, home, id, converter
):
    models.on("judge", Fail(401), {"score": 4})
    async with own_worker(converter) as temporal:
        with pytest.raises(WorkflowFailureError):
            await (await start(temporal, app.Review, app.Post("A post"))).result()
    async with connect(temporal=temporal, home=home, settings=models.settings) as client:
        result = await client.resume(f"{id}-rating", app.rate)
        events = [event async for event in client.handle(result.id).events()]
    assert result.output == app.Rating(score=4)
    assert [stage.resumed for stage in result.stages] == [True, False]
    assert events[-1].status == "completed"


async def test_a_schedule_starts_a_step_by_its_name(
    client, standing_worker, models, id, eventually
):
    models.on("digest", lambda request: f"Digest of {request.prompt}")
    async with standing_worker([Agent("digest", model="openai:digest")]) as queue:
        order = {"step": "digest", "input": "yesterday", "budget": {"tokens": 1000}}
        action = ScheduleActionStartWorkflow("stretto.run", order, id=id, task_queue=queue)
        nightly = Schedule(action, ScheduleSpec(cron_expressions=["0 2 * * *"]))
        schedule = await client.temporal.create_schedule(id, nightly)
        await schedule.trigger()

        async def started():
            return (await schedule.describe()).info.recent_actions

        result = await client.handle((await eventually(started))[0].action.workflow_id).result()
        await schedule.delete()
    assert result.text == "Digest of yesterday"


@pytest.mark.slow
async def test_a_pydantic_ai_agent_is_a_step_whose_cost_counts(home, models, id, failure):
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{models.url}/v1", api_key="none")
    theirs = pydantic_ai.Agent(OpenAIChatModel("theirs", provider=provider))

    @step
    async def ask(question: str, meter: Meter) -> str:
        usage = pydantic_ai.RunUsage()
        try:
            return (await theirs.run(question, usage=usage)).output
        finally:
            meter.add("openai:theirs", usage.input_tokens, usage.output_tokens)

    models.on("theirs", Say("Paris", usage=(1000, 500))).on("ours", Fail(401), "Done")
    both = compose("both", ask, Agent("ours", model="openai:ours"))
    prices = {"openai:theirs": Price(input=1, output=2), "openai:ours": Price(input=0, output=0)}
    settings = models.settings.model_copy(update={"prices": prices})
    async with connect(home=home, settings=settings) as client:
        await failure(client.run(both, "The capital of France?", id=id))
        result = await client.resume(id, both)
    assert result.usage.cost_usd == pytest.approx(0.002)
    assert (len(models.calls("theirs")), models.calls("ours")[-1].prompt) == (1, "Paris")


async def test_a_used_up_budget_stops_metered_functions_but_not_free_ones(client, failure):
    made = []

    @step
    def paid(text: str, meter: Meter) -> str:
        made.append("paid")
        meter.add("search", cost_usd=0.6)
        return text

    @step
    def free(text: str) -> str:
        made.append("free")
        return text

    result = await failure(client.run(compose("all", paid, paid, free, paid), "x", budget=1))
    assert (result.error.kind, result.usage.cost_usd) == ("budget", pytest.approx(1.2))
    assert made == ["paid", "paid", "free"]


async def test_what_a_function_reported_before_it_failed_counts(client, failure):
    @step(retries=5)
    def flaky(meter: Meter) -> None:
        meter.add("openai:gpt-5-mini", 600, 400)
        raise ValueError("bad answer")

    result = await failure(client.run(flaky, budget=Budget(tokens=1500)))
    assert (result.error.kind, result.usage.input_tokens) == ("budget", 1200)
    assert result.usage.cost_usd > 0


async def test_an_unpriced_model_is_no_way_around_a_budget(client, failure):
    @step
    def paid(text: str, meter: Meter) -> str:
        meter.add("somewhere:unlisted", 10, 5)
        return text

    assert (await client.run(compose("twice", paid, paid), "x")).usage.cost_usd is None
    result = await failure(client.run(compose("twice", paid, paid), "x", budget=1))
    assert (result.error.kind, len(result.stages)) == ("config", 1)
    assert '[prices."somewhere:unlisted"]' in result.error.message


async def test_a_cancelled_function_is_charged_what_it_reported(client, failure):
    reported = asyncio.Event()

    @step
    async def slow(meter: Meter) -> None:
        meter.add("search", cost_usd=0.25)
        reported.set()
        await asyncio.Event().wait()

    handle = await client.start(slow)
    await reported.wait()
    await handle.cancel()
    assert (await failure(handle.result())).usage.cost_usd == 0.25


def test_a_meter_refuses_nonsense_and_flows():
    with pytest.raises(DefinitionError, match="input_tokens"):
        Meter().add("openai:gpt-5-mini", -1)

    async def plan(meter: Meter) -> None: ...

    with pytest.raises(DefinitionError, match="takes a Meter"):
        flow(plan)
