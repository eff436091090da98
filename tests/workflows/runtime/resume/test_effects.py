"""No effect happens twice unasked."""

import asyncio

import pytest

from stretto.testing import Fail, Use

SHOP = '''
    FEE = 1
    @step
    def charge(x, ctx: Context):
        """Takes teh money."""
        did("charge", x, FEE)
        return f"paid {x}"
    @step
    def mail(x):
        did("mail", x)
        return f"sent {x}"
'''


def shop(app, main):
    app.write(f"{SHOP}\n    main = {main}\n")


def stopped(result):
    assert (result.status, result.error.kind) == ("failed", "changed"), result.error
    return result.error


async def test_a_docstring_charges_nobody_and_a_real_edit_asks(app, models):
    models.on("last", Fail(401))
    shop(app, "compose('main', charge, mail, last)")
    await app.run()
    app.edit("teh", "the")
    assert (await app.run()).error.kind == "auth"
    app.edit("FEE = 1", "FEE = 2"), app.edit('"mail", x', '"mail", x, "!"')
    assert await app.plan() == {"charge": "changed", "mail": "changed", "last": "unknown"}
    error = stopped(await app.run())
    assert error.step == "main/charge"
    assert "a change in FEE" in error.message
    for flag in ("--redo", "--keep"):
        assert f"stretto resume {app.id} {flag} main/charge {flag} main/mail" in error.message
    assert app.effects == ["charge x 1", "mail paid x"]
    await app.resume(keep=["charge"], redo=["mail"])
    models.on("last", "done")
    app.edit('"last", model', '"last", instructions="Mended.", model')
    assert (await app.resume()).text == "done"
    assert app.effects == ["charge x 1", "mail paid x", "mail paid x !"]
    app.edit("FEE = 2", "FEE = 3")
    assert stopped(await app.resume()).step == "main/charge"


async def test_an_unfinished_effect_keeps_its_key_and_only_redo_and_from_change_it(app):
    app.write("""
        @step(name="main")
        def main(x, ctx: Context):
            did(ctx.idempotency_key)
            return 1 / 0
    """)
    await app.run()
    app.edit("1 / 0", "'one'")
    assert (await app.run()).text == "one"
    app.edit("'one'", "'two'")
    assert (await app.run(redo=["main"])).text == "two"
    await app.resume(from_stage="main")
    await app.resume()
    first, second, *later = app.effects
    assert (first, len({first, *later}), len(later)) == (second, 3, 2)


AGAIN = {
    "another input": ("Write.", "Rewrite.", "mail"),
    "renamed": ("writer, mail", "writer, mail.using(name='post')", "post"),
    "moved": ("writer, mail", "writer, compose('inner', mail)", "inner/mail"),
    "moved forward": ("writer, mail", "mail, writer", "mail"),
}


@pytest.mark.parametrize(("old", "new", "path"), AGAIN.values(), ids=AGAIN)
@pytest.mark.parametrize("choice", ["redo", "keep"])
async def test_an_effect_that_would_be_repeated_stops_the_run(app, old, new, path, choice):
    shop(app, "compose('main', writer, mail, last)")
    await app.run()
    app.edit(old, new)
    assert stopped(await app.run()).step == f"main/{path}"
    assert app.effects == ["mail Write.x"]
    result = await app.run(**{choice: [path]})
    assert result.status == "completed"
    app.edit('"last", model', '"last", instructions="Later.", model')
    assert (await app.run()).text == result.text
    assert len(app.effects) == {"redo": 2, "keep": 1}[choice]
    assert choice == "redo" or "sent Write.x" in result.text


@pytest.mark.parametrize("contest", ["failover", "race", "cascade"])
async def test_a_contest_with_a_new_input_reuses_the_calls_whose_own_is_the_same(
    app, models, contest
):
    shop(app, f"compose('main', writer, {contest}('c', [compose('inner', mail, last)]))")
    first = await app.run()
    app.edit("Write.", "Rewrite.")
    stopped(await app.run())
    assert (await app.run(keep=["mail"])).text == first.text
    app.edit("Rewrite.", "Write again.")
    assert (await app.run(keep=["mail"])).text == first.text
    assert (app.effects, len(models.calls("last"))) == (["mail Write.x"], 1)


async def test_a_new_agent_that_can_act_waits_for_another_branch_to_come_to_its_own(app, models):
    models.on("clerk", lambda request: "done" if request.tool_results else Use("mail", {"x": "a"}))
    app.write(f"""{SHOP}
    clerk = Agent("clerk", model="openai:clerk", tools=[mail])
    @flow
    async def main(x):
        async def old():
            return await clerk.run(x)
        async def new():
            return None
        await asyncio.gather(new(), old())
    """)
    await app.run()
    app.edit("return await clerk", "await writer.run(x)\n        return await clerk")
    app.edit("return None", "return await Agent('new', model='openai:last', tools=[charge]).run(x)")
    assert (await app.run()).status == "completed"
    assert app.effects == ["mail a"]


