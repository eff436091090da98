import asyncio
import random
from collections import Counter

import pytest
from pydantic import BaseModel

from stretto import (
    Agent,
    Budget,
    DefinitionError,
    File,
    Row,
    RunFailed,
    flow,
    pipeline,
    step,
)
from stretto.testing import Fail, Gate, Say, Stall

echo = Agent("echo", model="openai:echo")

# More than 50 slots need shards, however few the rows are.
here_and_in_shards = pytest.mark.parametrize("concurrency", [5, 60], ids=["here", "shards"])
ROWS = [f"r{n}" for n in range(60)]


class Ticket(BaseModel):
    id: str
    text: str = ""


@step
def measure(ticket: Ticket) -> Ticket:
    if ticket.text == "bad":
        raise ValueError("a bad row")
    return Ticket(id=ticket.id, text=str(len(ticket.text)))


def prompts(models):
    return Counter(request.prompt for request in models.requests if request.finished)


@here_and_in_shards
async def test_outputs_keep_the_order_of_the_rows(client, models, concurrency):
    chance = random.Random(1)
    models.on("echo", lambda r: Say(r.prompt.upper(), delay=chance.random() / 20))
    result = await client.run(echo.map(concurrency=concurrency), ROWS)
    assert result.output == [row.upper() for row in ROWS]
    assert result.usage.input_tokens == 10 * len(ROWS)


async def test_no_rows_give_no_outputs(client):
    assert (await client.run(echo.map(), [])).output == []


async def test_collect_gives_a_typed_row_for_each(client):
    tickets = [Ticket(id="a", text="xy"), Ticket(id="b", text="bad")]
    result = await client.run(measure.map(key=lambda t: t.id.upper(), on_error="collect"), tickets)
    good, bad = result.output
    assert good == Row(key="A", status="completed", output=Ticket(id="a", text="2"))
    assert (bad.key, bad.status, bad.output) == ("B", "failed", None)
    assert "a bad row" in bad.error.message


@here_and_in_shards
async def test_a_failed_row_lets_the_rest_finish_and_alone_is_retried(
    client, models, id, concurrency
):
    models.on("echo", "ok").on(lambda r: r.prompt == "r3", Fail(400), "mended")
    each = echo.map(concurrency=concurrency)
    with pytest.raises(RunFailed, match=r"1 of 60 rows failed\. Row 4: ") as failure:
        await client.run(each, ROWS, id=id)
    assert Counter(row["status"] for row in failure.value.result.output) == {
        "completed": 59,
        "failed": 1,
    }
    assert (await client.resume(id, each)).output[3] == "mended"
    assert prompts(models) == Counter(ROWS)


@here_and_in_shards
async def test_stop_cancels_the_rows_in_flight(client, models, concurrency):
    models.on("echo", Stall()).on(lambda r: r.prompt == "r1", Fail(400))
    with pytest.raises(RunFailed, match="Row 2: "):
        await client.run(echo.map(concurrency=concurrency, on_error="stop"), ROWS)
    await models.wait_for(lambda: all(request.ended_at for request in models.requests))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": 1}, {"id": 2}, {"id": "1"}], 'row 3 repeats the key "1" of row 1'),
        ([{"id": 1}, {"ID": 2}], 'row 2 has no field "id"'),
        ([{"id": 1}, {"id": " "}], "row 2 has an empty key"),
        ("prose", "not a valid list"),
    ],
)
async def test_bad_keys_are_reported_before_anything_is_spent(client, models, rows, message):
    with pytest.raises(RunFailed, match=message):
        await client.run(echo.map(key="id"), rows)
    assert not models.requests


def test_a_concurrency_of_nothing_is_refused():
    with pytest.raises(DefinitionError, match="concurrency"):
        echo.map(concurrency=0)


@pytest.mark.parametrize("before", [8, 55], ids=["grows into shards", "in shards"])
async def test_unchanged_rows_are_not_paid_again_when_the_list_changes(client, models, id, before):
    def job(rows):
        return pipeline("job").step(lambda _: rows).step(echo.map(concurrency=60))

    models.on("echo", lambda request: request.prompt)
    await client.run(job(ROWS[:before]), "", id=id)
    changed = ["first", *ROWS[:2], "mended", *ROWS[3:]]
    assert (await client.resume(id, job(changed))).output == changed
    assert (await client.resume(id, job(ROWS))).output == ROWS
    assert prompts(models) == Counter([*ROWS, "first", "mended"])


