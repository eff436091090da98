"""A run's calls, with what they were sent, and two runs side by side."""

import asyncio
import base64
import json
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest

from stretto import Agent, compose, connect, flow, step
from stretto.client.archive.exports import unpacked
from stretto.client.inspecting.calls import Listing
from stretto.testing import Fail, Gate, Use
from stretto.workers.local_server.server import stop_server
from stretto.workflows.runtime.resume import rollover

RECORDED = Path(__file__).parents[2] / "recorded"
a, b = (Agent(name, model=f"openai:{name}", instructions=f"Be {name}.") for name in "ab")


@step(read_only=True)
def look(word: str, password: str = "") -> str:
    return word.upper()


@pytest.fixture(autouse=True)
def echoes(models):
    models.on("a", lambda request: f"a({request.prompt})")
    models.on("b", lambda request: f"b({request.prompt})")


@pytest.fixture
def indexed(eventually):
    """Earlier runs, and those that a deletion must spare, are found through an index that lags."""

    async def wait(client, id, runs):
        async def listed():
            found = await client.temporal.count_workflows(f"WorkflowId = '{id}'")
            return found.count >= runs

        await eventually(listed)

    return wait


def texts(call):
    return [message["text"] for message in call.request["messages"]]


async def test_an_agents_turns_tools_and_delegates_are_listed_as_they_were_sent(client, models, id):
    boss = Agent("boss", model="openai:boss", tools=[look, a.as_tool(approval=False)])
    uses = Use("look", {"word": "x"}), Use("a", {"input": "y"})
    models.on("boss", Fail(500, retry_after=0), *uses, "done")
    result = await client.run(boss, "task", id=id)
    calls = await client.handle(id).calls()
    assert [(call.path, call.model or call.kind) for call in calls] == [
        ("boss", "openai:boss"),
        ("boss/look", "function"),
        ("boss", "openai:boss"),
        ("boss/a", "openai:a"),
        ("boss", "openai:boss"),
    ]
    assert {(call.status, call.reused) for call in calls} == {("completed", False)}
    assert [call.tries for call in calls] == [2, 1, 1, 1, 1]
    assert sum(call.usage.output_tokens for call in calls) == result.usage.output_tokens
    assert texts(calls[-1]) == [message.text for message in models.requests[-1].messages]
    assert [tool["name"] for tool in calls[-1].request["tools"]] == ["look", "a"]
    assert (calls[1].request["data"], calls[1].response["output"]) == ({"word": "x"}, "X")
    assert (calls[3].request["instructions"], calls[3].response["text"]) == ("Be a.", "a(y)")


async def test_an_open_call_and_a_failed_one_show_what_they_asked(client, models, id, failure):
    gate = Gate()
    models.on("m", Fail(401, until=gate))
    handle = await client.start(Agent("agent", model="openai:m"), "x", id=id)
    await models.wait_for(lambda: models.requests, timeout=60)
    [call] = await handle.calls()
    assert (call.status, call.model, texts(call), call.response) == (
        "running",
        "openai:m",
        ["x"],
        None,
    )
    gate.open()
    await failure(handle.result())
    [ended] = await handle.calls()
    assert (ended.id, ended.status, ended.error.kind) == (call.id, "failed", "auth")


async def test_a_resume_lists_only_the_version_that_it_reused(client, models, id, indexed):
    await client.run(compose("main", a, b), "x", id=id)
    first = await client.handle(id).calls()
    await client.resume(id, compose("main", a.using(instructions="Else."), b))
    await client.resume(id, compose("main", a, b.using(instructions="Other.")))
    await indexed(client, id, 3)
    reused, made = await client.handle(id).calls()
    assert (reused.reused, made.reused) == (True, False)
    same = {"id", "model", "usage", "status", "request", "response"}
    assert reused.model_dump(include=same) == first[0].model_dump(include=same)
    assert made.request["instructions"] == "Other."


@pytest.fixture
def own_home(tmp_path):
    """A deletion reads every run of its server."""
    yield tmp_path
    stop_server(tmp_path)


async def test_a_sealed_fork_outlives_its_originals(own_home, models, id, monkeypatch, indexed):
    monkeypatch.setenv("STRETTO_ENCRYPTION_KEY", base64.b64encode(bytes(range(32))).decode())
    long, main = "x" * 20_000, compose("main", a, b)
    async with connect(home=own_home, settings=models.settings) as client:
        await client.run(main, long, id=id)
        await client.fork(id, f"{id}-b", main, from_stage="b")
        await client.fork(f"{id}-b", f"{id}-c", main)
        await indexed(client, f"{id}-c", 1)
        for gone in (id, f"{id}-b"):
            await client.delete(gone, grace=timedelta(0))
        await client.resume(f"{id}-c", main, budget={"tokens": 100})
        calls = await client.handle(f"{id}-c").calls()
    assert len(models.requests) == 3
    assert [(call.reused, texts(call)) for call in calls] == [
        (True, [long]),
        (True, [f"a({long})"]),
    ]


