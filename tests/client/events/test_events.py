import asyncio
import random
from collections import defaultdict
from contextlib import aclosing

import pytest
from pydantic import TypeAdapter

from stretto import (
    Agent,
    Event,
    File,
    RunNotFound,
    TextDelta,
    UsageError,
    connect,
    failover,
    pipeline,
    step,
)
from stretto.testing import Cut, Fail, Gate, Say, Stall, Use

from ...activities.acp.acp_bot import bot_fixture  # noqa: F401

a, b, c = (Agent(name, model=f"openai:{name}") for name in "abc")


async def read(handle, cursor=None, follow=True):
    return [event async for event in handle.events(cursor, follow)]


async def until(events, wanted):
    seen = []
    async for event in events:
        seen.append(event)
        if wanted(event):
            return seen
    raise AssertionError(f"it never came: {seen}")


def recorded(events):
    """All but the text, whose pieces depend on when they are read."""
    return [e.model_dump(exclude={"cursor"}) for e in events if not e.type.startswith("text_")]


def texts(events):
    said = defaultdict(str)
    for event in events:
        if event.type.startswith("text_"):
            key = event.path, event.call
            said[key] = said[key] + event.text if event.type == "text_delta" else ""
    return sorted((path, text) for (path, _), text in said.items() if text)


def team(models):
    """Three child workflows side by side, one of them with a child of its own."""
    for name in "abc":
        models.on(name, Say(f"{name} says one two three", chunks=5, chunk_delay=0.02))
    inner = Agent("inner", model="openai:inner", tools=[c.as_tool(approval=False)])
    models.on("inner", Use("c", {"input": "x"}), "inner is done")
    tools = [each.as_tool(approval=False) for each in (a, b, inner)]
    models.on("boss", [Use(name, {"input": "x"}) for name in ("a", "b", "inner")], "all done")
    return Agent("boss", model="openai:boss", tools=tools)


TEAM_TEXTS = [
    ("boss", "all done"),
    ("boss/a", "a says one two three"),
    ("boss/b", "b says one two three"),
    ("boss/inner", "inner is done"),
    ("boss/inner/c", "c says one two three"),
]


async def test_a_finished_run_tells_its_story_in_order(client, models):
    models.on("a", Fail(529)).on("b", "hello")
    handle = await client.start(pipeline("p").step(failover("f", [a, b])), "x")
    result = await handle.result()
    events = await read(handle)
    assert [f"{e.type} {e.path}" for e in events] == [
        "run_started p",
        "step_started p",
        "stage_started p",
        "step_started p/f",
        "step_started p/f/a",
        "call_started p/f/a",
        "call_finished p/f/a",
        "step_finished p/f/a",
        "attempt_finished p/f",
        "step_started p/f/b",
        "call_started p/f/b",
        "text_delta p/f/b",
        "call_finished p/f/b",
        "step_finished p/f/b",
        "attempt_finished p/f",
        "step_finished p/f",
        "stage_finished p",
        "step_finished p",
        "run_finished p",
    ]
    assert events[6].status == "failed"
    assert (events[12].model, events[12].usage.output_tokens) == ("openai:b", 5)
    assert events[-1].result.text == result.text
    as_json = TypeAdapter(Event)
    assert [as_json.validate_json(event.model_dump_json()) for event in events] == events


async def test_nested_workflows_have_one_order_live_and_afterwards(client, models):
    handle = await client.start(team(models), "go")
    first, second = await asyncio.gather(read(handle), read(client.handle(handle.id)))
    later = await read(handle)
    assert recorded(first) == recorded(second) == recorded(later)
    assert texts(first) == texts(later) == TEAM_TEXTS
    started = {""}
    for event in first:
        if event.type == "step_started":
            assert event.parent in started
            started.add(event.span)
        assert event.span in started


