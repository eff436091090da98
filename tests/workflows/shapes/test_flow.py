import asyncio
import threading
import time

import pytest

from stretto import (
    Agent,
    Context,
    File,
    Input,
    RunFailed,
    TransientError,
    flow,
    pipeline,
    saved,
    step,
)
from stretto.testing import Fail, Stall, Use

researcher = Agent("researcher", model="openai:researcher")
synthesiser = Agent("synthesiser", model="openai:synthesiser")


async def test_a_flow_fans_out_and_in_with_files_under_distinct_paths(client, models, history):
    def research(request):
        if request.tool_results:
            return "written"
        return Use("write_file", {"path": "report.md", "content": f"facts of {request.prompt}"})

    models.on("researcher", research).on("synthesiser", "global")
    writing = researcher.using(outputs=["report.md"])

    @flow
    async def regional(regions: list[str]) -> str:
        found = await asyncio.gather(*(writing.run(region) for region in regions))
        files = {
            f"{r}/{f.path}": f for r, each in zip(regions, found, strict=True) for f in each.files
        }
        return (await synthesiser.run(Input("Compare.", data=regions, files=files))).text

    result = await client.run(regional, ["EU", "US"])
    prompt = models.calls("synthesiser")[0].prompt
    assert result.output == "global"
    assert all(
        part in prompt for part in ("EU/report.md", "facts of EU", "US/report.md", "facts of US")
    )
    await history(result.id)


async def test_settled_results_keep_the_successes(client, models):
    models.on("researcher", lambda request: Fail(400) if request.prompt == "US" else request.prompt)

    @flow
    async def settled(regions: list[str]) -> list[str]:
        ends = await asyncio.gather(*map(researcher.run, regions), return_exceptions=True)
        return [end.error.kind if isinstance(end, RunFailed) else end.text for end in ends]

    assert (await client.run(settled, ["EU", "US", "APAC"])).output == ["EU", "bad_request", "APAC"]


async def test_a_flow_that_ends_stops_the_steps_it_left_running(client, models):
    models.on("researcher", Stall()).on("synthesiser", Fail(400, delay=0.05))
    seen = []

    @flow
    async def careless(_):
        try:
            await asyncio.gather(researcher.run("a"), synthesiser.run("b"))
        except RunFailed:
            return "gave up"

    @step
    async def afterwards(text):
        seen.append(await models.wait_for(lambda: models.calls("researcher")[0].disconnected))

    await client.run(pipeline("p").step(careless).step(afterwards))
    assert seen == [True]


async def test_an_exception_in_a_flow_fails_the_run_and_names_its_line(client, failure):
    @flow
    async def broken(given):
        return given["missing"]

    error = (await failure(client.run(broken, {}))).error
    assert error.step == "broken"
    assert error.message.startswith("KeyError: 'missing' (test_flow.py:")


async def test_a_flow_that_runs_itself_for_ever_is_stopped(client, failure):
    @flow
    async def again(n):
        return await again.run(n)

    assert (await failure(client.run(again, 0))).error.kind == "depth"


@pytest.mark.slow
async def test_a_flow_that_blocks_its_worker_ends_in_an_error(client, failure):
    @flow
    async def blocking(_):
        time.sleep(2.5)

    error = (await failure(client.run(blocking))).error
    assert "deadlock" in error.message.lower()


async def test_a_step_that_runs_a_step_is_pointed_to_flows(client, failure):
    @step
    async def nested(text):
        return await researcher.run(text)

    assert "@flow" in (await failure(client.run(nested, "x"))).error.message


async def test_a_predicate_that_raises_fails_the_run_naming_it(client, failure):
    routed = pipeline("p").branch(lambda ticket: ticket["category"], {"a": str.upper})
    error = (await failure(client.run(routed, {}))).error
    assert error.step == "p/select"
    assert "KeyError: 'category'" in error.message


@pytest.mark.parametrize("result", [object, lambda: exit(3)])
async def test_a_step_whose_result_cant_travel_fails_once_naming_it(client, failure, result):
    calls = []

    @step
    def odd(_):
        calls.append(1)
        return result()

    assert (await failure(client.run(odd))).error.step == "odd"
    assert calls == [1]


async def test_a_function_is_retried_only_if_it_opts_in_and_keeps_its_key(client, failure):
    keys = []

    @step
    def flaky(text: str, ctx: Context):
        keys.append(ctx.idempotency_key)
        if ctx.attempt < 3:
            raise TransientError("busy")
        return [ctx.values, ctx.run_id, 0 < ctx.seconds_left <= 60]

    assert (await failure(client.run(flaky, "x"))).error.transient
    result = await client.run(flaky.using(retries=2, timeout=60), "x", context={"user": 7})
    assert result.output == [{"user": 7}, result.id, True]
    assert len(keys) == 4 and len(set(keys[1:])) == 1 and keys[0] != keys[1]


async def test_a_timeout_ends_a_function_and_tells_it(client, failure):
    told = threading.Event()

    @step(timeout=0.05)
    def stuck(ctx: Context):
        ctx.cancelled.wait(30) and told.set()

    assert (await failure(client.run(stuck))).error.kind == "timeout"
    assert await asyncio.to_thread(told.wait, 10)


async def test_a_timeout_on_a_shape_cancels_its_calls(client, models, failure):
    models.on("researcher", Stall())
    slow = pipeline("p", timeout=0.3).step(researcher)
    error = (await failure(client.run(slow, "x"))).error
    assert (error.kind, error.step) == ("timeout", "p")
    await models.wait_for(lambda: models.requests[0].disconnected)


@pytest.mark.parametrize("seconds", [0, pytest.param(30, marks=pytest.mark.slow)])
async def test_a_blocking_function_holds_up_no_other_call_and_runs_once(client, models, seconds):
    models.on("researcher", "quick")
    release, calls = threading.Event(), []

    @step
    def blocking(_):
        calls.append(1)
        time.sleep(seconds)
        return release.wait(60)

    handle = await client.start(blocking)
    assert (await client.run(researcher, "x")).text == "quick"
    release.set()
    assert ((await handle.result()).output, calls) == (True, [1])


async def test_closures_over_different_objects_are_not_mixed_up(client):
    class Shop:
        def __init__(self, name):
            self.name = name

    def lookup(shop):
        return step(name="lookup")(lambda _: shop.name)

    both = pipeline("p").parallel([lookup(Shop("north")), lookup(Shop("south"))])
    assert (await client.run(both)).output == ["north", "south"]


async def test_five_megabytes_pass_through_intact_and_stay_out_of_history(client, models, history):
    big = "αβγ" * 850_000
    models.on("researcher", lambda request: request.prompt[::-1])

    @step
    def attach(text: str):
        return Input(text, files=[File.from_text("big.txt", text)])

    result = await client.run(pipeline("p").step(researcher).step(attach), big)
    assert result.output == result.files[0].read_text() == big[::-1]
    assert sum(event.ByteSize() for event in await history(result.id)) < 20_000


async def test_a_saved_step_runs_on_its_own_worker_beside_local_ones(
    client, models, standing_worker
):
    models.on("researcher", "evidence")
    async with standing_worker([researcher]) as queue:
        mixed = pipeline("p").step(saved("researcher", task_queue=queue)).step(lambda t: t.upper())
        result = await client.run(mixed, "x")
    assert (result.output, result.usage.output_tokens) == ("EVIDENCE", 5)
