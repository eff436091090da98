import asyncio
import random
import threading

import pytest
from temporalio.api.enums.v1 import EventType, WorkflowTaskFailedCause

from stretto import (
    Agent,
    File,
    Input,
    Result,
    RunFailed,
    Stage,
    cascade,
    compose,
    connect,
    failover,
    flow,
    pipeline,
    race,
    step,
)
from stretto.testing import Fail, Gate, Say, Stall

a, b, c, last = (Agent(name, model=f"openai:{name}") for name in ("a", "b", "c", "last"))


def outcomes(result):
    return [(attempt.step, attempt.outcome) for attempt in result.attempts]


def counts(models):
    return [len(models.calls(name)) for name in "abc"]


async def test_failover_moves_on_at_once_after_a_transient_error(client, models):
    models.on("a", Fail(529)).on("b", Fail(429, retry_after=60)).on("c", "billing")
    result = await client.run(failover("f", [a, b, c]), "Classify this ticket")
    assert (result.winner, result.text, counts(models)) == ("c", "billing", [1, 1, 1])
    assert [(x.skipped, x.error and x.error.kind) for x in result.attempts] == [
        (True, "overloaded"),
        (True, "rate_limit"),
        (False, None),
    ]


async def test_failover_propagates_an_auth_error(client, models, failure):
    models.on("a", Fail(401))
    result = await failure(client.run(failover("f", [a, b]), "x"))
    assert (result.error.kind, result.error.step, outcomes(result)) == (
        "auth",
        "f/a",
        [("a", "failed")],
    )


@pytest.mark.parametrize("shape", [failover, race, cascade])
async def test_when_every_candidate_fails_one_error_holds_every_attempt(
    client, models, failure, shape
):
    models.on("a", Fail(503, "a is down")).on("b", Fail(503, "b is down"))
    result = await failure(client.run(shape("s", [a, b], retries=0), "x"))
    assert (result.error.kind, result.error.transient) == ("exhausted", True)
    assert "a is down" in result.error.message and "b is down" in result.error.message
    assert outcomes(result) == [("a", "failed"), ("b", "failed")]


async def test_race_closes_the_losers_connection(client, models):
    gate = Gate()
    models.on("a", Stall("partial")).on("b", Say("first", until=gate))
    handle = await client.start(race("r", [a, b]), "x")
    await models.wait_for(lambda: len(models.requests) == 2)
    gate.open()
    result = await handle.result()
    assert (result.winner, result.text, [x.step for x in result.losers]) == ("b", "first", ["a"])
    await models.wait_for(lambda: models.calls("a")[0].disconnected)
    assert result.usage.estimated and result.usage.input_tokens > 10


async def test_the_fastest_racer_failing_doesnt_end_the_race(client, models):
    async def after_a(request):
        await models.wait_for(lambda: any(call.ended_at for call in models.calls("a")))
        return Say("ok", delay=0.2)

    models.on("a", Fail(400)).on("b", after_a)
    result = await client.run(race("r", [a, b]), "x")
    assert (result.winner, result.losers[0].error.kind) == ("b", "bad_request")


async def test_a_race_goes_on_past_a_rejected_answer(client, models):
    models.on("a", "no").on("b", Say("long enough", delay=0.2))
    result = await client.run(race("r", [a, b], accept=lambda r: len(r.text) > 5), "x")
    assert (result.winner, [x.text for x in result.rejections]) == ("b", ["no"])


async def test_a_loser_that_ignores_cancellation_doesnt_hold_up_the_race(client, models):
    release = threading.Event()

    @step
    async def stubborn(_):
        while not release.is_set():
            try:
                await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                continue

    models.on("a", Say("won", delay=0.05))
    try:
        result = await client.run(race("r", [stubborn, step(release.wait, name="sync"), a]), 60)
    finally:
        release.set()
    assert result.winner == "a"


async def test_a_staggered_race_usually_costs_one_call(client, models):
    models.on("a", "quick", Stall()).on("b", "backup")
    assert (await client.run(race("r", [a, b], stagger=30), "x")).winner == "a"
    assert counts(models) == [1, 0, 0]
    assert (await client.run(race("r", [a, b], stagger=0.1), "x")).winner == "b"