async def test_more_children_than_are_read_ahead_keep_their_order(client, models):
    models.on("a", "done").on("boss", [Use("a", {"input": str(n)}) for n in range(20)], "all done")
    handle = await client.start(Agent("boss", model="openai:boss", tools=[a]), "go")
    await handle.result()
    later = await read(handle)
    assert await read(handle) == later
    ends = [e for e in later if (e.type, e.path) == ("call_finished", "boss/a")]
    assert len({e.call for e in ends}) == len(ends) == 20
    assert await read(handle, ends[9].cursor) == later[later.index(ends[9]) + 1 :]


async def test_a_reader_that_keeps_reconnecting_gets_everything_once(client, models):
    handle = await client.start(team(models), "go")
    dice, seen = random.Random(1), []
    while not seen or seen[-1].type != "run_finished":
        cursor = seen[-1].cursor if seen else None
        async with aclosing(handle.events(cursor, follow=dice.random() < 0.7)) as events:
            async for event in events:
                seen.append(event)
                if event.type == "text_delta" or dice.random() < 0.3:
                    break
    assert recorded(seen) == recorded(await read(handle))
    assert texts(seen) == TEAM_TEXTS
    assert await read(handle, seen[-1].cursor) == []


@pytest.mark.parametrize("far", [False, True], ids=["in-process", "through-heartbeats"])
async def test_text_arrives_during_the_call_and_is_void_if_it_fails(client, models, home, far):
    models.on("a", Stall("so far"))
    handle = await client.start(a, "x")
    async with connect(home=home) as other:
        events = (other.handle(handle.id) if far else handle).events()
        seen = await until(events, lambda event: isinstance(event, TextDelta))
        assert seen[-1].text == "so far"
        await handle.cancel()
        rest = [event async for event in events]
    assert [event.type for event in rest[:2]] == ["text_void", "call_finished"]
    assert rest[-1].status == "cancelled"
    assert recorded(await read(handle, seen[-1].cursor)) == recorded(rest)
    assert (await read(handle, seen[-1].cursor))[0].type == "text_void"


async def test_a_retry_never_doubles_text(client, models):
    models.on("a", Cut("half an ans", delay=0.2), Say("a whole answer", chunks=3))
    events = await read(await client.start(a, "x"))
    assert texts(events) == [("a", "a whole answer")]
    calls = [(e.attempt, e.status) for e in events if e.type == "call_finished"]
    assert calls == [(1, "failed"), (2, "completed")]


async def test_text_that_heartbeats_skip_comes_with_the_end(client, models, home):
    pieces = ["start ", "é" * 20_000, " end"]
    models.on("a", Say("".join(pieces), chunks=pieces, chunk_delay=0.5))
    handle = await client.start(a, "x")
    async with connect(home=home) as other:
        assert texts(await read(other.handle(handle.id))) == [("a", "".join(pieces))]


async def test_text_lost_with_its_worker_is_void(client, models, standing_worker, home, id):
    models.on("a", Stall("first try"), Say("second try", chunks=2))
    async with connect(home=home, task_queue=id) as far:
        async with standing_worker([a], id):
            events = (await far.start("a", "x")).events()
            seen = await until(events, lambda event: event.type == "text_delta")
        async with standing_worker([a], id):
            seen += [event async for event in events]
    assert "text_void" in [event.type for event in seen]
    assert texts(seen) == [("a", "second try")]


async def test_a_key_is_hidden_even_when_it_streams_in_pieces(client, models):
    key = models.env["OPENAI_API_KEY"]
    text = f"ask {key}{key} or sk-else, thanks"
    models.on("a", Say(text, chunks=list(text), chunk_delay=0.003, delay=0.1))
    events = await read(await client.start(a, "x"))
    deltas = [event.text for event in events if event.type == "text_delta"]
    assert len(deltas) > 1
    assert "".join(deltas) == "ask [secret][secret] or sk-else, thanks"


