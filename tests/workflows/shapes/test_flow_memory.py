"""A resumed flow sees the same time, chance, timers and signals as it did before."""

import asyncio
import time
from collections.abc import Sequence
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.common import RawValue
from temporalio.worker import Worker

from stretto import Agent, RunFailed, compose, flow, step
from stretto.testing import Fail, Use

MINUTE = timedelta(minutes=1)


@pytest.fixture
def published():
    return []


@pytest.fixture
def publish(published):
    @step
    def publish(text: str) -> str:
        published.append(text)
        return text

    return publish


@pytest.fixture
def gates():
    """`await gates("a", "b")` fails once for each name, so each takes one resume."""
    passed = set()

    @step(read_only=True)
    def gate(name: str) -> str:
        if name not in passed:
            passed.add(name)
            raise ValueError(name)
        return name

    async def through(*names):
        for name in names:
            await gate.run(name)

    return through


def drawn():
    chance = workflow.random().random(), workflow.uuid4(), workflow.new_random().random()
    return f"{workflow.now()} {workflow.time()} {workflow.time_ns()} {chance}"


async def timers(history, id):
    events = await history(id)
    started = (event.timer_started_event_attributes for event in events)
    return [each.start_to_fire_timeout.ToMilliseconds() for each in started if each.timer_id]


async def test_time_and_chance_are_the_same_in_a_resume_of_a_resume(
    client, id, failure, history, publish, published, gates
):
    @flow
    async def post(text: str) -> list[str]:
        first = (await publish.run(drawn())).text
        await gates("a")
        second = (await publish.run(drawn())).text
        await gates("b")
        return [first, second]

    await failure(client.run(post, "x", id=id))
    await failure(client.resume(id, post))
    assert (await client.resume(id, post)).output == published
    assert len(set(published)) == 2
    assert published[0][:26] < published[1][:26]
    await history(id)


async def test_each_task_keeps_its_own_values_when_tasks_end_in_another_order(
    client, id, failure, publish, published, gates
):
    async def branch(n):
        if n == 0:
            await asyncio.sleep(0.3)
        await publish.run(f"{n} {drawn()}")

    @flow
    async def post(text: str) -> None:
        await asyncio.gather(branch(0), branch(1))
        await gates("a")

    await failure(client.run(post, "x", id=id))
    await client.resume(id, post)
    assert len(published) == len({each[2:] for each in published}) == 2


async def test_equal_rows_and_other_runs_draw_other_values_and_keep_them(
    client, id, failure, publish, published, gates
):
    @flow
    async def post(text: str) -> str:
        return (await publish.run(f"{workflow.uuid4()} {workflow.time_ns()}")).text

    @flow
    async def then(rows: list[str]) -> list[str]:
        await gates("a")
        return rows

    both = compose("both", post.map(), then)
    await failure(client.run(both, ["x", "x"], id=id))
    assert sorted((await client.resume(id, both)).output) == sorted(published)
    await client.run(both, ["x", "x"])
    assert len({each.split()[0] for each in published}) == len(published) == 4


async def test_a_delegated_flow_remembers_too(
    client, models, id, failure, publish, published, gates
):
    @flow
    async def post(text: str) -> str:
        await publish.run(drawn())
        await gates("a")
        return "done"

    models.on("boss", lambda r: Use("post", {"input": "x"}) if not r.tool_results else Fail(401))
    boss = Agent("boss", model="openai:boss", tools=[post.as_tool(approval=False)])
    await failure(client.run(boss, "x", id=id))
    await failure(client.resume(id, boss))
    assert len(published) == 1


async def test_starting_a_stage_afresh_draws_again(client, id, failure, gates):
    seen = []

    @step(read_only=True)
    def note(text: str) -> str:
        seen.append(text)
        return text

    @flow
    async def post(text: str) -> None:
        await note.run(str(workflow.uuid4()))
        await gates("a")

    once = compose("once", post)
    await failure(client.run(once, "x", id=id))
    await client.resume(id, once, from_stage="post")
    assert len(set(seen)) == 2


@pytest.mark.parametrize("sleep", [asyncio.sleep, workflow.sleep])
async def test_a_sleep_that_has_passed_is_not_slept_again(
    client, id, failure, history, gates, sleep
):
    @flow
    async def patient(text: str) -> None:
        await sleep(0.2)
        await gates("a")
        await sleep(0.1)

    await failure(client.run(patient, "x", id=id))
    await client.resume(id, patient)
    assert await timers(history, id) == [100]
    assert {each.action for each in await client.plan_resume(id, patient)} == {"reuse"}


async def test_a_sleep_that_was_cut_short_ends_when_it_would_have(client, id, history, eventually):
    @flow
    async def patient(text: str) -> None:
        await asyncio.sleep(600)

    async def sleeping():
        found = await client.temporal.get_workflow_handle(id).fetch_history()
        return any(event.HasField("timer_started_event_attributes") for event in found.events)

    await client.start(patient, "x", id=id)
    await eventually(sleeping)
    began = time.time()
    await client.temporal.get_workflow_handle(id).terminate()
    await asyncio.sleep(0.3)
    cut = time.time() - began
    handle = await client.start_resume(id, patient)
    await eventually(sleeping)
    await handle.cancel()
    with pytest.raises(RunFailed):
        await handle.result()
    assert 500_000 < (await timers(history, id))[0] <= 600_000 - cut * 1000