async def test_cancel_race_stops_one_candidate_and_then_the_race(client, models, failure):
    models.on("*", Stall())
    handle = await client.start(compose("p", race("quick", [a, b]), last), "x")
    await models.wait_for(lambda: len(models.requests) == 2)
    plain = client.temporal.get_workflow_handle(handle.id)
    await plain.signal("cancel_race", [1, "junk"])
    await handle.cancel_race("another")
    await handle.cancel_race("quick", "a")
    await models.wait_for(lambda: models.calls("a")[0].disconnected)
    assert not models.calls("b")[0].disconnected
    await plain.signal("cancel_race", "quick")
    result = await failure(handle.result())
    assert (result.status, result.error.step) == ("cancelled", "p/quick")
    await models.wait_for(lambda: models.calls("b")[0].disconnected)


@pytest.mark.parametrize("times", [8, pytest.param(100, marks=pytest.mark.slow)])
async def test_a_run_cancelled_just_as_its_race_is_won_always_ends_cleanly(
    client, models, history, times
):
    chance = random.Random(7)
    models.on("a", Say("won", delay=0.03)).on("b", Stall())
    for _ in range(times):
        handle = await client.start(race("r", [a, b]), "x")
        await asyncio.sleep(chance.uniform(0.01, 0.07))
        await handle.cancel()
        try:
            assert (await handle.result()).winner == "a"
        except RunFailed as stopped:
            assert stopped.result.status == "cancelled"
        causes = {
            event.workflow_task_failed_event_attributes.cause
            for event in await history(handle.id)
            if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED
        }
        # The server itself sends a closing task back when a request arrives during it.
        assert causes <= {WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND}


async def test_races_in_a_fan_out_replay_to_the_same_winners(
    home, models, standing_worker, history
):
    chance = random.Random(3)
    models.on("*", lambda request: Say(request.model, delay=chance.random() / 10))
    quick = race("quick", [a, b, c])

    @flow
    async def fan(width):
        return [[r.winner, r.text] for r in await asyncio.gather(*map(quick.run, range(width)))]

    async with (
        standing_worker([fan], max_cached_workflows=0) as queue,
        connect(home=home, task_queue=queue) as remote,
    ):
        result = await remote.run("fan", 5)
    assert len(result.output) == 5 and all(winner == text for winner, text in result.output)
    await history(result.id)


async def test_cascade_escalates_with_each_stages_own_options(client, models):
    models.on("haiku", "short").on("sonnet", "somewhat longer than twenty").on("opus", "ok")

    async def thorough(result):
        return len(result.text) > 50

    triage = cascade(
        "triage",
        [
            Stage(a, model="openai:haiku", accept=lambda r: len(r.text) > 20),
            Stage(a, model="openai:sonnet", accept=thorough),
            Stage(a, model="openai:opus"),
        ],
    )
    result = await client.run(triage, "Triage this issue")
    assert (result.winning_stage_index, result.text, len(result.rejections)) == (2, "ok", 2)
    assert result.usage.output_tokens == 15


async def test_cascade_escalates_after_a_transient_error_or_invalid_output(client, models):
    models.on("a", Fail(503)).on("b", "not a number").on("c", "7")
    result = await client.run(cascade("s", [a, b.using(repairs=0), c]).using(output=int), "x")
    assert (result.output, [x.error.kind for x in result.losers]) == (
        7,
        ["overloaded", "invalid_output"],
    )


@pytest.mark.parametrize(
    ("output", "no", "yes"),
    [
        (None, "No, too vague.", "**Yes**"),
        (bool, "false", "true"),
        (dict, {"ok": False}, {"ok": True}),
    ],
)
async def test_an_agent_can_be_the_judge(client, models, output, no, yes):
    models.on("a", "vague").on("b", "precise").on("judge", no, yes)
    judge = Agent("judge", model="openai:judge", output=output)
    result = await client.run(cascade("s", [Stage(a, judge), Stage(b, judge), c]), "the task")
    assert result.winner == "b"
    assert models.calls("judge")[0].prompt == "Task:\nthe task\n\nAnswer:\nvague"