async def test_a_new_effect_beside_the_recorded_ones_is_no_reason_to_stop(app):
    shop(app, "pipeline('main').step(writer).step(mail, prompt='fixed')")
    await app.run()
    app.edit(".step(writer)", ".step(charge).step(writer)")
    assert (await app.run()).status == "completed"
    assert app.effects == ["mail fixed", "charge x 1"]


async def test_taking_the_other_branch_stops_the_run(app):
    shop(app, "pipeline('main').branch(lambda x: 'a', {'a': charge, 'b': mail})")
    await app.run()
    app.edit("lambda x: 'a'", "lambda x: 'b'")
    assert '"main/charge", which has acted' in stopped(await app.run()).message


CATCHERS = {
    "failover": "failover('main', [charge, mail])",
    "race": "race('main', [charge])",
    "map": "compose('main', lambda x: [x], charge.map(on_error='collect'))",
    "wide map": "compose('main', lambda x: [x] * 60, "
    "charge.map(on_error='collect', concurrency=60))",
    "flow": "flow(catching, name='main')",
}


@pytest.mark.parametrize("main", CATCHERS.values(), ids=CATCHERS)
async def test_nothing_catches_a_change(app, main):
    app.write(f"""{SHOP}
    async def catching(x):
        try:
            return await charge.run(x)
        except BaseException:
            await asyncio.gather(mail.run(x), return_exceptions=True)
            return "fine"
    main = {main}
    """)
    assert (await app.run()).status == "completed"
    before = app.effects
    app.edit("FEE = 1", "FEE = 2")
    assert stopped(await app.run()).step.endswith("charge")
    assert (await app.run(keep=["charge"])).status == "completed"
    assert (await app.run()).status == "completed"
    assert app.effects == before


@pytest.mark.parametrize("rows", [4, 60])
async def test_rows_may_be_added_or_removed_but_not_swapped_unasked(app, rows):
    shop(app, f"compose('main', lambda x: list(range(0, {rows})), mail.map(concurrency=60))")
    await app.run()
    app.edit(f"0, {rows}", f"0, {rows + 1}")
    assert (await app.run()).status == "completed"
    assert len(app.effects) == rows + 1
    app.edit(f"0, {rows + 1}", f"1, {rows + 2}")
    stopped(await app.run())
    assert (await app.run(redo=["mail"])).status == "completed"
    assert sorted(app.effects) == sorted(f"mail {n}" for n in range(rows + 2))


async def test_a_flow_that_no_longer_asks_for_an_effect_stops(app, models):
    app.write(f"""{SHOP}
    async def after(agent, to):
        await agent.run(to)
        await mail.run(to)
    @flow
    async def main(x):
        await asyncio.gather(after(last, "ann"), after(writer, "bob"))
    """)
    models.on("last", _once_mailed(app), "ok")
    await app.run()
    app.edit("Write.", "Rewrite.")  # so that bob's branch is the slower one
    assert (await app.run()).status == "completed"
    assert app.effects == ["mail bob", "mail ann"]
    app.edit('"bob"', '"rob"')
    stopped(await app.run())


def _once_mailed(app):
    async def fail(request):
        while not app.effects:
            await asyncio.sleep(0.02)
        return Fail(401, delay=0.3)

    return fail


BANK = """
    def held():
        return 100 - 30 * open(LOG).read().count("withdraw")
    @step(read_only=True)
    def balance():
        did("balance")
        return held()
    @step
    def withdraw(amount: int):
        did("withdraw")
        return "ok"
    main = Agent("main", model="openai:teller", instructions="Serve.", tools=[balance, withdraw])
"""


def teller(models, *later):
    models.on("teller", Use("balance", {}), Use("withdraw", {"amount": 30}), *later)


async def test_an_unfinished_agent_that_has_acted_carries_on_from_its_transcript(app, models):
    teller(models, Fail(401), Use("balance", {}), lambda request: request.tool_results[-1])
    app.write(BANK)
    await app.run()
    app.edit("Serve.", "Serve well.")
    assert (await app.run()).text == "70"
    assert app.effects == ["balance", "withdraw", "balance"]
    assert [request.instructions for request in models.requests[3:]] == ["Serve well."] * 2
    assert (await app.run()).text == "70"
    assert len(models.requests) == 5


@pytest.mark.parametrize(
    ("old", "new"),
    [("Serve.", "Serve well."), ("100 - ", "200 - "), ('return "ok"', 'return "fine"')],
)
async def test_a_finished_agent_that_has_acted_is_not_asked_again_unbidden(app, models, old, new):
    teller(models, "done")
    app.write(BANK)
    await app.run()
    app.edit(old, new)
    assert await app.plan() == {"main": "changed"}
    stopped(await app.run())
    assert (await app.run(keep=["main"])).text == (await app.run()).text == "done"
    assert (len(models.requests), app.effects) == (3, ["balance", "withdraw"])
    app.edit('"main", model', '"main", temperature=0.5, model')
    stopped(await app.run())
    teller(models, "again")
    assert (await app.run(redo=["main"])).text == (await app.run()).text == "again"
    assert app.effects == ["balance", "withdraw"] * 2


