"""A budget counts the batch of an earlier run, whether or not an edit has abandoned it."""

import pytest

from stretto import Budget, pipeline
from stretto.testing import Gate, Say, Stall

from .test_paying_once import all_but_b, killed
from .test_within import CLAUDE, ROWS, agent, direct, shout, sizes

WIDE = [f"r{n}" for n in range(80)]
ONE_CALL = 0.00501


def writer(**options):
    return agent(CLAUDE, max_tokens=1000, **options)


def dear(request):
    """The first batch stays open, with all but one of its answers."""
    stalls = request.prompt == "r0" and request.instructions == "old"
    return Stall() if stalls else Say("ok", usage=(10, 1000))


async def killed_with_39(client, models, id, step, **options):
    models.on("*", dear)
    await killed(client, models, id, 39, step, WIDE, **options)
    assert sizes(models) == [40]


@pytest.mark.parametrize("within", ["6h", None], ids=["batched again", "now direct"])
async def test_an_abandoned_batch_counts_against_the_budget(
    client, models, failure, history, id, within
):
    old = writer(instructions="old").map(within="6h")
    await killed_with_39(client, models, id, old, budget=0.2)
    edited = writer(instructions="new").map(within=within)
    result = await failure(client.resume(id, edited))
    assert result.error.kind == "budget"
    assert 0.2 <= models.bill <= 0.2 + ONE_CALL
    assert result.usage.cost_usd == pytest.approx(models.bill)
    await history(id)
    result = await client.resume(id, edited, budget=1)
    assert result.output == ["ok"] * 80
    assert result.usage.cost_usd == pytest.approx(models.bill)


async def test_the_root_steps_budget_counts_it_in_every_later_run(client, models, failure, id):
    def rows(instructions):
        return writer(instructions=instructions).map(within="6h").using(budget=Budget(usd=0.2))

    await killed_with_39(client, models, id, rows("old"))
    for _ in range(2):
        assert (await failure(client.resume(id, rows("new")))).error.kind == "budget"
        assert 0.2 <= models.bill <= 0.2 + ONE_CALL


async def test_a_budget_that_comes_after_the_edit_counts_it_too(client, models, failure, id):
    models.on("*", lambda r: Stall() if r.instructions == "stuck" else dear(r))
    await killed(client, models, id, 39, writer(instructions="old").map(within="6h"), WIDE[:40])
    await client.start(writer(instructions="stuck").map(within="6h"), WIDE[:40], id=id)
    await models.wait_for(lambda: len(models.batches) == 2 and models.batches[1].polls, 60)
    await client.temporal.get_workflow_handle(id).terminate()
    paid = models.bill
    same = writer(instructions="stuck").map(within="6h")
    assert (await failure(client.resume(id, same, budget=0.05))).error.kind == "budget"
    assert (models.bill, sizes(models), direct(models)) == (paid, [40, 40], [])


async def test_an_edit_elsewhere_pays_for_no_answer_twice(client, models, id):
    def rows(instructions):
        last = writer(name="last", instructions=instructions)
        return pipeline("two").step(writer()).step(last).map(within="6h")

    models.on("*", lambda r: shout(r) if len(models.batches) > 1 else all_but_b(r))
    await killed(client, models, id, 2, rows("old"), ROWS, budget=1)
    result = await client.resume(id, rows("new"))
    assert (result.output, direct(models)) == (["A", "B", "C"], [])
    assert sorted(r.prompt for r in models.requests) == [*"ABCabbc"]
    assert result.usage.cost_usd == pytest.approx(models.bill)


async def test_without_an_edit_the_batch_goes_on(client, models, history, id):
    gate = Gate()
    models.on("*", Say("ok", until=gate))
    await killed(client, models, id, 0, writer().map(), ROWS, within="6h", budget=1)
    batch, polls = models.batches[0], models.batches[0].polls
    handle = await client.start(writer().map(), ROWS, within="6h", budget=2, id=id)
    await models.wait_for(lambda: batch.polls > polls + 2, 60)
    assert batch.status == "in_progress"
    gate.open()
    assert ((await handle.result()).output, sizes(models)) == (["ok"] * 3, [3])
    await history(id)


async def test_a_cancel_ends_the_wait_for_an_abandoned_batch(client, models, failure, id):
    gate = Gate()
    models.on("*", lambda r: Say("ok", until=gate if r.instructions == "old" else None))
    models.batches.slow_cancel = True
    await killed(client, models, id, 0, writer(instructions="old").map(), ROWS, within="6h")
    edited = writer(instructions="new").map()
    handle = await client.start(edited, ROWS, within="6h", budget=1, id=id)
    await models.wait_for(lambda: models.batches[0].status != "in_progress", 60)
    await handle.cancel()
    assert (await failure(handle.result())).status == "cancelled"
    assert (sizes(models), direct(models)) == ([3], [])
    gate.open()
    result = await client.resume(id, edited)
    assert (result.output, result.usage.cost_usd) == (["ok"] * 3, pytest.approx(models.bill))
