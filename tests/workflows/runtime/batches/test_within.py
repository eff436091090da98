"""`within=`: model calls go through the providers' batch APIs while there is time."""

import asyncio
import base64
from collections import Counter
from datetime import timedelta

import pytest
from aiohttp import web

from stretto import Agent, DefinitionError, RunFailed, UsageError, connect, pipeline, race, step
from stretto.core.data.settings import Provider
from stretto.testing import Fail, Gate, Sandbox, Say, Stall, Use
from stretto.workflows.runtime.resume import rollover

GPT, CLAUDE = "openai:gpt-6-luna", "anthropic:claude-haiku-4-5"
both = pytest.mark.parametrize("model", [GPT, CLAUDE])
ROWS = ["a", "b", "c"]


def shout(request):
    return request.prompt.upper()


def agent(model=GPT, name="writer", **options):
    return Agent(name, model=model, **options)


def sizes(models):
    return [len(batch.bodies) for batch in models.batches]


def direct(models):
    return sorted(request.prompt for request in models.requests if not request.batched)


def left_at_provider(models):
    kept = [batch for batch in models.batches if batch.id.startswith("msg") and not batch.deleted]
    return [*models.batches.files, *kept]


def answered(models, count):
    return models.wait_for(lambda: models.batches and len(models.batches[-1].results) == count, 60)


@pytest.mark.parametrize("model", [GPT, "openai-responses:gpt-6-luna", CLAUDE])
async def test_each_stage_is_one_batch_at_half_price(client, models, history, id, model):
    models.on("*", lambda request: f"{request.prompt}\u2028{request.instructions}")
    stages = pipeline("two").step(agent(model, "x", instructions="1"))
    rows = stages.step(agent(model, "y", instructions="2")).map(concurrency=2)
    full = await client.run(rows, ROWS)
    half = await client.run(rows, ROWS, within="6h", id=id)
    assert half.output == full.output == [f"{row}\u20281\u20282" for row in ROWS]
    assert sizes(models) == [3, 3]
    assert half.usage.cost_usd == pytest.approx(full.usage.cost_usd / 2)
    assert half.usage.saved_by_batch_usd == pytest.approx(half.usage.cost_usd)
    assert half.usage.cost_usd + full.usage.cost_usd == pytest.approx(models.bill)
    assert left_at_provider(models) == []
    await history(id)


async def test_the_shards_of_a_wide_map_share_a_batch_and_their_concurrency(client, models):
    models.on("*", shout)
    running = Counter()

    @step
    async def save(text: str) -> str:
        running["now"] += 1
        running["most"] = max(running["most"], running["now"])
        await asyncio.sleep(0.01)
        running["now"] -= 1
        return text

    rows = [f"row {number}" for number in range(260)]
    each = pipeline("one").step(agent()).step(save)
    result = await client.run(each.map(concurrency=7, within=timedelta(days=1)), rows)
    assert result.output == [row.upper() for row in rows]
    assert (sizes(models), direct(models)) == ([260], [])
    assert running["most"] <= 7


async def test_tool_loops_and_delegates_go_turn_by_turn(client, models, history, id):
    def lead(request):
        return request.tool_results[0] if request.tool_results else Use("expert", {"input": "x"})

    models.on("claude-haiku-4-5", lead).on("gpt-6-luna", "found")
    leader = agent(CLAUDE, "lead", tools=[agent(GPT, "expert")])
    result = await client.run(leader.map(concurrency=1), ROWS, within="6h", id=id)
    assert ["found" in output for output in result.output] == [True] * 3
    assert (sizes(models), direct(models)) == ([3, 3, 3], [])
    await history(id)


@both
async def test_a_single_error_is_retried_in_the_next_batch(client, models, model):
    models.on("*", shout).on("*", Fail(500), "B", prompt="b").on("*", Fail(400, "no"), prompt="c")
    result = await client.run(agent(model).map(on_error="collect"), ROWS, within="6h")
    assert [row.output or row.error.kind for row in result.output] == ["A", "B", "bad_request"]
    assert (sizes(models), direct(models)) == ([3, 1], ["c"])
    assert result.usage.cost_usd == pytest.approx(models.bill)


async def test_a_cut_off_answer_is_counted_and_a_resume_asks_anew(client, models, failure, id):
    models.on("*", Say("half", finish="length"), "whole")
    assert (await failure(client.run(agent(), "a", within="6h", id=id))).error.kind == "truncated"
    result = await client.run(agent(), "a", id=id)
    assert (result.output, sizes(models)) == ("whole", [1, 1])
    assert result.usage.cost_usd == pytest.approx(models.bill)


