import asyncio
import json
import sys
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel
from temporalio import activity, workflow

from stretto import (
    Agent,
    Budget,
    Context,
    File,
    McpServer,
    Price,
    StepError,
    UsageError,
    cascade,
    compose,
    connect,
    failover,
    flow,
    graph,
    pipeline,
    race,
    step,
)
from stretto.testing import Fail, Gate, Say, Use

CASES = [{"n": n, "label": "even" if n % 2 == 0 else "odd"} for n in range(4)]
parity = Agent("parity", model="openai:good", instructions="Even or odd?")


def right(request):
    return "Odd " if any(digit in request.prompt for digit in "13579") else "even"


@pytest.fixture
async def client(home, models, tmp_path):
    """A project of its own, in which a call costs a cent."""
    models.on("good", right).on("poor", "even")
    prices = {f"openai:{name}": Price(input=1000, output=0) for name in ("good", "poor", "judge")}
    server = Path(__file__).parents[2] / "activities/mcp/mcp_server.py"
    own = {"folder": tmp_path, "prices": prices}
    own["mcp"] = {"tools": McpServer(command=[sys.executable, str(server)])}
    async with connect(home=home, settings=models.settings.model_copy(update=own)) as opened:
        yield opened


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @step
    def send(text):
        sent.append(text)
        return text

    return send


def scores(evaluation):
    return [(each.name, each.score) for each in evaluation.variants]


async def test_an_edit_to_the_last_of_five_stages_costs_one_call_a_case(client, models):
    def chain(last):
        stages = [Agent(f"s{n}", model="openai:echo") for n in range(4)]
        return compose("chain", *stages, parity.using(instructions=last))

    models.on("echo", lambda request: request.prompt)
    cases, made = [{"n": n, "label": "odd"} for n in range(1, 10, 2)], []
    for last in ("First.", "Second.", "Second.", "First."):
        before = len(models.calls())
        assert scores(await client.evaluate(chain(last), cases, expect="label")) == [("chain", 1)]
        made.append(len(models.calls()) - before)
    assert made == [25, 5, 0, 0]
    assert not any("label" in call.prompt for call in models.calls())


async def test_variants_are_compared_and_each_is_paid_for_once(client, models, history):
    await client.evaluate(parity, CASES[:2], expect="label")
    both = ["openai:good", "openai:poor"]
    found = await client.evaluate(parity, CASES, expect="label", models=both)
    good, poor = found.variants
    assert scores(found) == [("openai:good", 1), ("openai:poor", 0.5)]
    assert (good.cost_usd, good.paid_usd, poor.cost_usd, poor.paid_usd) == (0.04, 0.02, 0.04, 0.04)
    assert poor.low < 0.5 < poor.high and (good.p_value, poor.p_value) == (None, pytest.approx(0.5))
    assert [case.scores for case in found.cases] == [[1, 1], [1, 0], [1, 1], [1, 0]]

    relabelled = [case | {"label": "even"} for case in reversed(CASES)]
    again = await client.evaluate(parity, relabelled, expect="label", models=both[::-1])
    assert scores(again) == [("openai:poor", 1), ("openai:good", 0.5)]
    assert [each.seconds for each in again.variants] == [poor.seconds, good.seconds]
    assert len(models.calls()) == 8
    await history(found.id)


@pytest.mark.slow
async def test_cases_in_many_shards_may_be_added_removed_and_reordered(client, models):
    cases = [{"n": n, "label": ("even", "odd")[n % 2]} for n in range(56)]
    models.on("good", lambda request: ("even", "odd")[json.loads(request.prompt)["n"] % 2])
    for some in (cases[:52], cases[:9:-1], cases):  # 52 at once take two shards
        found = await client.evaluate(parity, some, expect="label", concurrency=52)
        assert (scores(found), len(found.cases)) == ([("parity", 1)], len(some))
    assert len(models.calls()) == 56


