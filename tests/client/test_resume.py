import asyncio
import gc
import itertools
import random

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from stretto import Agent, RunNotFound, UsageError, compose, connect, flow, pipeline, step
from stretto.testing import Fail, Gate, Say, Stall

a, b, c = (Agent(name, model=f"openai:{name}") for name in "abc")
abc = compose("abc", a, b, c)


def counts(models):
    return [len(models.calls(name)) for name in "abc"]


async def test_finished_stages_are_called_once_however_often_it_is_resumed(
    client, models, failure, history, id
):
    models.on("a", "A").on("b", "B").on("c", Fail(401), Fail(401), "C")
    partial = await failure(client.run(abc, "x", id=id))
    assert (partial.error.kind, partial.error.step, len(partial.stages)) == ("auth", "abc/c", 2)
    await failure(client.resume(id, abc))
    result = await client.resume(id, abc)
    assert (result.output, [s.resumed for s in result.stages]) == ("C", [True, True, False])
    again = await client.resume(id, abc)
    assert (again.output, again.usage, counts(models)) == ("C", result.usage, [1, 1, 3])
    assert result.usage.input_tokens == 30
    await history(id)


async def test_only_the_failed_branch_of_a_parallel_stage_is_called_again(
    client, models, failure, id
):
    async def after_the_others(request):
        await models.wait_for(lambda: sum(call.finished for call in models.requests) == 2)
        return Fail(400, delay=0.1)

    models.on("a", "A").on("b", after_the_others, "B").on("c", "C")
    fan = pipeline("fan").parallel([a, b, c])
    await failure(client.run(fan, "x", id=id))
    assert ((await client.resume(id, fan)).output, counts(models)) == (["A", "B", "C"], [1, 2, 1])


@pytest.mark.parametrize("falsy", [None, 0, "", False, []])
async def test_a_falsy_output_counts_as_finished(client, models, failure, id, falsy):
    calls = []
    models.on("c", Fail(401), "C")
    chain = pipeline("p").step(lambda _: calls.append(1) or falsy).step(c, prompt="go")
    await failure(client.run(chain, "x", id=id))
    assert (await client.resume(id, chain)).stages[0].resumed
    assert calls == [1]


async def test_identical_prompts_keep_their_own_answers_after_a_resume(client, models, failure, id):
    numbers = itertools.count()
    models.on("a", lambda _: str(next(numbers))).on("c", Fail(401), "C")

    @flow
    async def thrice(text):
        answers = [r.text for r in await asyncio.gather(*(a.run(text) for _ in range(3)))]
        await c.run(answers)
        return answers

    await failure(client.run(thrice, "x", id=id))
    result = await client.resume(id, thrice)
    assert (sorted(result.output), counts(models)) == (["0", "1", "2"], [3, 0, 2])
    assert models.calls("c")[0].prompt == models.calls("c")[1].prompt


@pytest.mark.parametrize("seed", range(3))
async def test_branches_that_make_identical_calls_in_any_order_pay_nothing_twice(
    client, models, failure, id, seed
):
    chance, numbers = random.Random(seed), itertools.count()
    models.on("*", lambda _: Say(str(next(numbers)), delay=chance.random() / 20))
    models.on("c", Fail(401), "C")

    @flow
    async def tangled(width):
        async def branch(n):
            await a.run(n)
            return (await a.run([n, (await b.run("the same")).text])).text

        return (await c.run(await asyncio.gather(*map(branch, range(width))))).text

    await failure(client.run(tangled, 6, id=id))
    await client.resume(id, tangled)
    assert counts(models) == [12, 6, 2]


async def test_an_edited_prompt_runs_that_step_again_and_no_earlier_one(
    client, models, failure, id
):
    models.on("a", "A").on("b", "B", "new B").on("c", Fail(401), "C")
    await failure(client.run(abc, "x", id=id))
    await client.resume(id, compose("abc", a, b.using(instructions="Be brief."), c))
    assert (counts(models), models.calls("c")[1].prompt) == ([1, 2, 2], "new B")


async def test_an_edited_function_runs_again_but_a_new_timeout_redoes_nothing(client, models, id):
    models.on("*", "a text of 22 characters")

    @step
    def judge(text):
        return len(text) > 20

    assert (await client.run(compose("p", a, judge), "x", id=id)).output is True

    @step(timeout=5)
    def judge(text):
        return len(text) > 20  # the same

    result = await client.resume(id, compose("p", a.using(timeout=9, max_tokens=99), judge))
    assert [stage.resumed for stage in result.stages] == [True, True]

    @step
    def judge(text):
        return len(text) > 50

    assert (await client.resume(id, compose("p", a, judge))).output is False
    assert counts(models) == [1, 0, 0]