async def test_an_agent_with_another_input_is_kept_or_redone_whole(app, models):
    teller(models, "done")
    app.write(
        BANK.replace('main = Agent("main"', 'bank = Agent("bank"')
        + "    main = compose('main', writer, bank)"
    )
    await app.run()
    app.edit("Write.", "Rewrite.")
    assert stopped(await app.run()).step == "main/bank"
    assert (await app.run(keep=["bank"])).text == (await app.run()).text == "done"
    assert (len(models.calls("teller")), app.effects) == (3, ["balance", "withdraw"])


async def test_a_delegates_effect_counts_as_its_parents(app, models):
    models.on("boss", Use("job", {"input": "y"}), "done")
    job = "compose('job', mail).as_tool(approval=False)"
    shop(app, f"Agent('main', model='openai:boss', tools=[{job}])")
    await app.run()
    app.edit("'main', model", "'main', instructions='Lead.', model")
    stopped(await app.run())
    assert (app.effects, len(models.requests)) == (["mail y"], 2)


async def test_an_agent_that_only_read_is_simply_asked_again(app, models):
    models.on("teller", Use("balance", {}), "old", Use("balance", {}), "new")
    app.write(BANK)
    await app.run()
    app.edit("Serve.", "Serve well.")
    assert ((await app.run()).text, app.effects) == ("new", ["balance"] * 2)


async def test_redoing_a_gated_step_asks_for_its_approval_again(app):
    asked = []
    shop(app, "compose('main', charge.using(approval=True))")
    await app.run(on_approval=lambda request: asked.append(request) or True)
    app.edit("FEE = 1", "FEE = 2")
    denied = await app.run(redo=["charge"], on_approval=lambda request: bool(asked.append(request)))
    assert (denied.error.kind, len(asked), app.effects) == ("denied", 2, ["charge x 1"])


async def test_an_export_remembers_effects_and_choices(app, tmp_path):
    shop(app, "compose('main', charge, mail)")
    await app.run()
    app.edit("FEE = 1", "FEE = 2")
    await app.run(keep=["charge"])
    app.edit('"mail", x', '"mail", x, "!"')
    async with app.connect() as client:
        await client.export(app.id, file := tmp_path / "run.stretto")
    async with app.connect(blobs=tmp_path / "elsewhere") as client:
        planned = await client.plan_resume_export(file)
        assert [step.action for step in planned] == ["reuse", "changed"]
        handle = await client.resume_export(file, id=f"{app.id}-copy", redo=["mail"])
        await handle.result()
    assert app.effects == ["charge x 1", "mail paid x", "mail paid x !"]


FALLBACK = """
    @step
    def primary(x):
        raise RuntimeError("down")
    @step(read_only=False)
    def backup(x):
        did("backup")
        return "by backup"
    @flow
    async def main(x):
        try:
            sent = await primary.run(x)
        except RunFailed as failure:
            sent = await backup.run(failure.error.message[:12])
        return await last.run(sent.text)
"""


async def test_a_caught_failure_stays_once_an_effect_has_followed_it(app, models):
    models.on("last", Fail(401), lambda request: request.prompt)
    app.write(FALLBACK)
    await app.run()
    app.edit('raise RuntimeError("down")', 'did("primary"); return "by primary"')
    assert (await app.run()).text == (await app.run()).text == "by backup"
    assert app.effects == ["backup"]
    assert (await app.run(redo=["primary"])).text == (await app.run()).text == "by primary"
    assert app.effects == ["backup", "primary"]


async def test_a_caught_failure_that_nothing_acted_on_is_tried_again(app):
    app.write(FALLBACK.replace("read_only=False", "read_only=True"))
    assert (await app.run()).text == "last(by backup)"
    app.edit('raise RuntimeError("down")', 'return "by primary"')
    assert (await app.run()).text == "last(by primary)"


async def test_leave_to_redo_one_agent_is_none_for_a_renamed_one(app, models):
    models.on("teller", lambda r: "done" if r.tool_results else Use("withdraw", {"amount": 30}))
    second = "    main = compose('main', one, lambda _: 'x', one.using(name='two'))"
    app.write(BANK.replace('main = Agent("main"', 'one = Agent("one"') + second)
    await app.run()
    app.edit("'main', one,", "'main', one.using(model='anthropic:teller'),")
    app.edit("'two'", "'three'")
    assert stopped(await app.run(redo=["one"])).step == "main/three"
    assert app.effects == ["withdraw"] * 3


@pytest.mark.parametrize("last_turn", ["done", Fail(401)], ids=["finished", "unfinished"])
async def test_a_renamed_agent_is_kept_with_its_delegates_and_tools(app, models, last_turn):
    models.on("boss", [Use("job", {"input": "y"}), Use("charge", {"x": 1})], last_turn, "done")
    tools = "[compose('job', mail).as_tool(approval=False), charge]"
    shop(app, f"compose('main', Agent('old', model='openai:boss', tools={tools}))")
    await app.run()
    app.edit("'old'", "'new'")
    stopped(await app.run())
    assert (await app.run(keep=["new"])).text == "done"
    assert sorted(app.effects) == ["charge 1 1", "mail y"]