async def test_a_run_that_rolled_over_lists_each_call_once(client, models, id, monkeypatch):
    monkeypatch.setattr(rollover, "MAX_EVENTS", 100)
    models.on("m", *(Use("look", {"word": str(n)}) for n in range(15)), "done")
    agent = Agent("agent", model="openai:m", tools=[look], max_turns=100)
    handle = await client.start(agent, "x", id=id)
    await handle.result()
    assert (await client.temporal.get_workflow_handle(id).describe()).run_id != handle.run_id
    await client.fork(id, f"{id}-b", agent)
    made, reused = [await client.handle(each).calls() for each in (id, f"{id}-b")]
    assert Counter((call.kind, call.reused) for call in made) == {
        ("model", False): 16,
        ("function", False): 15,
    }
    assert [(call.id, call.request) for call in reused] == [
        (call.id, call.request) for call in made
    ]


async def test_no_secret_is_shown(client, models, id, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", secret := "t0ken-of-the-shop")
    models.on("m", Use("look", {"word": "x", "password": "hunter2"}), f"it is {secret}")
    agent = Agent("agent", model="openai:m", tools=[look], instructions=f"Use {secret}.")
    await client.run(agent, f"with {secret}", id=id, context={"user": "in-the-context"})
    await client.run(a, "x", id=f"{id}-b")
    calls, diff = await client.handle(id).calls(), await client.diff(id, f"{id}-b")
    shown = json.dumps([each.model_dump(mode="json") for each in (*calls, diff)])
    assert (secret in shown, "in-the-context" in shown) == (False, False)
    assert texts(calls[0]) == ["with [secret]"]
    assert calls[1].request["data"] == {"word": "x", "password": "[secret]"}


async def test_a_diff_pairs_the_rows_of_a_sharded_map(client, models, id):
    models.on("c", lambda request: "odd" if request.prompt == "a(7)" else f"b({request.prompt})")
    rows = [str(number) for number in range(51)]
    await client.run(compose("row", a, b).map(concurrency=51), rows, id=id)
    edited = compose("row", a, b.using(model="openai:c")).map(concurrency=51)
    await client.fork(id, f"{id}-b", edited)
    diff = await client.diff(id, f"{id}-b")
    first, second = diff.steps
    assert (first.status, first.outputs, first.a.reused, first.b.reused) == ("same", [], 0, 51)
    assert (second.path, second.status, second.changes) == (
        "row-map/row/b",
        "changed",
        ["its model"],
    )
    assert [(each.row, each.a, each.b) for each in second.outputs] == [("8", "b(a(7))", "odd")]
    assert (diff.b.usage.input_tokens, diff.b.paid.input_tokens) == (1020, 510)


async def test_a_diff_knows_a_row_that_has_moved(client, id):
    await client.run(a.map(), ["x", "y"], id=id)
    await client.run(a.map(), ["w", "x", "y"], id=f"{id}-b")
    [step] = (await client.diff(id, f"{id}-b")).steps
    assert [(each.row, each.a, each.b) for each in step.outputs] == [("1", None, "a(w)")]


@flow
async def thrice(words: list[str]) -> None:
    await asyncio.gather(*map(compose("row", a, b).run, words))


async def test_a_diff_pairs_each_use_of_a_step_in_a_flow(client, models, id):
    await client.run(thrice, ["x", "y", "z"], id=id)
    models.on("a", lambda request: "else" if request.prompt == "y" else f"a({request.prompt})")
    await client.run(thrice, ["z", "y", "x"], id=f"{id}-b")
    first, second = (await client.diff(id, f"{id}-b")).steps
    assert (first.changes, [(each.a, each.b) for each in first.outputs]) == ([], [("a(y)", "else")])
    assert [(each.a, each.b) for each in second.outputs] == [("b(a(y))", "b(else)")]


async def test_a_diff_names_added_and_removed_steps_and_a_changed_input(client, models, id):
    await client.run(compose("main", a, look), "x", id=id)
    await client.fork(id, f"{id}-b", compose("main", b, look))
    diff = await client.diff(id, f"{id}-b")
    assert {step.path: (step.status, step.changes) for step in diff.steps} == {
        "main/a": ("removed", []),
        "main/look": ("changed", ["its input"]),
        "main/b": ("added", []),
    }
    assert (diff.outputs.a, diff.outputs.b) == ("A(X)", "B(X)")


@pytest.mark.parametrize("name", ["delegation", "map", "tools"])
async def test_both_formats_list_the_same_calls(name, client, id):
    found = []
    for folder in (RECORDED, RECORDED / "format-2"):
        async with unpacked(client.connection, folder / f"{name}.stretto", id) as (export, *_):
            run = export.manifest.id, export.manifest.run_ids[-1]
            listing = await Listing.of(export, client.connection.blobs, *run)
        calls = [each.call for each in listing.found.values()]
        found.append(Counter((call.path, call.row, call.model, call.status) for call in calls))
    assert found[0] == found[1] != Counter()