async def test_equal_cases_repeats_and_fresh_draws_are_separate_samples(client, models):
    models.on("good", lambda request: str(len(models.calls())))

    async def outputs(**options):
        found = await client.evaluate(
            parity, [CASES[0]] * 2, expect="label", concurrency=1, **options
        )
        return sorted(each.output for case in found.cases for each in case.samples["parity"])

    assert await outputs() == ["1", "2"]
    assert await outputs(repeat=2) == ["1", "2", "3", "4"]
    assert await outputs(fresh=True) == ["5", "6"]
    assert await outputs(repeat=2) == ["3", "4", "5", "6"]


async def test_a_failed_case_is_wrong_and_a_bad_answer_is_not_asked_for_again(client, models):
    models.on("good", Say("ev", finish="length"), prompt="2").on("good", Fail(400), prompt="3")
    for _ in range(2):
        found = await client.evaluate(parity, CASES, expect="label")
        assert (found.variants[0].score, found.variants[0].failed) == (0.5, 2)
    errors = [case.samples["parity"][0].error for case in found.cases]
    assert [each and each.kind for each in errors] == [None, None, "truncated", "bad_request"]
    assert sum("2" in call.prompt for call in models.calls()) == 1

    models.on("good", right)
    found = await client.evaluate(parity.using(max_tokens=99), CASES, expect="label")
    assert (found.variants[0].score, found.variants[0].paid_usd) == (1, 0.02)


async def test_an_invalid_answer_gets_no_more_repairs_after_an_edit_elsewhere(client, models):
    for last in ("One.", "Two."):
        job = compose("job", parity.using(output=Bill, repairs=1), Agent("last", instructions=last))
        assert (await client.evaluate(job, CASES[:1], expect="label")).variants[0].failed == 1
    assert len(models.calls()) == 2


async def test_a_cut_off_answer_in_a_flow_stands_until_its_limit_is_raised(client, models):
    def job(agent):
        @flow
        async def job(case):
            return (await agent.run(case)).output

        return job

    models.on("good", Say("ev", finish="length"))
    for paid in (0.01, 0):
        [cut] = (await client.evaluate(job(parity), CASES[:1], expect="label")).variants
        assert (cut.failed, cut.cost_usd, cut.paid_usd) == (1, 0.01, paid)
    models.on("good", "even")
    found = await client.evaluate(job(parity.using(max_tokens=99)), CASES[:1], expect="label")
    assert scores(found) == [("job", 1)]


async def test_an_agent_out_of_turns_is_not_asked_again(client, models):
    @step(read_only=True)
    def look(input: str):
        return input

    models.on("good", Use("look", {"input": "x"}))
    endless = Agent("endless", model="openai:good", tools=[look], max_turns=2)
    for paid in (0.02, 0):
        [found] = (await client.evaluate(endless, CASES[:1], expect="label")).variants
        assert (found.failed, found.cost_usd, found.paid_usd) == (1, 0.02, paid)


async def test_a_failed_stage_is_part_of_the_cost_also_when_passed_over(client, models):
    models.on("poor", Say("ev", finish="length"))
    tiers = cascade("tiers", [Agent("small", model="openai:poor"), parity])
    for paid in (0.02, 0):
        [found] = (await client.evaluate(tiers, CASES[:1], expect="label")).variants
        assert (found.score, found.cost_usd, found.paid_usd) == (1, 0.02, paid)


async def test_a_races_loser_is_part_of_the_cost(client, models):
    models.on("poor", Say("odd", until=Gate())).on("good", Say("even", until=(gate := Gate())))
    quick = race("quick", [Agent("slow", model="openai:poor"), parity])
    running = asyncio.create_task(client.evaluate(quick, CASES[:1], expect="label"))
    await models.wait_for(lambda: len(models.calls()) == 2, 60)
    gate.open()
    [first] = (found := await running).variants
    bill = (await client.handle(found.id).result()).usage.cost_usd
    [again] = (await client.evaluate(quick, CASES[:1], expect="label")).variants
    assert first.paid_usd == first.cost_usd == again.cost_usd == bill and again.paid_usd == 0


