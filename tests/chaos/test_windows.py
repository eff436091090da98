"""Between a call's start and its commit: nothing is repeated, unapproved or free of charge."""

from contextlib import suppress

import pytest
import temporalio.bridge.worker

from stretto import Agent, connect, pipeline, race, step
from stretto.testing import Gate, Say, Stall, Use

TOKENS = 5
"""The output of each scripted answer."""
done = []


@step
def post(text: str) -> str:
    done.append(text)
    return f"posted {text}"


@step(approval=True)
def pay(text: str) -> str:
    done.append(f"paid {text}")
    return "paid"


a, b = Agent("a", model="openai:a", tools=[post, pay]), Agent("b", model="openai:b")
both = pipeline("both").step(a).step(b)
rivals = race("rivals", [Agent("quick", model="openai:quick"), both])


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()


@pytest.fixture(params=["private", "shared"])
async def caller(request, client, home, models, standing_worker):
    if request.param == "private":
        yield client
        return
    async with (
        standing_worker([a, both, rivals]) as queue,
        connect(home=home, settings=models.settings, task_queue=queue) as opened,
    ):
        yield opened


@pytest.fixture
def fail_task(monkeypatch):
    """The first workflow task with `cue` in its commands fails, once `meanwhile` is done."""
    encode = temporalio.bridge.worker.encode_completion

    def arrange(cue, meanwhile):
        failed = []

        async def or_fail(completion, *given, **options):
            if not failed and cue in completion.SerializeToString():
                failed.append(completion.run_id)
                await meanwhile()
                raise OSError("the test fails this workflow task")
            return await encode(completion, *given, **options)

        monkeypatch.setattr(temporalio.bridge.worker, "encode_completion", or_fail)
        return failed

    return arrange


async def until(models, condition):
    """Or it has had time enough: a worker may choose to give a call no head start."""
    with suppress(TimeoutError, AssertionError):
        await models.wait_for(condition, 20)


def answered(models, count):
    return until(models, lambda: sum(each.finished for each in models.requests) >= count)


async def test_a_failed_task_repeats_neither_its_effect_nor_its_call(
    caller, models, fail_task, history, id
):
    models.on("a", Use("post", {"text": "x"}), "done")
    failed = fail_task(b"posted x", lambda: answered(models, 2))
    result = await caller.run(a, "go", id=id)
    assert failed
    assert (result.text, done, len(models.requests)) == ("done", ["x"], 2)
    assert result.usage.output_tokens == 2 * TOKENS
    await history(id)


async def test_a_message_that_comes_during_a_failed_task_is_read_and_every_call_is_charged(
    caller, models, fail_task, plain, id
):
    async def meanwhile():
        await answered(models, 2)
        await plain.get_workflow_handle(id).signal("message", "in French")

    models.on("a", Use("post", {"text": "x"}), lambda request: f"after {request.prompt}")
    fail_task(b"posted x", meanwhile)
    result = await caller.run(a, "go", id=id)
    assert (result.text, done) == ("after in French", ["x"])
    assert result.usage.output_tokens == len(models.requests) * TOKENS


async def test_a_call_in_flight_that_a_message_has_overtaken_is_stopped(
    caller, models, fail_task, plain, id
):
    async def meanwhile():
        await until(models, lambda: len(models.requests) == 2)
        await plain.get_workflow_handle(id).signal("message", "in French")

    def reply(request):
        return "en français" if request.prompt == "in French" else Stall("in Eng")

    models.on("a", Use("post", {"text": "x"}), reply)
    fail_task(b"posted x", meanwhile)
    result = await caller.run(a, "go", id=id)
    assert (result.text, done) == ("en français", ["x"])
    await models.wait_for(lambda: all(request.ended_at for request in models.requests), 60)


async def test_a_call_of_a_task_that_a_cancel_overtakes_is_kept_for_the_resume(
    caller, models, fail_task, failure, plain, id
):
    async def meanwhile():
        await answered(models, 2)
        await plain.get_workflow_handle(id).cancel()

    models.on("a", "from a").on("b", "from b")
    fail_task(b"both/b", meanwhile)
    cancelled = await failure(caller.run(both, "go", id=id))
    assert cancelled.usage.output_tokens == len(models.requests) * TOKENS
    result = await caller.resume(id, both)
    assert result.text == "from b"
    assert [request.model for request in models.requests if request.finished] == ["a", "b"]
    assert result.usage.output_tokens == 2 * TOKENS


@pytest.mark.parametrize("loser", ["from b", Stall("from")], ids=["answered", "in flight"])
async def test_a_loser_that_only_a_failed_task_started_is_charged(
    caller, models, fail_task, plain, history, eventually, id, loser
):
    async def has_won():
        run = await plain.get_workflow_handle(id).describe()
        return not run.raw_description.pending_activities

    async def meanwhile():
        await until(models, lambda: models.calls("b"))
        await answered(models, 1 + (loser == "from b"))
        gate.open()
        await eventually(has_won)

    models.on("quick", Say("won", until=(gate := Gate()))).on("a", "from a").on("b", loser)
    fail_task(b"both/b", meanwhile)
    result = await caller.run(rivals, "go", id=id)
    assert result.text == "won"
    if loser == "from b":
        assert result.usage.output_tokens == len(models.requests) * TOKENS
    else:
        assert result.usage.estimated == bool(models.calls("b"))
    await history(id)


async def test_without_a_cache_an_effect_waits_for_its_approval_and_nothing_is_repeated(
    home, models, standing_worker, eventually, id
):
    models.on("a", Use("post", {"text": "x"}), Use("pay", {"text": "y"}), "done")
    async with (
        standing_worker([a], max_cached_workflows=0) as queue,
        connect(home=home, settings=models.settings, task_queue=queue) as caller,
    ):
        handle = await caller.start(a, "go", id=id)
        [request] = await eventually(handle.approvals)
        assert done == ["x"]
        await handle.approve(request)
        result = await handle.result()
    assert (done, len(models.requests)) == (["x", "paid y"], 3)
    assert result.usage.output_tokens == 3 * TOKENS