@pytest.mark.parametrize("stage", [2, "b"])
async def test_from_a_stage_runs_it_and_the_later_ones_afresh_once(client, models, id, stage):
    models.on("*", "always the same")
    await client.run(abc, "x", id=id)
    await client.resume(id, abc, from_stage=stage)
    await client.resume(id, abc)
    assert counts(models) == [1, 2, 2]
    with pytest.raises(UsageError, match=r'no stage "bb"\. Did you mean "b"'):
        await client.resume(id, abc, from_stage="bb")


async def test_a_cancelled_run_keeps_its_finished_calls(client, models, failure, id):
    models.on("a", "A").on("b", Stall(), "B").on("c", "C")
    handle = await client.start(abc, "x", id=id)
    await models.wait_for(lambda: models.calls("b"))
    await handle.cancel()
    partial = await failure(handle.result())
    assert (partial.status, len(partial.stages), await handle.status()) == (
        "cancelled",
        1,
        "cancelled",
    )
    assert models.calls("b")[0].disconnected
    assert ((await client.resume(id, abc)).output, counts(models)) == ("C", [1, 2, 1])


async def test_a_run_whose_process_left_is_taken_over(home, client, models, id):
    models.on("a", "A").on("b", Stall(), "B").on("c", "C")
    async with connect(home=home, settings=models.settings) as first:
        await first.start(abc, "x", id=id)
        await models.wait_for(lambda: models.calls("b"))
    assert ((await client.resume(id)).output, counts(models)) == ("C", [1, 2, 1])


async def test_starting_an_id_again_attaches_returns_or_resumes(client, models, failure, id):
    gate = Gate()
    models.on("a", Say("A", until=gate)).on("b", "B").on("c", Fail(401), "C")
    handles = await asyncio.gather(*(client.start(abc, "x", id=id) for _ in range(2)))
    gate.open()
    assert [(await failure(handle.result())).error.kind for handle in handles] == ["auth"] * 2
    assert (await client.run(abc, "x", id=id)).output == "C"
    assert (await client.run(abc, "x", id=id)).output == "C"
    assert counts(models) == [1, 1, 2]
    with pytest.raises(UsageError, match="another step or input"):
        await client.run(abc, "y", id=id)


async def test_two_resumes_at_once_make_each_call_once(client, models, failure, id):
    models.on("a", "A").on("b", "B").on("c", Fail(401), Say("C", delay=0.1))
    await failure(client.run(abc, "x", id=id))
    results = await asyncio.gather(client.resume(id, abc), client.resume(id, abc))
    assert ([r.output for r in results], counts(models)) == (["C", "C"], [1, 1, 2])


async def test_a_resume_asks_again_after_answers_that_broke_the_schema(client, models, failure, id):
    models.on("a", "no", "still no", "[1]")
    strict = a.using(output=list[int], repairs=1)
    assert (await failure(client.run(strict, "x", id=id))).error.kind == "invalid_output"
    assert ((await client.resume(id, strict)).output, counts(models)) == ([1], [3, 0, 0])


async def test_temporals_own_reset_carries_on_without_repeating_a_call(client, models, failure, id):
    models.on("a", "A").on("b", "B").on("c", Fail(401), "C")
    await failure(client.run(abc, "x", id=id))
    events = (await client.temporal.get_workflow_handle(id).fetch_history()).events
    tasks = [
        e.event_id for e in events if e.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
    ]
    await client.temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=client.temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=id),
            workflow_task_finish_event_id=tasks[1],
            request_id=id,
            reason="test",
        )
    )
    assert ((await client.handle(id).result()).output, counts(models)) == ("C", [1, 1, 2])


async def test_resuming_an_unknown_run_says_so(client):
    with pytest.raises(RunNotFound, match='no run "nope"'):
        await client.resume("nope")


async def test_a_resume_by_id_alone_runs_that_runs_own_step(client, models, failure, id):
    def repeating(times):
        return pipeline("p").step(a).step(lambda text: text * times)

    models.on("a", Fail(401), "A")
    await failure(client.run(repeating(2), "x", id=id))
    gc.collect()
    sibling = repeating(5)
    with pytest.raises(UsageError, match="another step or input"):
        await client.run(sibling.using(name="q"), "x", id=id)
    assert (await client.resume(id)).output == "AA"
