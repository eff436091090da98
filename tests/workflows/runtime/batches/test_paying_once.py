"""What a batch has answered is not paid for again, whatever becomes of its run."""

import pytest

from stretto import Agent, Budget, StrettoPlugin, connect
from stretto.core.data.settings import Provider
from stretto.testing import Gate, Say, Stall
from stretto.testing.batches import Batches
from stretto.workers.worker import make_worker

from ....chaos.relay import temporal_at
from .test_within import CLAUDE, GPT, ROWS, agent, answered, direct, left_at_provider, shout, sizes


async def killed(client, models, id, count, *arguments, **options):
    """The run ends with no chance to tidy up, once its batch has that many answers."""
    await client.start(*arguments, id=id, **options)
    await answered(models, count)
    await models.wait_for(lambda: models.batches[0].polls, 60)
    await client.temporal.get_workflow_handle(id).terminate()


def all_but_b(request):
    return Stall() if request.batched and request.prompt == "b" else shout(request)


@pytest.mark.parametrize(
    "edited",
    [agent().map(), agent(timeout=600).map(within="6h")],
    ids=["within is removed", "a timeout is added"],
)
async def test_a_call_that_no_longer_waits_takes_its_batchs_answer(
    client, models, history, id, edited
):
    models.on("*", all_but_b)
    await killed(client, models, id, 2, agent().map(within="6h"), ROWS)
    result = await client.resume(id, edited)
    assert (result.output, sizes(models), direct(models)) == (["A", "B", "C"], [3], ["b"])
    assert (models.batches[0].status, left_at_provider(models)) == ("cancelled", [])
    assert result.usage.cost_usd == pytest.approx(models.bill)
    await history(id)


async def test_a_batch_that_no_call_wants_any_more_is_cancelled_and_charged(client, models, id):
    models.on("*", all_but_b)
    await killed(client, models, id, 2, agent().map(within="6h"), ROWS)
    result = await client.resume(id, agent(instructions="Be brief.").map())
    assert direct(models) == ROWS
    assert models.batches[0].status != "in_progress"
    # On a slow machine the run may end before the batch does, and says so.
    assert result.usage.estimated or result.usage.cost_usd == pytest.approx(models.bill)


async def test_raising_max_tokens_after_a_cancel_keeps_the_whole_answers(
    client, models, failure, id
):
    def answer(request):
        if request.body["max_tokens"] == 10 and request.prompt != "a":
            return Stall() if request.prompt == "b" else Say("half", finish="length")
        return shout(request)

    models.on("*", answer)
    handle = await client.start(agent(CLAUDE, max_tokens=10).map(), ROWS, within="6h", id=id)
    await answered(models, 2)
    await handle.cancel()
    await failure(handle.result())
    result = await client.resume(id, agent(CLAUDE, max_tokens=100).map())
    assert (result.output, direct(models)) == (["A", "B", "C"], [])
    assert sorted(request.prompt for request in models.requests) == [*"abbcc"]
    assert result.usage.cost_usd == pytest.approx(models.bill)


@pytest.fixture
def accounts(models, monkeypatch):
    """Two keys, each of which sees only its own batches and files. `looks` lists whose they are."""
    books, looks = {"1": Batches(), "2": Batches()}, []

    async def serve(http, answering):
        looks.append(http.headers["authorization"][-1])
        return await books[looks[-1]].serve(http, answering)

    def settings(name):
        provider = Provider(base_url=f"{models.url}/v1", api_key=f"sk-0123456789abcdef-{name}")
        return models.settings.model_copy(update={"providers": {"own": provider}})

    monkeypatch.setattr(models.batches, "serve", serve)
    return books, looks, settings


async def test_a_worker_with_another_accounts_key_gives_up_no_batch(
    home, models, standing_worker, accounts, monkeypatch, id
):
    (books, looks, settings), writer = accounts, Agent("writer", model="own:m")
    monkeypatch.setattr("stretto.activities.models.batches.submission._DENIALS", 1)
    models.on("*", Say("done", until=(gate := Gate())))
    async with connect(home=home, task_queue=id) as starter:
        async with standing_worker([writer], id, settings("1")):
            handle = await starter.start(writer, "a", within="6h")
            await models.wait_for(lambda: books["1"] and books["1"][0].polls, 60)
        async with standing_worker([writer], id, settings("2")):
            await models.wait_for(lambda: looks.count("2") > 1 or books["2"], 60)
        gate.open()
        async with standing_worker([writer], id, settings("1")):
            assert (await handle.result()).output == "done"
    assert (len(models.requests), books["2"]) == (1, [])


async def test_two_workers_on_one_queue_submit_each_request_once(
    home, client, models, standing_worker, id
):
    models.on("*", shout)
    wide, rows = agent(GPT).map(concurrency=60, within="6h"), [f"r{n}" for n in range(60)]
    second = await temporal_at(client.temporal.service_client.config.target_host)
    blobs = client.connection.blobs
    plugin = StrettoPlugin([wide], settings=models.settings, blobs=blobs, dynamic=True)
    lazy = {"disable_eager_activity_execution": True}
    async with (
        standing_worker([wide], id, **lazy),
        make_worker(second, plugin, id, **lazy),
        connect(home=home, task_queue=id) as starter,
    ):
        result = await starter.run(wide, rows)
    assert result.output == [row.upper() for row in rows]
    assert (sum(sizes(models)), direct(models), left_at_provider(models)) == (60, [], [])
    assert result.usage.cost_usd == pytest.approx(models.bill)


@pytest.mark.parametrize(
    ("run", "own", "twice"),
    [(10**6, None, True), (3300, None, False), (None, 1100, False)],
    ids=["with room", "the run's is tight", "a step's is tight"],
)
async def test_nothing_is_paid_twice_past_a_budget(client, models, id, run, own, twice):
    gate = Gate()
    models.on("*", lambda r: Say("ok", usage=(10, 1000), until=gate if r.batched else None))
    models.batches.slow_cancel = True
    rows = agent(CLAUDE, max_tokens=1000, budget=own and Budget(tokens=own)).map()
    await killed(client, models, id, 0, rows, ROWS, within="6h", budget=run and Budget(tokens=run))
    batch, polls = models.batches[0], models.batches[0].polls
    handle = await client.start(rows, ROWS, within=1, id=id)
    # So many looks take longer than a late run waits for a batch.
    await models.wait_for(
        lambda: direct(models) == ROWS or (not twice and batch.polls > polls + 6), 60
    )
    gate.open()
    assert (await handle.result()).output == ["ok"] * 3
    assert direct(models) == ROWS * twice
