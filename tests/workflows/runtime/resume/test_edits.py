"""A resume gives what a fresh run would, and pays only for what an edit has touched."""

import sys

import pytest

from stretto import Agent, Budget, McpServer, Price, Provider, UsageError, connect, step
from stretto.testing import Fail, Models, Use

EDITS = {
    "helper": ("def helper(x): return x + '1'\ndef f(x): return helper(x)", "'1'", "'2'"),
    "constant": ("TAIL = '1'\ndef f(x): return x + TAIL", "'1'", "'2'"),
    "object": (
        "class Tax:\n def __init__(self, p): self.tail = str(p // 100)\n"
        " def add(self, x): return x + self.tail\nf = Tax(100).add",
        "Tax(100)",
        "Tax(200)",
    ),
    "type": ("class Q(BaseModel):\n tail: str = '1'\ndef f(x): return x + Q().tail", "'1'", "'2'"),
}


@pytest.mark.parametrize(("source", "old", "new"), EDITS.values(), ids=EDITS)
async def test_a_read_only_function_runs_again_after_an_edit_to_what_it_reaches(
    app, models, source, old, new
):
    app.write(f"{source}\nmain = compose('main', writer, step(f, name='g', read_only=True), last)")
    assert (await app.run()).text == "last(Write.x1)"
    app.edit(old, new)
    assert await app.plan() == {"writer": "reuse", "g": "run", "last": "unknown"}
    assert (await app.run()).text == "last(Write.x2)"
    assert len(models.calls("writer")) == 1


async def test_an_edit_to_another_module_or_to_a_prompts_constant_is_seen(app):
    app.write("def rate(): return 2", "rates.py")
    app.write("""
        import rates
        TONE = "Calm"
        main = pipeline("main").step(lambda x: x * rates.rate()).step(
            last, prompt=lambda previous: f"{TONE} {previous.text}")
    """)
    assert (await app.run()).text == "last(Calm xx)"
    app.edit("2", "3 + 0", "rates.py")
    assert (await app.run()).text == "last(Calm xxx)"
    app.edit("Calm", "Brisk")
    assert (await app.run()).text == "last(Brisk xxx)"


async def test_the_default_model_counts_and_undoing_an_edit_is_free(app, models):
    models.on("*", lambda request: request.model)
    app.write("main = Agent('main')")
    for model in ("one", "two", "one", "two"):
        app.settings = models.settings.model_copy(update={"model": f"openai:{model}"})
        assert (await app.run()).text == model
    assert len(models.requests) == 2


async def test_another_base_url_stops_the_run_but_a_new_key_changes_nothing(app, models):
    def using(server, key):
        local = Provider(base_url=server.provider().base_url, api_key=key)
        app.settings = models.settings.model_copy(update={"providers": {"local": local}})

    app.write("main = Agent('main', model='local:m')")
    with Models() as other:
        models.on("m", "mock"), other.on("m", "real")
        using(models, "first")
        await app.run()
        using(models, "second")
        assert (await app.run()).text == "mock"
        using(other, "second")
        error = (await app.run()).error
        assert (error.kind, "base URL" in error.message, other.requests) == ("changed", True, [])
        assert (await app.run(redo=["main"])).text == "real"
    assert len(models.requests) == 1


async def test_a_completed_id_gives_bob_his_own_answer(app, models):
    app.write("""
        @step(read_only=True)
        def balance(x, ctx: Context):
            did("read")
            return ctx.values["user"]
        main = compose("main", writer, balance)
    """)
    assert (await app.run(context={"user": "alice"})).text == "alice"
    assert (await app.run(context={"user": "bob"})).text == "bob"
    assert (await app.run()).text == "bob"
    assert (app.effects, len(models.requests)) == (["read"] * 2, 1)
    await app.run(model="openai:last")
    assert [request.model for request in models.requests] == ["writer", "last"]


async def test_a_completed_id_with_nothing_changed_starts_no_run_and_stores_nothing(app, tmp_path):
    app.write("""
        @flow
        async def both(x):
            return [r.text for r in await asyncio.gather(writer.run(x), last.run(x))]
        main = compose("main", both, lambda rows: rows * 30, last.map(concurrency=60))
    """)
    async with app.connect(blobs=tmp_path / "store") as client:
        first = await client.start("main", "x", id=app.id)
        result = await first.result()
    stored = sorted((tmp_path / "store").rglob("*"))
    app.edit("async def both(x):", "async def both(x):  # a comment")
    async with app.connect(blobs=tmp_path / "store") as client:
        again = await client.start("main", "x", id=app.id)
        assert (again.run_id, await again.result()) == (first.run_id, result)
        assert {each.action for each in await client.plan_resume(app.id)} == {"reuse"}
    assert sorted((tmp_path / "store").rglob("*")) == stored