async def test_raising_max_tokens_asks_again_only_what_was_cut_off(client, models, failure, id):
    def answer(request):
        cut_off = request.prompt in "ac" and request.body["max_tokens"] == 10
        return Say("half", finish="length") if cut_off else shout(request)

    def rows(most):
        return agent(CLAUDE, max_tokens=most).map(concurrency=1)

    models.on("*", answer)
    first = await failure(client.run(rows(10), [*"abcdefgh"], within="6h", id=id))
    assert first.error.kind == "truncated"
    result = await client.resume(id, rows(100))
    assert (result.output, sizes(models), direct(models)) == ([*"ABCDEFGH"], [8, 2], [])
    assert result.usage.cost_usd == pytest.approx(models.bill)


async def test_an_answer_to_other_instructions_is_not_served(client, models, failure, id):
    gate = Gate()
    models.on("*", lambda request: Say(request.instructions, until=gate)).batches.slow_cancel = True
    handle = await client.start(agent(instructions="old"), "a", within="6h", id=id)
    await models.wait_for(lambda: models.batches and models.batches[0].polls, 60)
    await handle.cancel()
    await models.wait_for(lambda: models.batches[0].status == "cancelling", 60)
    gate.open()
    await failure(handle.result())
    result = await client.resume(id, agent(instructions="new"))
    assert (result.output, sizes(models)) == ("new", [1, 1])
    assert result.usage.cost_usd == pytest.approx(models.bill)


@both
async def test_half_a_character_in_one_answer_holds_up_no_batch(client, models, model):
    models.on("*", shout).on("*", "B\ud83d", prompt="b")
    result = await client.run(agent(model).map(), ROWS, within="6h")
    assert (result.output, sizes(models), direct(models)) == (["A", "B\ufffd", "C"], [3], [])


@pytest.mark.parametrize("status", [401, 404])
async def test_a_look_that_is_refused_once_gives_up_no_batch(client, models, monkeypatch, status):
    serve, refusals = models.batches.serve, [web.Response(status=status)]

    async def faltering(http, answering):
        look = "/batches/" in http.path and refusals
        return refusals.pop() if look else await serve(http, answering)

    monkeypatch.setattr(models.batches, "serve", faltering)
    models.on("*", shout)
    assert (await client.run(agent(), "a", within="6h")).output == "A"
    assert (refusals, len(models.requests), left_at_provider(models)) == ([], 1, [])


async def test_a_batch_that_is_gone_is_submitted_again(client, models):
    async def lose(batch):
        models.batches.on_create, batch.deleted = None, True

    models.on("*", shout).batches.on_create = lose
    assert (await client.run(agent(CLAUDE), "a", within="6h")).output == "A"
    assert (sizes(models), direct(models)) == ([1, 1], [])


async def test_a_fresh_history_keeps_the_deadline_and_repeats_nothing(
    client, models, monkeypatch, history, id
):
    noted = []

    def note(number: int) -> str:
        noted.append(number)
        return "noted"

    monkeypatch.setattr(rollover, "MAX_EVENTS", 60)
    models.on("*", *(Use("note", {"number": number}) for number in range(2)), "Done")
    result = await client.run(agent(CLAUDE, tools=[note]), "Go", within="6h", id=id)
    assert (result.output, noted, sizes(models), direct(models)) == ("Done", [0, 1], [1] * 3, [])
    assert result.usage.cost_usd == pytest.approx(models.bill)
    started = (await history(id))[0].workflow_execution_started_event_attributes
    assert started.continued_execution_run_id