async def test_when_every_stage_is_rejected_the_error_holds_them(client, models, failure):
    @step
    def never(result: Result) -> bool:
        return result.usage.output_tokens > 99

    models.on("*", "meh")
    result = await failure(client.run(cascade("s", [Stage(a, never), Stage(b, never)]), "x"))
    assert (result.error.kind, result.error.transient, len(result.rejections)) == (
        "exhausted",
        False,
        2,
    )


async def test_a_judge_that_raises_fails_the_run_rather_than_escalating(client, models, failure):
    models.on("a", "x")
    result = await failure(client.run(cascade("s", [Stage(a, lambda r: {}["score"]), b]), "x"))
    assert (result.error.step, counts(models)) == ("s/accept", [1, 0, 0])


async def test_a_deeply_nested_winner_hands_on_its_output_text_and_files(client, models):
    @step
    def maker(_):
        return Input("prose", data={"n": 1}, files=[File.from_text("a.md", "A")])

    models.on("a", Stall()).on("b", Fail(503))
    nested = race("r", [a, failover("f", [b, cascade("c", [maker])])])
    result = await client.run(pipeline("p").step(nested), "x")
    assert (result.output, result.text, result.files[0].read_text()) == ({"n": 1}, "prose", "A")
    assert (result.winner, outcomes(result)) == ("f", [("a", "cancelled"), ("f", "won")])


@pytest.mark.parametrize(
    ("shape", "first"), [(race, Stall()), (failover, Fail(503)), (cascade, Fail(503))]
)
async def test_a_resume_keeps_the_recorded_winner(client, models, failure, id, shape, first):
    models.on("a", first, "a is back").on("b", Say("b won", delay=0.05)).on(
        "last", Fail(401), "done"
    )
    chain = compose("p", shape("s", [a, b]), last)
    before = await failure(client.run(chain, "x", id=id))
    stage = (await client.resume(id, chain)).stages[0]
    assert (stage.winner, stage.resumed, counts(models)) == ("b", True, [1, 1, 0])
    assert outcomes(stage) == outcomes(before.stages[0])


async def test_a_resume_starts_from_the_top_where_nobody_won(client, models, failure, id):
    models.on("a", Fail(503), "a is back").on("b", Fail(503))
    sturdy = failover("f", [a, b], retries=0)
    await failure(client.run(sturdy, "x", id=id))
    assert (await client.resume(id, sturdy)).winner == "a"


@pytest.mark.parametrize(
    ("threshold", "winner"), [(0.7, "a"), (0.71, "last"), (None, "last")], ids=str
)
@pytest.mark.parametrize("score", ["sure", lambda result: result.output["sure"], b], ids="fla")
async def test_a_stage_wins_once_its_score_reaches_the_threshold(
    client, models, score, threshold, winner
):
    models.on("a", {"sure": 0.7}).on("b", "0.7").on("last", "L")
    first = Stage(a.using(output=dict[str, float]), score=score, threshold=threshold)
    result = await client.run(cascade("tiers", [first, last]), "x")
    assert (result.winner, result.attempts[0].score) == (winner, 0.7)


async def test_a_score_that_is_no_number_fails_the_run(client, models, failure):
    models.on("a", "A")
    tiers = cascade("tiers", [Stage(a, score=lambda result: None, threshold=0), last])
    assert "is no score" in (await failure(client.run(tiers, "x"))).error.message
    with pytest.raises(ValueError, match="no `score`"):
        cascade("tiers", [Stage(a, threshold=0.5), last])
    with pytest.raises(ValueError, match="no `threshold`"):
        race("quick", [Stage(a, score="sure"), last])


async def test_a_flow_that_failed_is_tried_again_with_another_default_model(home, models, id):
    plain = Agent("plain")

    @flow
    async def first(text):
        return (await plain.run(text)).text

    job = failover("job", [first, step(lambda text: "spare", name="spare")])
    models.on("down", Fail(503)).on("up", "first")
    for model, output in [("down", "spare"), ("down", "spare"), ("up", "first")]:
        settings = models.settings.model_copy(update={"model": f"openai:{model}"})
        async with connect(home=home, settings=settings) as client:
            assert (await client.run(job, "x", id=id)).output == output
    assert [request.model for request in models.requests] == ["down", "up"]