async def test_signals_come_again_each_at_its_place(
    client, id, failure, history, publish, published, gates, eventually
):
    @flow
    async def listening(text: str) -> list[int]:
        heard = []

        def hear(n: int) -> None:
            heard.append(n)

        workflow.set_signal_handler("n", hear)
        for count in (1, 2):
            await publish.run(f"before {count}: {heard}")
            await workflow.wait_condition(lambda count=count: len(heard) == count, timeout=60)
        await gates("a", "b")
        return heard

    handle = await client.start(listening, "x", id=id)
    for n in (1, 2):

        async def waiting(n=n):
            found = await client.temporal.get_workflow_handle(id).fetch_history()
            return sum(e.HasField("timer_started_event_attributes") for e in found.events) == n

        await eventually(waiting)
        await client.temporal.get_workflow_handle(id).signal("n", n * 10)
    await failure(handle.result())
    await failure(client.resume(id, listening))
    assert (await client.resume(id, listening)).output == [10, 20]
    assert published == ["before 1: []", "before 2: [10]"]
    await history(id)
    assert {each.action for each in await client.plan_resume(id, listening)} == {"reuse"}


async def test_a_signals_handler_may_run_steps_and_draw_values(
    client, id, failure, publish, published, gates
):
    @flow
    async def listening(text: str) -> None:
        done = []

        async def hear(name: str, arguments: Sequence[RawValue]) -> None:
            done.append(await publish.run(f"{name} {drawn()}"))

        workflow.set_dynamic_signal_handler(hear)
        await workflow.wait_condition(lambda: bool(done))
        await gates("a")

    handle = await client.start(listening, "x", id=id)
    await client.temporal.get_workflow_handle(id).signal("any")
    await failure(handle.result())
    await client.resume(id, listening)
    assert len(published) == 1


async def test_a_timeout_that_ended_the_run_starts_afresh(client, id, failure, history):
    @flow
    async def impatient(text: str) -> None:
        await workflow.wait_condition(lambda: False, timeout=0.2)

    await failure(client.run(impatient, "x", id=id))
    await failure(client.resume(id, impatient))
    assert await timers(history, id) == [200]


async def test_a_timeout_that_the_flow_acted_on_comes_again(
    client, id, failure, history, publish, published, gates
):
    tries = []

    @step(read_only=True)
    async def slow_once(text: str) -> str:
        tries.append(text)
        await asyncio.sleep(60 if len(tries) == 1 else 0)
        return "answer"

    @flow
    async def hedged(text: str) -> None:
        try:
            async with asyncio.timeout(1.5):
                text = (await slow_once.run(text)).text
        except TimeoutError:
            text = "gave up"
        await publish.run(text)
        await gates("a")

    await failure(client.run(hedged, "x", id=id))
    await client.resume(id, hedged)
    assert published == ["gave up"]
    assert len(tries) <= 1
    assert await timers(history, id) == []


async def test_a_timeout_that_was_lengthened_gets_its_chance(client, id):
    def waiting(seconds):
        @flow
        async def hedged(text: str) -> str:
            try:
                return await asyncio.wait_for(asyncio.sleep(2, "waited"), seconds)
            except TimeoutError:
                return "gave up"

        return hedged

    assert (await client.run(waiting(0.05), "x", id=id)).output == "gave up"
    assert (await client.resume(id, waiting(60))).output == "waited"


async def test_an_effect_that_a_flow_calls_directly_is_refused_before_it_runs(
    client, failure, publish, published
):
    @flow
    async def careless(text: str) -> str:
        return publish(text)

    error = (await failure(client.run(careless, "x"))).error
    assert "(await publish.run(x)).output" in error.message
    assert published == []


async def test_a_flow_may_call_what_cannot_act_directly(client):
    @step
    def double(n: int) -> int:
        return n * 2

    @step(read_only=True)
    def measure(n: int) -> int:
        return len(time.tzname) * 0 + n

    @flow
    async def inner(n: int) -> int:
        return measure(n)

    @flow
    async def outer(n: int) -> int:
        return double(await inner(n))

    assert (await client.run(outer, 2)).output == 4


@workflow.defn(sandboxed=False)
class Shipping:
    @workflow.run
    async def run(self, order: str) -> str:
        return await workflow.execute_activity("book", order, start_to_close_timeout=MINUTE)


async def test_its_own_activities_and_children_are_done_once(client, id, failure, gates):
    booked = []

    @activity.defn
    async def book(what: str) -> str:
        booked.append(what)
        return f"{what} {len(booked)}"

    @flow
    async def order(text: str) -> list[str]:
        options = {"task_queue": id, "start_to_close_timeout": MINUTE}
        seen = [await workflow.execute_activity(book, text, **options) for _ in range(2)]
        seen.append(await workflow.execute_child_workflow(Shipping.run, "box", task_queue=id))
        await gates("a", "b")
        return seen

    async with Worker(client.temporal, task_queue=id, workflows=[Shipping], activities=[book]):
        await failure(client.run(order, "x", id=id))
        await failure(client.resume(id, order))
        assert (await client.resume(id, order)).output == ["x 1", "x 2", "box 3"]
        assert (await client.run(order, "x", id=id)).output == ["x 1", "x 2", "box 3"]
    assert booked == ["x", "x", "box"]