async def test_each_run_submits_with_its_own_key_and_stores_none(home, models, tmp_path):
    def key(ctx):
        return f"sk-0123456789abcdef-{ctx.values['user']}"

    providers = {"own": Provider(base_url=f"{models.url}/v1", api_key=key)}
    settings = models.settings.model_copy(update={"providers": providers})
    models.on("*", lambda request: request.headers["authorization"])
    async with connect(home=home, settings=settings, blobs=tmp_path) as client:
        runs = (client.run(agent("own:m"), n, within="6h", context={"user": n}) for n in "ab")
        assert [run.output for run in await asyncio.gather(*runs)] == ["Bearer [secret]"] * 2
    assert all(r.batched and r.headers["authorization"][-1] == r.prompt for r in models.requests)
    assert not any(b"sk-0123" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


async def test_what_waits_for_a_batch_is_encrypted(home, models, monkeypatch, tmp_path):
    def telling():
        files = [path for path in tmp_path.rglob("*.json") if "batches" in path.parts]
        assert files
        return [path for path in files if b"xylophone" in path.read_bytes()]

    monkeypatch.setenv("STRETTO_ENCRYPTION_KEY", base64.b64encode(bytes(range(32))).decode())
    models.on("*", Say("xylophone", until=(gate := Gate())))
    async with connect(home=home, settings=models.settings, blobs=tmp_path) as client:
        handle = await client.start(agent(), "xylophone", within="6h")
        await models.wait_for(lambda: models.batches and models.batches[0].polls, 60)
        assert not telling()
        gate.open()
        assert (await handle.result()).output == "xylophone"
    assert not telling() and not direct(models)


@both
async def test_only_what_has_expired_is_submitted_again(client, models, model):
    models.on("*", shout).on("*", Stall(), "B", prompt="b")
    handle = await client.start(agent(model).map(), ROWS, within="3d")
    await answered(models, 2)
    models.batches[0].end("expired")
    assert (await handle.result()).output == ["A", "B", "C"]
    assert (sizes(models), direct(models), left_at_provider(models)) == ([3, 1], [], [])


@both
@pytest.mark.parametrize("status", [400, 404])
async def test_a_refused_batch_is_asked_directly(client, models, model, status, caplog):
    models.on("*", shout).batches.refusal = Fail(status, "not here")
    assert (await client.run(agent(model).map(), ROWS, within="6h")).output == ["A", "B", "C"]
    assert (direct(models), left_at_provider(models)) == (ROWS, [])
    assert "at full price: its batch failed with 'not here'" in caplog.text


async def test_a_batch_that_fails_its_validation_is_asked_directly(client, models, caplog):
    models.on("*", lambda request: Stall() if request.batched else shout(request))
    handle = await client.start(agent().map(), ROWS, within="6h")
    (await models.wait_for(lambda: models.batches, 60))[0].end("failed")
    assert (await handle.result()).output == ["A", "B", "C"]
    assert (sizes(models), left_at_provider(models)) == ([3], [])
    assert "Enqueued token limit" in caplog.text


@both
async def test_a_batch_whose_confirmation_is_lost_is_found_in_the_list(client, models, model):
    async def lose(batch):
        return Fail(502)

    models.on("*", shout).batches.on_create = lose
    assert (await client.run(agent(model).map(), ROWS, within="6h")).output == ["A", "B", "C"]
    assert (sizes(models), direct(models), left_at_provider(models)) == ([3], [], [])


@both
async def test_cancelling_cancels_the_batch_and_keeps_its_answers(client, models, model, id):
    models.on("*", shout).on("*", Stall(), "B", prompt="b")
    rows = agent(model).map()
    handle = await client.start(rows, ROWS, within="6h", id=id)
    await answered(models, 2)
    await handle.cancel()
    with pytest.raises(RunFailed) as stopped:
        await handle.result()
    assert models.batches[0].status in ("cancelling", "cancelled")
    assert stopped.value.result.usage.cost_usd == pytest.approx(models.bill) or (
        stopped.value.result.usage.estimated  # on a slow machine, the resume collects them
    )
    result = await client.run(rows, ROWS, id=id)
    assert result.output == ["A", "B", "C"]
    assert (sizes(models), direct(models), left_at_provider(models)) == ([3, 1], [], [])
    assert result.usage.cost_usd == pytest.approx(models.bill)


async def test_the_shards_of_a_cancelled_map_ask_nothing_directly(client, models, failure):
    models.on("*", Stall())
    handle = await client.start(agent().map(concurrency=60), [*map(str, range(60))], within="6h")
    await models.wait_for(lambda: models.batches and models.batches[0].polls, 60)
    await handle.cancel()
    assert (await failure(handle.result())).status == "cancelled"
    assert (sizes(models), direct(models)) == ([60], [])


async def test_a_cancel_that_crosses_a_completion_loses_nothing(client, models, failure, id):
    gate = Gate()
    models.on("*", Say("done", until=gate)).batches.slow_cancel = True
    handle = await client.start(agent(), "a", within="6h", id=id)
    await models.wait_for(lambda: models.batches and models.batches[0].polls, 60)
    await handle.cancel()
    await models.wait_for(lambda: models.batches[0].status == "cancelling", 60)
    gate.open()
    await failure(handle.result())
    result = await client.run(agent(), "a", id=id)
    assert (result.output, len(models.requests)) == ("done", 1)
    assert result.usage.cost_usd == pytest.approx(models.bill)


async def test_a_waiting_call_holds_no_activity(client, models, eventually):
    gate = Gate()
    models.on("*", Say("done", until=gate))
    handle = await client.start(agent().map(concurrency=1), ROWS, within="6h")
    await models.wait_for(lambda: models.batches and models.batches[0].polls, 60)
    run = await client.temporal.get_workflow_handle(handle.id).describe()
    pending = [each.activity_type.name for each in run.raw_description.pending_activities]
    assert pending == ["stretto.batch"]
    assert (await run.memo_value("stretto.batched"))["rows"] == 3
    gate.open()
    assert (await handle.result()).output == ["done"] * 3


async def test_races_short_timeouts_and_short_deadlines_go_directly(client, models):
    models.on("*", "ok")
    steps = pipeline("mixed").step(race("quick", [agent(name="a")])).step(agent(timeout=600))
    await client.run(steps.step(agent(name="patient", timeout=86_400)), "x", within="6h")
    await client.run(agent(), "x", within=59)
    assert [request.batched for request in models.requests] == [False, False, True, False]


async def test_a_budget_reserves_for_what_is_submitted(client, models, failure):
    models.on("*", Say("ok", usage=(10, 1000)))
    rows = agent(CLAUDE, max_tokens=1000).map()
    result = await failure(client.run(rows, [*map(str, range(40))], within="6h", budget=0.02))
    assert result.error.kind == "budget"
    assert direct(models) == []
    assert 0.02 <= models.bill <= 0.02 + 0.0026
    assert result.usage.cost_usd == pytest.approx(models.bill)


async def test_direct_and_batched_calls_share_a_tight_budget_and_one_slot(client, models):
    models.on("*", shout)
    stages = pipeline("mixed").step(agent(name="slow")).step(agent(timeout=600))
    result = await client.run(stages.map(concurrency=1), ROWS, within="6h", budget=0.005)
    assert (result.output, direct(models)) == (["A", "B", "C"], ["A", "B", "C"])


async def test_a_batch_keeps_to_the_providers_limit(client, models, monkeypatch):
    monkeypatch.setattr("stretto.activities.models.batches.apis.OpenAi.most", (2, 10**6))
    models.on("*", shout)
    assert (await client.run(agent().map(), ROWS, within="6h")).output == ["A", "B", "C"]
    assert sorted(sizes(models)) == [1, 2]


async def test_a_feature_that_a_batch_refuses_is_left_out_of_the_next(client, models):
    @step
    def look() -> str:
        """With a tool, this model must be asked through the Responses API."""
        return ""

    models.on("*", shout)
    rows = agent(tools=[look]).map(concurrency=1)
    assert (await client.run(rows, ROWS, within="6h")).output == ["A", "B", "C"]
    assert sizes(models) == [3, 2]


async def test_a_plain_client_gives_a_deadline(client, models, standing_worker, id):
    models.on("*", shout)
    async with standing_worker([agent()]) as queue:
        order = {"step": "writer", "input": "a", "within": "1h 30m"}
        done = await client.temporal.execute_workflow("stretto.run", order, id=id, task_queue=queue)
    assert (done["output"], sizes(models)) == ("A", [1])


async def test_a_refused_key_ends_the_wait(client, models, failure):
    models.on("*", lambda request: Stall() if request.batched else Fail(401))
    handle = await client.start(agent(), "a", within="6h")
    await models.wait_for(lambda: models.batches and models.batches[0].polls, 60)
    models.batches.refusal = Fail(401)
    assert (await failure(handle.result())).error.kind == "auth"


async def test_a_batch_of_the_same_size_is_not_taken_for_ours(client, models):
    async def swap(batch):
        models.batches.on_create = None
        batch.bodies = {"theirs": {}}  # ours never came, and someone else's did
        return Fail(502)

    models.on("*", shout).batches.on_create = swap
    assert (await client.run(agent(CLAUDE), "a", within="5m")).output == "A"
    assert [(batch.status, batch.deleted) for batch in models.batches] == [
        ("completed", False),
        ("completed", True),
    ]


async def test_a_map_in_markdown_takes_a_deadline(home, models, tmp_path):
    (tmp_path / "workflows").mkdir()
    (tmp_path / "workflows/rows.md").write_text(f"---\nmap: {GPT}\nwithin: 6h\n---\n")
    models.on("*", shout)
    async with connect(home=home, settings=models.settings, project=tmp_path) as client:
        assert (await client.run("rows", ROWS)).output == ["A", "B", "C"]
    assert sizes(models) == [3]


async def test_a_sandbox_knows_the_agent_of_a_batched_call():
    with Sandbox() as sandbox:
        sandbox.on("writer", shout)
        assert (await agent().map(within="6h").run(ROWS)).output == ["A", "B", "C"]
    assert sizes(sandbox) == [3]


@pytest.mark.parametrize("given", ["soon", "6 hours ago", 0, -1, "2y", "400d", True, float("nan")])
async def test_a_time_that_cannot_be_read_is_refused(client, given):
    with pytest.raises(UsageError, match=r'`within` must be a time .* such as "6h"'):
        await client.run(agent(), "x", within=given)
    with pytest.raises(DefinitionError, match="within"):
        agent().map(within=given)