async def test_the_run_waits_for_no_reader_and_history_holds_no_deltas(client, models, history):
    gate = Gate()
    models.on("a", Say("word " * 2000, chunks=2000, until=gate)).on("b", "word")
    handle = await client.start(a, "x")
    events = handle.events()
    seen = await until(events, lambda event: event.type == "call_started")
    gate.open()
    await handle.result()
    assert texts(seen + [event async for event in events]) == [("a", "word " * 2000)]
    assert len(await history(handle.id)) == len(await history((await client.run(b, "x")).id))


async def test_approvals_tools_and_background_work_show_but_a_quiet_tool_does_not(client, models):
    tools = [
        a.as_tool(mode="background", approval=True),
        b.as_tool(stream_events=False, approval=False),
    ]
    models.on("a", "from a").on("b", "from b")
    models.on("boss", [Use("a", {"input": "x"}), Use("b", {"input": "y"})], "done")
    handle = await client.start(Agent("boss", model="openai:boss", tools=tools), "go")
    events = handle.events()
    seen = await until(events, lambda event: event.type == "approval_requested")
    so_far = await read(handle, follow=False)
    await handle.approve(seen[-1].approval)
    seen += [event async for event in events]
    assert recorded(so_far) == recorded(seen)[: len(recorded(so_far))]
    types = [event.type for event in seen]
    order = ["approval_requested", "approval_resolved", "background_started", "background_finished"]
    assert [each for each in types if each in order] == order
    assert {e.tool for e in seen if e.type == "tool_finished"} == {"a", "b"}
    assert {event.path for event in seen} == {"boss", "boss/a"}


async def test_a_coding_agents_own_tools_show_once(bot):
    bot.script(
        [
            ["say", "Let me look."],
            ["update", "tool_call", {"toolCallId": "1", "title": "ls", "rawInput": {"dir": "."}}],
            ["update", "tool_call_update", {"toolCallId": "1", "status": "completed"}],
            ["say", "One file."],
            ["end", "end_turn"],
        ]
    )
    async with bot.connect() as client:
        handle = await client.start(Agent("bot", model="acp:bot"), "x")
        for events in (await read(handle), await read(handle)):
            started, finished = (event for event in events if event.type.startswith("tool_"))
            assert (started.tool, started.arguments) == ("ls", {"dir": "."})
            assert (finished.type, finished.is_error) == ("tool_finished", False)
            assert texts(events) == [("bot", events[-1].result.text)]


async def test_files_and_events_after_a_resume(client, models, failure, id):
    @step
    def draw(text: str) -> File:
        return File.from_text("plot.txt", text)

    writer = Agent("writer", model="openai:writer", outputs=["notes.md"])
    models.on("writer", Use("write_file", {"path": "notes.md", "content": "hi"}), "written")
    boss = Agent("boss", model="openai:boss", tools=[writer.as_tool(approval=False)])
    models.on("boss", Use("writer", {"input": "x"}), "ok").on("a", Fail(401), "fine")
    job = pipeline("job").step(draw).step(boss, handoff="none").step(a, handoff="none")
    await failure(client.run(job, "x", id=id))
    last = (await read(client.handle(id)))[-1]
    await client.resume(id, job)
    files = await client.handle(id).files()
    made = [(file.source, file.path) for file in files]
    assert made == [("job/draw", "plot.txt"), ("job/boss/writer", "notes.md")]
    events = await read(client.handle(id), last.cursor)
    assert events[0].resumed
    assert [event.path for event in events if event.type == "call_started"] == ["job/a"]


@pytest.mark.slow
async def test_each_row_of_a_sharded_map_is_told_once(client, models):
    models.on("a", "ok")
    handle = await client.start(a.map(concurrency=120), [f"row {n}" for n in range(120)])
    events = await read(handle)
    assert sorted(e.index for e in events if e.type == "row_finished") == list(range(120))
    assert recorded(events) == recorded(await read(handle))


async def test_an_unknown_run_or_a_bad_cursor_is_refused(client):
    with pytest.raises(RunNotFound):
        await read(client.handle("no-such-run"))
    with pytest.raises(UsageError, match="is not a cursor"):
        await read(client.handle("no-such-run"), "yesterday")
