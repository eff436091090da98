"""Stretto's workers as a client without Stretto sees them."""

import asyncio
import logging

import pytest
from temporalio.client import Client, WorkflowFailureError

from stretto import Agent, Context, Result, compose, connect, saved, step
from stretto.testing import Fail, Gate, Say, Stall

a, b = (Agent(name, model=f"openai:{name}") for name in "ab")
chain = compose("chain", a, b)


@step
def long_enough(result: Result) -> bool:
    return len(result.text) > 5


@step
def whoami(_, ctx: Context):
    return ctx.values["user"]


@pytest.fixture
async def execute(client, standing_worker, id):
    plain = await Client.connect(client.temporal.service_client.config.target_host)
    async with standing_worker([a, b, chain, long_enough, whoami]) as queue:
        yield lambda type, *arguments: plain.execute_workflow(
            type, args=arguments, id=id, task_queue=queue
        )


async def test_a_steps_name_is_a_workflow_type_that_returns_plain_json(execute, models, id):
    models.on("a", "A").on("b", "B" * 100_000)
    result = await execute("chain", "text")
    assert (result["id"], result["status"], result["output"]) == (id, "completed", "B" * 100_000)
    assert (result["winner"], result["attempts"], result["error"], result["files"]) == (
        None,
        [],
        None,
        [],
    )
    assert result["stages"][0].keys() >= {"type", "name", "selected_case", "duration_ms", "resumed"}
    assert (result["usage"]["input_tokens"], result["usage"]["cost_usd"]) == (20, None)


async def test_the_fixed_type_takes_a_step_an_input_and_options(execute):
    order = {"step": "whoami", "input": "x", "budget": {"tokens": 5}, "context": {"user": 7}}
    assert (await execute("stretto.run", order))["output"] == 7


@pytest.mark.parametrize(
    ("type", "first", "steps"),
    [
        ("failover", Fail(503), ["a", "b"]),
        ("race", Stall(), ["a", "b"]),
        ("cascade", "short", [{"step": "a", "accept": "long_enough"}, "b"]),
    ],
)
async def test_a_shape_is_put_together_from_step_names(execute, models, type, first, steps):
    models.on("a", first).on("b", "the answer")
    result = await execute(type, {"steps": steps, "input": "x"})
    assert (result["winner"], result["text"], len(result["attempts"])) == ("b", "the answer", 2)


@pytest.mark.parametrize(
    ("type", "arguments", "message"),
    [
        ("chian", ["x"], 'Did you mean "chain"'),
        ("chain", ["x", "y"], "one argument"),
        ("race", [{"steps": [], "input": "x"}], "no candidates"),
        ("race", [{"steps": ["a"], "inptu": "x"}], "inptu"),
        ("race", ["just text"], '"steps"'),
        ("stretto.run", ["x"], "can't be read"),
    ],
)
async def test_a_bad_start_fails_with_its_cause(execute, type, arguments, message):
    with pytest.raises(WorkflowFailureError) as raised:
        await execute(type, *arguments)
    assert message in raised.value.cause.message


async def test_a_failed_run_closes_as_failed_and_stretto_resumes_it(
    execute, client, models, eventually, id
):
    models.on("a", "A", Fail(400)).on("b", Fail(401), "B")
    with pytest.raises(WorkflowFailureError) as raised:
        await execute("chain", "x")
    cause = raised.value.cause
    assert (cause.type, cause.details[0]["error"]["step"]) == ("auth", "chain/b")
    with pytest.raises(WorkflowFailureError):  # a plain restart knows nothing of the first run
        await execute("chain", "x")

    async def indexed():
        return (await client.temporal.count_workflows(f"WorkflowId = '{id}'")).count == 2

    await eventually(indexed)
    assert ((await client.resume(id)).output, len(models.calls("a"))) == ("B", 2)


async def test_a_run_keeps_its_plan_when_a_newer_worker_takes_over(
    home, models, standing_worker, id
):
    gate = Gate()
    models.on("a", Say("A", until=gate)).on("b", "B")
    async with connect(home=home, task_queue=id) as remote:
        async with standing_worker([chain], queue=id):
            handle = await remote.start("chain", "x")
            await models.wait_for(lambda: models.calls("a"))
        gate.open()
        async with standing_worker([compose("chain", b, b, b)], queue=id):
            result = await handle.result()
    assert [stage.name for stage in result.stages] == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize("as_saved", [False, True])
async def test_a_run_without_a_worker_says_so(home, models, standing_worker, caplog, id, as_saved):
    models.on("a", "A")
    async with connect(home=home, task_queue=None if as_saved else id) as remote:
        with caplog.at_level(logging.WARNING, "stretto"):
            waiting = asyncio.create_task(
                remote.run(saved("a", task_queue=id) if as_saved else "a", "x")
            )
            await models.wait_for(lambda: "waiting for a worker" in caplog.text)
        async with standing_worker([a], queue=id):
            assert (await waiting).text == "A"