async def waited(client, job, **options):
    """Whether the flow has really started its timer, in full."""
    found = await client.evaluate(job, CASES[:1], expect="label", **options)
    [shard] = [
        event.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id
        async for event in client.temporal.get_workflow_handle(found.id).fetch_history_events()
        if event.HasField("child_workflow_execution_started_event_attributes")
    ]
    events = (await client.temporal.get_workflow_handle(shard).fetch_history()).events
    timers = [each.timer_started_event_attributes.start_to_fire_timeout for each in events]
    return 1100 in [each.ToMilliseconds() for each in timers]


@pytest.mark.parametrize("timer", ["timeout", "sleep"])
async def test_a_flows_timeout_holds_for_one_version_only(client, models, timer):
    def job(model):
        agent = parity.using(model=model)

        @flow
        async def job(case):
            asking = asyncio.create_task(agent.run(case))
            if timer == "timeout":
                with suppress(TimeoutError):
                    await asyncio.wait_for(asking, 1.1)
            else:
                sleeping = asyncio.create_task(asyncio.sleep(1.1))
                await workflow.wait([asking, sleeping], return_when=asyncio.FIRST_COMPLETED)
            return "late"

        return job

    models.on("*", Say("even", until=Gate()))
    assert await waited(client, job("openai:poor"))
    assert not await waited(client, job("openai:poor"))
    assert await waited(client, job("openai:poor"), models=["openai:judge"])
    assert await waited(client, job("openai:good"))


async def test_a_refused_key_is_no_wrong_answer(client, models, failure):
    models.on("good", Fail(401))
    assert (await failure(client.evaluate(parity, CASES, expect="label"))).error.kind == "auth"


async def test_the_budget_covers_all_variants_of_one_evaluation(client, models, failure):
    options = {"expect": "label", "models": ["openai:good", "openai:poor"], "concurrency": 1}
    stopped = await failure(client.evaluate(parity, CASES, budget=0.055, **options))
    assert (stopped.error.kind, len(models.calls())) == ("budget", 6)
    found = await client.evaluate(parity, CASES, budget=0.025, **options)
    assert [each.paid_usd for each in found.variants] == [0, 0.02]


async def test_a_resume_finishes_all_variants_and_keeps_the_other_cap(client, models, failure, id):
    def near(output, expected):
        return output.strip().lower() == expected

    options = {"expect": "label", "models": ["openai:good", "openai:poor"], "concurrency": 1}
    budget = Budget(usd=0.015, tokens=45)
    await failure(client.evaluate(parity, CASES, judge=near, id=id, budget=budget, **options))
    assert "tokens" in (await failure(client.resume(id, budget=1))).error.message
    for refused in (client.start_resume(id), client.fork(id), client.resume(id, model="openai:x")):
        with pytest.raises(UsageError, match="is an evaluation"):
            await refused
    found = (await client.resume(id, budget=Budget(tokens=10_000))).output
    assert (scores(found), len(models.calls())) == ([("openai:good", 1), ("openai:poor", 0.5)], 8)


async def test_a_steps_own_budget_is_not_used_up_by_other_variants(client):
    both = ["openai:poor", "openai:good"]
    found = await client.evaluate(parity.using(budget=0.01), CASES, expect="label", models=both)
    assert [each.failed for each in found.variants] == [0, 0]


async def test_a_judge_keeps_its_own_model_and_is_not_part_of_the_cost(client, models):
    models.on("judge", lambda request: "Yes." if request.prompt.endswith("even") else "No.")
    judge = Agent("judge", model="openai:judge")
    found = await client.evaluate(
        parity, CASES, expect="label", judge=judge, models=["openai:poor"]
    )
    [poor] = found.variants
    assert (poor.score, poor.cost_usd, poor.paid_usd) == (0.5, 0.04, 0.08)

    def near(output, expected):
        return 1 if output == expected else 0.5

    assert scores(await client.evaluate(parity, CASES, expect="label", judge=near))[0][1] == 0.75
    assert scores(await client.evaluate(parity, ["1"], judge=lambda r: "O" in r.text))[0][1] == 1
    found = await client.evaluate(parity, ["1"], judge=lambda output: output == "Odd ")
    assert scores(found) == [("parity", 1)]