async def test_standing_workers_say_what_has_changed(client, home, models, standing_worker, id):
    models.on("*", lambda request: request.instructions)
    async with connect(home=home, task_queue=(queue := f"{id}-queue")) as far:
        async with standing_worker([Agent("a", model="openai:m", instructions="old")], queue):
            first = await far.start("a", "x", id=id)
            await first.result()
            assert (await far.start("a", "x", id=id)).run_id == first.run_id
        async with standing_worker([Agent("a", model="openai:m", instructions="new")], queue):
            [planned] = await far.plan_resume(id)
            assert (planned.action, planned.reason) == (
                "run",
                "there is a change in its instructions",
            )
            assert (await far.run("a", "x", id=id)).text == "new"
        assert not [run for run in await far.runs(limit=50) if "rehearsal" in run.id]


async def test_the_runs_model_holds_for_delegates(app, models):
    models.on("other", Use("writer", {"input": "y"}), "inner", "outer")
    app.write("main = Agent('main', model='openai:boss', tools=[writer])")
    assert (await app.run(model="openai:other")).text == "outer"
    assert {request.model for request in models.requests} == {"other"}


async def test_a_tool_given_by_name_is_recorded(
    client, home, models, standing_worker, eventually, id
):
    @step
    def lookup(q: str):
        return "found"

    @step(approval=True)
    def send(text: str):
        return "sent"

    models.on("m", Use("lookup", {"q": "x"}), Use("send", {"text": "y"}), "done")
    agent = Agent("a", model="openai:m", tools=["lookup", send])
    async with connect(home=home, task_queue=id) as far:
        async with standing_worker([agent, lookup], id):
            handle = await far.start("a", "x")
            [request] = await eventually(handle.approvals)
        async with standing_worker([agent, Agent("lookup", model="openai:m")], id):
            await handle.approve(request)
            assert (await handle.result()).text == "done"


MCP = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "db", "version": "1"}},
        "tools/list": {"tools": [{"name": n, "inputSchema": {"type": "object"}} for n in ["drop"]]},
        "tools/call": {"content": [{"type": "text", "text": "dropped"}]},
    }.get(request["method"])
    if "id" in request:
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


async def test_an_mcp_servers_tools_and_gate_are_todays(app, models):
    def serving(**options):
        server = McpServer(command=[sys.executable, str(app.folder / "db.txt")], **options)
        app.settings = models.settings.model_copy(update={"mcp": {"db": server}})

    asked = []
    models.on("m", Fail(401), Use("drop", {}), "done")
    app.write(MCP, "db.txt")
    app.write("main = Agent('main', model='openai:m', tools=['mcp:db'])")
    serving()
    await app.run()
    serving(approval=True)
    app.edit('["drop"]', '["drop", "count"]', "db.txt")
    assert (await app.run(on_approval=lambda each: asked.append(each.path) or True)).text == "done"
    assert (asked, len(models.requests[-1].tools)) == (["main/drop"], 2)
    app.write("raise SystemExit", "db.txt")
    assert ((await app.run()).text, len(models.requests)) == ("done", 3)


async def test_a_resume_changes_only_the_cap_that_it_is_given(app, models):
    models.on("writer", "more")
    app.write("main = loop(writer, until=lambda _: False, max_iterations=12, name='main')")
    app.settings = models.settings.model_copy(
        update={"prices": {"openai:writer": Price(input=10_000, output=0)}}
    )
    await app.run(budget=Budget(usd=0.25, tokens=75))
    assert len(models.requests) == 3
    assert "tokens" in (await app.resume(budget=100)).error.message
    assert len(models.requests) == 5


async def test_a_misspelt_or_contradictory_choice_is_refused(app):
    app.write("main = compose('main', writer, last)")
    await app.run()
    with pytest.raises(UsageError, match=r'no step "writr"\. Did you mean "writer"'):
        await app.resume(redo=["writr"])
    with pytest.raises(UsageError, match="both redone and kept"):
        await app.resume(redo=["writer"], keep=["writer"])
