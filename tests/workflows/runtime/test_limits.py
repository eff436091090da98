import asyncio
from collections import Counter

import pytest
from temporalio.client import WorkflowFailureError

from stretto import DefinitionError, RunFailed, UsageError, flow, loop, step

calls = Counter()


@step
async def count(number: int) -> int:
    calls[number] += 1
    return number + 1


@step
async def length(text: str) -> int:
    return len(text)


@flow
async def wide(width: int) -> int:
    return sum(result.output for result in await asyncio.gather(*map(count.run, range(width))))


@flow
async def heavy(width: int) -> int:
    texts = (f"{number:03}".ljust(100_000, "x") for number in range(width))
    return sum(result.output for result in await asyncio.gather(*map(length.run, texts)))


@flow
async def idle(number: int) -> int:
    return number


@flow
async def idle_gather(width: int) -> int:
    return len(await asyncio.gather(*map(idle.run, range(width))))


@flow
async def square(width: int) -> int:
    return sum(r.output for r in await asyncio.gather(*map(idle_gather.run, [width] * width)))


@step
def nest(depth: int) -> list:
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()


async def to_the_end(client, step, input, id):
    """The result, and how often the run had to be resumed."""
    handle = await client.start(step, input, id=id)
    for resumes in range(10):
        try:
            return await handle.result(), resumes
        except RunFailed as failure:
            assert failure.error.kind == "limit", failure
            assert "Resume it" in failure.error.message
        handle = await client.start_resume(id, step)
    pytest.fail("resuming made no headway")


async def test_a_hundred_inputs_of_100_kb_at_once_finish(client):
    assert (await client.run(heavy, 100)).output == 100 * 100_000


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("width", [2100, 14_000])
async def test_a_wide_gather_finishes_by_itself(client, id, width):
    result, resumes = await to_the_end(client, wide, width, id)
    assert result.output == sum(range(width + 1))
    assert calls == Counter(range(width))
    assert resumes == 0


@pytest.mark.slow
async def test_gathers_inside_a_gather_are_spread_over_workflow_tasks(client, id):
    result, resumes = await to_the_end(client, square, 140, id)
    assert (result.output, resumes) == (140 * 140, 0)


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_a_long_loop_finishes_by_itself(client, id):
    long = loop(count, until=lambda number: number == 3500, max_iterations=3500)
    result, resumes = await to_the_end(client, long, 0, id)
    assert (result.output, resumes) == (3500, 0)
    assert calls == Counter(range(3500))


async def test_an_input_over_32_mb_is_refused_before_a_run_starts(client, id):
    with pytest.raises(UsageError, match="32 MB is the most"):
        await client.run(length, "x" * 33 * 2**20, id=id)
    with pytest.raises(UsageError, match="there is no run"):
        await client.handle(id).status()


@pytest.mark.parametrize("depth", [102, 5000])
async def test_an_input_that_is_nested_too_deep_is_refused(client, depth):
    with pytest.raises(DefinitionError, match="nested over 100"):
        await client.run(length, nest(depth))


async def test_the_deepest_value_passes_through_a_map_and_a_deeper_one_fails_its_row(client):
    result = await client.run(nest.map(on_error="collect"), [100, 220])
    assert result.output[0].output == nest(100)
    assert "nested over 100" in result.output[1].error.message


async def test_a_plain_clients_input_is_held_to_the_same_depth(client, standing_worker, id):
    async with standing_worker([length]) as queue:
        with pytest.raises(WorkflowFailureError) as failure:
            await client.temporal.execute_workflow("length", nest(150), id=id, task_queue=queue)
    assert "nested over 100" in failure.value.cause.message