class Bill(BaseModel):
    total: float
    paid: bool


async def test_a_cell_is_read_as_the_field_that_it_is_compared_with(client, models, tmp_path):
    models.on("good", {"total": 1234.5, "paid": True})
    bill, file = parity.using(output=Bill), tmp_path / "cases.csv"
    file.write_text("March\n\nText;Total;Done\na;1.234,50;yes\n\nb;7;TRUE\n", "utf-8-sig")
    assert scores(await client.evaluate(bill, file, expect="total"))[0][1] == 0.5
    assert scores(await client.evaluate(bill, file, expect="done", field="paid"))[0][1] == 1

    models.requests.clear()
    file.write_text("text,total,done\na,1,yes\nb,,no\n")
    for options, cause in [
        ({"expect": "total"}, 'line 3 has nothing in "total"'),
        ({"expect": "totl"}, 'Did you mean "total"'),
        ({"expect": "done"}, "Pick one with --field: total, paid"),
        ({"expect": "done", "field": "pad"}, 'Did you mean "paid"'),
        ({}, "--expect COLUMN, or --judge STEP"),
    ]:
        with pytest.raises(UsageError, match=cause):
            await client.evaluate(bill, file, **options)
    with pytest.raises(UsageError, match='case 1 has only "total"'):
        await client.evaluate(bill, {"total": 1}, expect="total")
    assert not models.calls()


class Payment(BaseModel):
    amount: Decimal
    at: datetime
    fee: float | None
    bill: Bill


async def test_numbers_and_dates_are_compared_by_value(client, models, tmp_path):
    bill = {"total": 1234.5, "paid": True}
    models.on("good", {"amount": "12.50", "at": "2026-01-31T10:00:00", "fee": 1.5, "bill": bill})
    payment, file = parity.using(output=Payment), tmp_path / "cases.csv"
    for field, cell in [
        ("amount", "12,5"),
        ("at", "31.01.2026 10:00"),
        ("fee", "1,5"),
        ("bill.total", "1.234,50"),
    ]:
        file.write_text(f"text;right\na;{cell}\n")
        found = await client.evaluate(payment, file, expect="right", field=field)
        assert (field, found.variants[0].score) == (field, 1)
    with pytest.raises(UsageError, match=r'no field "bill\.totl"'):
        await client.evaluate(payment, file, expect="right", field="bill.totl")


async def test_the_rounding_of_a_float_is_no_wrong_answer(client, models):
    models.on("good", {"total": 0.1 + 0.2, "paid": True})
    cases = [{"text": "a", "total": total} for total in (0.3, "0.3", 0.3000001)]
    found = await client.evaluate(parity.using(output=Bill), cases, expect="total")
    assert found.variants[0].score == pytest.approx(2 / 3)


async def test_an_effect_is_named_before_spending_and_then_gives_its_result(
    client, models, send, sent
):
    job = compose("job", send, parity)
    with pytest.raises(UsageError, match=r"(?s)Nothing was spent.*--allow job/send"):
        await client.evaluate(job, CASES, expect="label")
    assert not (sent or models.calls())

    await client.evaluate(job, CASES, expect="label", allow=["send"])
    options = {"expect": "label", "models": ["openai:poor"], "repeat": 2, "fresh": True}
    assert scores(await client.evaluate(job, CASES, **options))[0][1] == 0.5
    with pytest.raises(UsageError, match="--allow job/send"):
        await client.evaluate(job, [*CASES, {"n": 5, "label": "odd"}], expect="label")
    assert (len(sent), len(models.calls())) == (4, 12)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["pipeline", "flow", "tool", "delegate"])
