import asyncio
import random

import pytest

from stretto import Agent, flow
from stretto.activities.runtime.grouping import Groups
from stretto.testing import Gate, Say


@pytest.mark.parametrize("seed", range(20))
async def test_all_that_join_a_group_go_on_in_their_order_whoever_is_cancelled(seed):
    dice, groups, gone = random.Random(seed), Groups(), []
    ends = [asyncio.Event() for _ in range(200)]

    async def report(number):
        async with groups.leaving_together("one workflow"):
            await ends[number].wait()
        gone.append(number)

    tasks = [asyncio.create_task(report(number)) for number in range(200)]
    for number, end in enumerate(ends):
        end.set()
        await asyncio.sleep(dice.choice([0] * 20 + [0.002]))
        if dice.random() < 0.1:
            dice.choice(tasks[max(0, number - 5) : number + 1]).cancel()
    await asyncio.wait(tasks)
    assert gone == [number for number, task in enumerate(tasks) if not task.cancelled()]


async def test_an_answer_among_many_slow_calls_does_not_wait_for_them(client, models, eventually):
    gate = Gate()
    models.on("slow", Say("late", until=gate)).on("quick", "soon").on("next", "went on")
    slow, quick, after = (Agent(name, model=f"openai:{name}") for name in ("slow", "quick", "next"))

    @flow
    async def crowd(text: str) -> int:
        waiting = asyncio.gather(*(slow.run(f"{text} {number}") for number in range(30)))
        await after.run((await quick.run(text)).text)
        return len(await waiting)

    async def went_on():
        return any(request.model == "next" for request in models.requests)

    handle = await client.start(crowd, "x")
    await eventually(went_on)
    gate.open()
    assert (await handle.result()).output == 30