async def test_identical_rows_and_identical_maps_each_get_an_answer_of_their_own(
    client, models, id
):
    each = echo.map(concurrency=60)

    @flow
    async def twice(rows: list[str]) -> list[list[str]]:
        return [result.output for result in await asyncio.gather(each.run(rows), each.run(rows))]

    models.on("echo", *map(str, range(102)))
    first = (await client.run(twice, ["same"] * 51, id=id)).output
    assert sorted(map(int, first[0] + first[1])) == list(range(102))
    assert (await client.resume(id, twice)).output == first
    assert len(models.requests) == 102


async def test_concurrency_holds_over_shards_and_a_straggler_idles_no_slots(client, models):
    straggler, crowd, rows = Gate(), Gate(), [f"r{n}" for n in range(270)]
    models.on("echo", lambda r: Say("ok", until=crowd if int(r.prompt[1:]) >= 250 else None))
    models.on(lambda r: r.prompt == "r0", Say("late", until=straggler))
    handle = await client.start(echo.map(concurrency=12), rows)
    await models.wait_for(lambda: len(models.requests) >= 261, timeout=60)
    crowd.open()
    await models.wait_for(lambda: len(models.requests) == 270, timeout=60)
    straggler.open()
    assert (await handle.result()).output[:2] == ["late", "ok"]
    spans = [(request.started_at, request.ended_at) for request in models.requests]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) == 12


@pytest.mark.parametrize("rows", [40, 300], ids=["here", "shards"])
async def test_a_budget_holds_over_the_whole_map_and_a_higher_one_carries_on(
    client, models, id, rows
):
    models.on("echo", "ok")
    each, inputs = echo.map(concurrency=5, on_error="collect"), [f"r{n}" for n in range(rows)]
    with pytest.raises(RunFailed, match="used up its budget") as failure:
        await client.run(each, inputs, id=id, budget=Budget(tokens=15 * 20))
    assert 20 <= len(models.requests) <= 25
    last = failure.value.result.output[-1]
    assert (last["status"], last["error"]["kind"]) == ("cancelled", "budget")
    with pytest.raises(RunFailed, match="used up its budget"):
        await client.resume(id, each, budget=Budget(tokens=15 * 30))
    assert 30 <= len(models.requests) <= 35
    assert set(prompts(models).values()) == {1}


async def test_a_rows_own_budget_stops_only_that_row(client, models):
    models.on("echo", "ok").on("echo", Say("long", usage=(500, 5)), prompt="dear")
    two = pipeline("two").step(echo).step(echo).using(budget=Budget(tokens=100))
    result = await client.run(two.map(concurrency=1, on_error="collect"), ["dear", "cheap"])
    assert [row.status for row in result.output] == ["failed", "completed"]


async def test_a_refused_key_ends_all_shards_with_that_reason(client, models):
    models.on("echo", Fail(401))
    with pytest.raises(RunFailed) as failure:
        await client.run(echo.map(concurrency=52), list(range(2000)))
    assert {row["error"]["kind"] for row in failure.value.result.output} == {"auth"}
    assert len(models.requests) < 70


async def test_each_row_gets_its_own_files_and_leaves_them_in_its_folder(client):
    @step
    def shout(file: File) -> File:
        return File.from_text("loud.txt", file.read_text().upper())

    files = [File.from_text(f"{name}.txt", name) for name in "ab"]
    result = await client.run(shout.map(key="path"), files)
    assert {file.path: file.read_text() for file in result.files} == {
        "a.txt/loud.txt": "A",
        "b.txt/loud.txt": "B",
    }


async def test_shards_use_up_no_delegation_depth(client, models):
    models.on("echo", "ok")
    nested, rows = echo.map(), ["x"]
    for _ in range(9):
        nested, rows = nested.map(concurrency=60, name="level"), [rows] + [[]] * 50
    assert (await client.run(nested, rows)).text.count('"ok"') == 1