async def test_an_effect_behind_a_new_answer_needs_leave(client, models, send, sent, shape):
    @flow
    async def job(case):
        return (await send.run((await parity.run(case)).text)).output

    def acts(request):
        return "even" if request.tool_results else Use(request.tools[0], {"input": "x"})

    @step(name="send")
    def tool(input: str):
        sent.append(input)

    models.on(lambda request: request.tools, acts)
    acting = Agent("acting", model="openai:good", tools=[tool])
    job = {
        "pipeline": compose("job", parity, send),
        "flow": job,
        "tool": acting,
        "delegate": Agent("job", model="openai:good", tools=[acting]),
    }[shape]
    options = {"expect": "label", "models": ["openai:good", "openai:poor"]}
    await client.evaluate(job, CASES[1:2], expect="label", allow=["send"])
    paid = len(models.calls())
    with pytest.raises(UsageError, match=r'/send" may act.*Nothing was spent'):
        await client.evaluate(job, CASES[1:2], **options)
    assert (len(sent), len(models.calls())) == (1, paid)

    await client.evaluate(job, CASES[1:2], allow=["send"], **options)
    await client.evaluate(job, CASES[1:2], **options)
    assert (len(sent), len(models.calls())) == (2, 2 * paid)


async def test_an_effect_is_named_by_the_label_that_it_runs_under(client, models, send):
    job = graph("job").node("ask", parity).node("notify", send, after="ask")
    with pytest.raises(UsageError, match=r'"job/notify" may act.*Nothing was spent'):
        await client.evaluate(job, CASES, expect="label")
    assert not models.calls()


async def test_an_effect_that_no_definition_shows_stops_the_run(client, send, sent):
    hidden = {"last": send}

    @flow
    async def job(case):
        return (await hidden["last"].run(case)).output

    with pytest.raises(UsageError, match="--allow job/send"):
        await client.evaluate(job, CASES, judge=lambda result: True)
    assert not sent


async def test_an_edited_effect_acts_again_only_when_allowed(client, sent):
    def job(mark):
        @step
        def send(case):
            sent.append(mark)
            return mark

        return send

    cases = [{"n": 1, "label": "b"}]
    await client.evaluate(job("a"), cases, expect="label", allow=["send"])
    with pytest.raises(UsageError, match="--allow send"):
        await client.evaluate(job("b"), cases, expect="label")
    assert scores(await client.evaluate(job("b"), cases, expect="label", allow=["send"]))[0][1] == 1
    assert scores(await client.evaluate(job("a"), cases, expect="label"))[0][1] == 0
    assert sent == ["a", "b"]


@pytest.mark.slow
async def test_an_mcp_tool_that_may_act_is_named_before_spending(client, models):
    with pytest.raises(UsageError, match=r'"agent/.*Nothing was spent'):
        agent = Agent("agent", model="openai:good", tools=["mcp:tools"])
        await client.evaluate(agent, CASES, expect="label")
    assert not models.calls()


async def test_a_resume_has_leave_to_act_only_until_an_edit(client, sent, failure, id):
    def job(mark):
        @step
        def send(case):
            sent.append(mark)
            raise StepError("no key", "auth")

        return send

    await failure(client.evaluate(job("a"), CASES[:1], expect="label", allow=["send"], id=id))
    with pytest.raises(UsageError, match="--redo send"):
        await client.resume(id, job("b"))
    assert sent == ["a"]


async def test_a_yes_is_for_acting_once(client, send, sent):
    job, asked = compose("job", send.using(approval=True), parity), []

    async def evaluate(job, **options):
        def yes(request):
            asked.append(len(sent))
            return True

        await client.evaluate(job, CASES[:1], expect="label", on_approval=yes, **options)

    @step(name="send", approval=True)
    def edited(text):
        sent.append("edited")

    await evaluate(job, allow=["send"])
    await evaluate(job, models=["openai:poor"])
    await evaluate(compose("job", edited, parity), allow=["send"])
    assert (asked, len(sent)) == ([0, 1], 2)


async def test_a_flows_own_activity_needs_leave(home, models, standing_worker, sent, id):
    @activity.defn
    async def notify() -> str:
        sent.append("notified")
        return "even"

    @flow
    async def job(case):
        limit = timedelta(minutes=1)
        return await workflow.execute_activity("notify", start_to_close_timeout=limit)

    async with (
        standing_worker([job], activities=[notify]) as queue,
        connect(home=home, settings=models.settings, task_queue=queue) as remote,
    ):
        with pytest.raises(UsageError, match="--allow job/notify"):
            await remote.evaluate(job, CASES[:1], expect="label", id=id)
        assert not sent
        for allow in (["notify"], []):
            await remote.evaluate(job, CASES[:1], expect="label", id=id, allow=allow)
    assert sent == ["notified"]


async def test_files_in_a_folder_are_cases(client, models, tmp_path):
    (folder := tmp_path / "cases").mkdir()
    (folder / "a.txt").write_text("1")
    (folder / "b.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(40))

    @step(read_only=True)
    def size(file: File) -> int:
        return file.size

    found = await client.evaluate(size, folder, judge=lambda result: result.output > 1)
    assert [(case.name, case.scores) for case in found.cases] == [("a.txt", [0]), ("b.png", [1])]


async def test_recorded_runs_are_cases_whose_calls_are_free(client, models, send, sent, id):
    @step(read_only=True)
    def greet(text: str, ctx: Context):
        return text + ctx.values["n"]

    job, ids = compose("job", greet, send, parity), [f"{id}-{n}" for n in range(3)]
    for each, n in zip(ids, "112", strict=True):
        await client.run(job, "n=", id=each, context={"n": n})

    assert scores(await client.evaluate(job, runs=ids)) == [("job", 1)]
    for _ in range(2):
        found = await client.evaluate(job, runs=ids, models=["openai:poor"])
        assert [(case.name, case.scores) for case in found.cases] == [
            (each, [score]) for each, score in zip(ids, (0, 0, 1), strict=True)
        ]
    assert (len(sent), len(models.calls("good")), len(models.calls("poor"))) == (3, 3, 3)
    with pytest.raises(UsageError, match='is not a run of "parity"'):
        await client.evaluate(parity, runs=ids)


async def test_each_variant_of_a_race_keeps_its_winner(client, models):
    models.on("*", Say("odd", until=Gate()), instructions="Slow.")
    quick = race("quick", [parity.using(name="slow", instructions="Slow."), parity])
    options = {"expect": "label", "models": ["openai:good", "openai:poor"]}
    first = await client.evaluate(quick, CASES[1:2], **options)
    again = await client.evaluate(quick, CASES[1:2], **options)
    assert scores(first) == scores(again) == [("openai:good", 1), ("openai:poor", 0)]
    assert [each.paid_usd for each in again.variants] == [0, 0]


async def test_latency_follows_the_longest_branch_also_when_reused(client, models):
    models.on("slow", Say("even", delay=0.05))
    slow = [Agent(f"s{n}", model="openai:slow") for n in range(2)]

    async def seconds(job):
        return (await client.evaluate(job, CASES[:1], expect="label")).variants[0].seconds

    together = await seconds(pipeline("job").parallel(slow))
    apart = [await seconds(pipeline("job").step(each)) for each in slow]
    assert together == max(apart) and min(apart) > 0 and len(models.calls()) == 2


async def test_two_evaluations_of_a_step_never_run_at_once(client, models):
    models.on("good", Say("even", until=(gate := Gate())))
    first = asyncio.create_task(client.evaluate(parity, CASES, expect="label"))
    await models.wait_for(models.calls, 60)
    with pytest.raises(UsageError, match=r"another evaluation .* is running"):
        await client.evaluate(parity, CASES, expect="label")
    gate.open()
    assert scores(await first) == [("parity", 0.5)]


async def test_it_runs_on_a_standing_worker(home, models, standing_worker, send, sent, id):
    job, options = compose("job", send, parity), {"expect": "label", "id": id}
    async with (
        standing_worker([job]) as queue,
        connect(home=home, settings=models.settings, task_queue=queue) as remote,
    ):
        with pytest.raises(UsageError, match="--allow job/send"):
            await remote.evaluate(job, CASES, **options)
        await remote.evaluate(job, CASES, allow=["send"], **options)
        assert scores(await remote.evaluate(job, CASES, **options)) == [("job", 1)]
    assert (len(sent), len(models.calls())) == (4, 4)


async def test_a_fresh_draw_holds_however_its_model_is_named(client, models):
    models.on("*", lambda request: str(len(models.calls())))

    async def output(*named, **options):
        found = await client.evaluate(parity, CASES[:1], expect="label", models=named, **options)
        return [each.output for [each] in found.cases[0].samples.values()]

    assert await output("openai:good", "openai:poor") == ["1", "2"]
    assert await output(fresh=True) == ["3"]
    assert await output("openai:good", "openai:poor") == ["3", "2"]
    assert await output("openai:good", fresh=True) == await output() == ["4"]


@pytest.mark.parametrize("named", [["openai:good"], []])
async def test_a_fresh_draw_renews_a_failed_stage_however_its_model_is_named(client, models, named):
    models.on("good", Say("ev", finish="length"), "even", instructions="Small.")
    tiers = cascade("tiers", [parity.using(name="small", instructions="Small."), parity])
    other, outputs = [] if named else ["openai:good"], []
    for options in [{"models": named}, {"models": other, "fresh": True}, {"models": named}]:
        found = await client.evaluate(tiers, CASES[1:2], expect="label", **options)
        outputs += [each.output for [each] in found.cases[0].samples.values()]
    assert (outputs, len(models.calls())) == (["Odd ", "even", "even"], 3)


async def test_a_flows_timeout_does_not_hold_for_another_default_model(home, models, id):
    agent = Agent("agent")

    @flow
    async def job(case):
        with suppress(TimeoutError):
            await asyncio.wait_for(agent.run(case), 1.1)
        return "late"

    models.on("*", Say("even", until=Gate()))
    for model, waits in [("poor", True), ("poor", False), ("good", True)]:
        settings = models.settings.model_copy(update={"model": f"openai:{model}"})
        async with connect(home=home, settings=settings) as client:
            assert await waited(client, job, id=id) == waits


@pytest.mark.parametrize("recorded", [False, True])
async def test_a_step_with_its_pipelines_name_needs_no_leave_for_an_earlier_effect(
    client, send, sent, recorded, id
):
    job, cases = compose("parity", send, parity), {"cases": CASES[:1], "expect": "label"}
    if recorded:
        cases = {"runs": [(await client.run(job, "1", id=id)).id]}
    await client.evaluate(job, allow=["send"], **cases)
    found = await client.evaluate(job, models=["openai:poor"], **cases)
    assert (found.variants[0].paid_usd, len(sent)) == (0.01, 1)


async def test_calls_and_a_dry_run_cover_every_pass(client, models, failure, id):
    options = {"expect": "label", "models": ["openai:good", "openai:poor"], "id": id}
    await failure(client.evaluate(parity, CASES[:1], budget=0.005, repeat=2, **options))
    [planned] = await client.plan_resume(id)
    assert (planned.path, planned.action, len(models.calls())) == ("parity", "run", 1)

    await client.resume(id, budget=1)
    calls = await client.handle(id).calls()
    assert [(call.model, call.reused) for call in calls] == [
        ("openai:good", True),
        *[(f"openai:{name}", False) for name in ("good", "poor", "poor")],
    ]
    assert {call.request["instructions"] for call in calls[1:]} == {"Even or odd?"}
    assert [each.action for each in await client.plan_resume(id)] == ["reuse"]

    edited = parity.using(instructions="Odd?")
    await client.evaluate(edited, CASES[:1], **options | {"models": ["openai:poor"]})
    await client.evaluate(parity, CASES[:1], **options)
    [planned] = await client.plan_resume(id, edited)
    assert (planned.action, planned.reason.partition(": ")[0]) == ("run", "openai:good")
    assert len(await client.handle(id).calls()) == 2


async def test_a_run_that_was_batched_is_free_and_is_compared_at_the_full_price(client, models, id):
    await client.run(parity, "1", within="6h", id=id)
    found = await client.evaluate(parity, runs=[id], models=["openai:good", "openai:poor"])
    assert [(each.cost_usd, each.paid_usd) for each in found.variants] == [(0.01, 0), (0.01, 0.01)]
    assert [call.batched for call in models.requests] == [True, False]


async def test_a_null_is_expected_only_of_what_can_be_null(client, models):
    class Found(BaseModel):
        name: str
        fee: float | None

    @step(read_only=True)
    def find(text: str) -> Found:
        return Found(name="Zoe\u0308", fee=None)

    for case, cause in [
        ({"text": "a", "name": None}, 'case 1 has nothing in "name"'),
        ({"text": None, "name": "a"}, "case 1 is null"),
    ]:
        with pytest.raises(UsageError, match=cause):
            await client.evaluate(find, [case], expect="name")
    for name, right in [("fee", None), ("name", "zo\xeb")]:
        found = await client.evaluate(find, [{"text": "a", name: right}], expect=name)
        assert scores(found) == [("find", 1)]


async def test_a_fresh_draw_leaves_the_contests_of_another_model_alone(client, models):
    models.on("poor", Fail(503), "even", instructions="Small.")
    tiers = failover("tiers", [parity.using(name="small", instructions="Small."), parity])
    for options in [{"models": ["openai:poor"]}, {"fresh": True}, {"models": ["openai:poor"]}]:
        await client.evaluate(tiers, CASES[:1], expect="label", **options)
    assert [request.model for request in models.requests] == ["poor", "poor", "good"]


async def test_a_step_may_give_one_of_several_types(client):
    @step
    def half(n: int) -> int | None:
        return None if n % 2 else n // 2

    cases = [{"n": 1, "half": None}, {"n": 4, "half": "2"}, {"n": 6, "half": None}]
    found = await client.evaluate(half, cases, expect="half")
    assert [case.scores for case in found.cases] == [[1], [1], [0]]


async def test_a_conversations_turns_are_forked_and_evaluated_for_free(client, models, id):
    models.on("good", Say("odd", until=(gate := Gate())), prompt="1")
    turns = [await client.start(parity, text, conversation=id) for text in "12"]  # the second waits
    gate.open()
    ids = [(await turn.result()).id for turn in turns]
    assert (await client.fork(ids[1], step=parity)).text == "even"
    assert scores(await client.evaluate(parity, runs=ids)) == [("parity", 1)]
    assert len(models.requests) == 2

    await client.evaluate(parity, runs=ids[1:], models=["openai:poor"])
    assert [each.text for each in models.requests[-1].messages] == ["1", "odd", "2"]


async def test_a_context_that_is_given_holds_for_recorded_runs(client, id):
    @step(read_only=True)
    def greet(name: str, context: Context) -> str:
        return "{word} {}{mark}".format(name, **context.values)

    await client.run(greet, "Ann", id=id, context={"word": "Hi", "mark": "!"})
    found = await client.evaluate(greet, runs=[id], context={"word": "Bye"})
    assert found.cases[0].samples["greet"][0].output == "Bye Ann!"


async def test_neither_an_evaluation_nor_a_diff_shows_a_secret(client, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "sk-1234567890-of-the-shop")
    login = step(lambda name: {"password": f"hunter-{name}-42"}, name="login")
    a, b = [(await client.run(login, name)).id for name in "ab"]
    assert (await client.diff(a, b)).outputs.b == {"password": "[secret]"}
    found = await client.evaluate(parity, [{"n": key, "label": "odd"}], expect="label")
    assert (found.cases[0].input, found.cases[0].scores) == ('{"n":"[secret]"}', [1])
