import asyncio
import contextlib
from typing import Annotated

import pytest
from pydantic import AfterValidator

from stretto import Agent, Context, File, Input, RunFailed, UsageError, compose, connect, race, step
from stretto.testing import Fail, Gate, Say, Use
from stretto.workers.local_server.command import DYNAMIC_CONFIG
from stretto.workers.local_server.server import stop_server


@pytest.fixture
def published():
    return []


@pytest.fixture
def publish(published):
    @step(approval=True)
    def publish(text: str) -> str:
        published.append(text)
        return f"published {text}"

    return publish


def boss(*tools):
    return Agent("boss", model="openai:boss", tools=tools)


async def test_each_answer_reaches_its_own_call_once(
    client, models, publish, published, eventually
):
    models.on("boss", [Use("publish", {"text": text}) for text in "abc"], "done")
    handle = await client.start(boss(publish), "x")
    a, b, c = await eventually(handle.approvals)
    assert (await handle.status(), c.path, c.input) == ("waiting", "boss/publish", {"text": "c"})
    plain = client.temporal.get_workflow_handle(handle.id)
    await plain.signal("approve", {"junk": True})
    await plain.signal("approve", c.id)
    await handle.approve(c)
    await plain.signal("deny", c.id)
    await handle.deny(b, "not yet")
    with pytest.raises(UsageError, match="already denied"):
        await handle.approve(b)
    with pytest.raises(UsageError, match="no open approval"):
        await handle.approve("nope")
    await handle.approve(a)
    await handle.result()
    assert sorted(published) == ["a", "c"]
    assert models.requests[1].tool_results == [
        "published a",
        'the approval for "publish" was denied: not yet',
        "published c",
    ]


async def test_of_two_opposite_answers_at_once_the_later_is_refused(
    client, publish, published, eventually
):
    handle = await client.start(publish, "x")
    [request] = await eventually(handle.approvals)
    yes, no = await asyncio.gather(
        handle.approve(request), handle.deny(request), return_exceptions=True
    )
    with contextlib.suppress(RunFailed):
        await handle.result()
    accepted, refused = (yes, no) if published else (no, yes)
    assert accepted is None
    assert isinstance(refused, UsageError)


async def test_a_gate_two_delegations_deep_is_answered_by_the_root_id(
    home, client, models, publish, published, eventually, history, id
):
    inner = Agent("inner", model="openai:inner", tools=[publish])
    middle = Agent("middle", model="openai:middle", tools=[inner])
    models.on("boss", Use("middle", {"input": "x"}), "done").on(
        "middle", Use("inner", {"input": "x"}), "ok"
    )
    models.on("inner", Use("publish", {"text": "deep"}), "ok")
    handle = await client.start(boss(middle), "x", id=id)
    async with connect(home=home) as other:
        [request] = await eventually(other.handle(id).approvals)
        await other.handle(id).approve(request.id)
    await handle.result()
    assert (request.path, published) == ("boss/middle/inner/publish", ["deep"])
    await history(id)


async def test_always_lasts_for_the_run_and_no_longer(client, models, publish, published):
    asked = []
    for _ in range(2):
        models.on(
            "boss",
            [Use("publish", {"text": t}) for t in "ab"],
            Use("publish", {"text": "c"}),
            "done",
        )
        await client.run(boss(publish), "x", on_approval=lambda r: asked.append(r) or "always")
    assert (len(asked), len(published)) == (2, 6)


async def test_a_denied_stage_fails_the_run_and_a_resume_asks_again(
    client, publish, published, failure, id
):
    chain = compose("p", step(str.upper, name="shout"), publish)

    async def no(request):
        return False

    assert (await failure(client.run(chain, "x", id=id, on_approval=no))).error.kind == "denied"
    assert (await client.resume(id, chain, on_approval=lambda _: True)).output == "published X"
    assert (await client.resume(id, chain, on_approval=no)).output == "published X"
    assert published == ["X"]


async def test_an_answer_given_while_no_worker_is_up_is_kept(
    home, client, models, publish, eventually, id
):
    async with connect(home=home, settings=models.settings) as first:
        [request] = await eventually((await first.start(publish, "x", id=id)).approvals)
    assert await client.handle(id).status() == "waiting"
    await client.handle(id).approve(request)
    assert (await client.resume(id, publish)).output == "published x"


async def test_a_losers_request_is_withdrawn(client, models, publish, published, eventually):
    won, ended = Gate(), Gate()
    inner = Agent("inner", model="openai:inner", tools=[publish])
    models.on("boss", Use("inner", {"input": "x"})).on("inner", Use("publish", {"text": "x"}))
    models.on("quick", Say("won", until=won)).on("last", Say("done", until=ended))
    chain = compose(
        "p", race("r", [boss(inner), "openai:quick"]), Agent("last", model="openai:last")
    )
    handle = await client.start(chain, "x")
    await eventually(handle.approvals)
    won.open()

    async def running():
        return await handle.status() == "running"

    await eventually(running)
    assert (await handle.approvals(), published) == ([], [])
    ended.open()
    await handle.result()


async def test_a_tool_cant_switch_off_a_steps_own_approval(client, models, publish, published):
    models.on("boss", Use("publish", {"text": "x"}), "done")
    await client.run(boss(publish.as_tool(approval=False)), "x", on_approval=lambda _: False)
    assert published == []


def dropping(region, dropped):
    @step(approval=True)
    def drop(table: str) -> str:
        dropped.append(region)
        return table

    return drop


@pytest.mark.parametrize("alike", [False, True])
async def test_always_covers_one_step_and_never_a_namesake(client, models, alike):
    models.on("*", "ok")
    eu, us = (dropping(region, []) for region in ("eu", "eu" if alike else "us"))
    one, other = (Agent("a", model="openai:a", instructions=i, approval=True) for i in "12")
    asked = []
    chain = compose("p", eu, us, eu, one, other, one)
    await client.run(chain, "t", on_approval=lambda r: asked.append(r.path) or "always")
    assert asked == ["p/drop", "p/drop#2", "p/a", "p/a#2"]


async def test_a_yes_outlasts_a_mended_function_but_not_another_context_or_file(
    client, failure, id
):
    def wiping(error):
        @step(approval=True)
        def wipe(given: Input, ctx: Context) -> str:
            raise error(ctx.values["env"])

        return wipe

    asked = []

    async def run(error, env, content):
        files = [File.from_text("list.txt", content)]
        chain = compose("p", lambda text: Input(text, files=files), wiping(error))
        yes = lambda request: asked.append((env, content)) or True  # noqa: E731
        await failure(client.run(chain, "x", id=id, context={"env": env}, on_approval=yes))

    await run(KeyError, "staging", "a")
    await run(OSError, "staging", "a")
    await run(OSError, "prod", "a")
    await run(OSError, "prod", "b")
    assert asked == [("staging", "a"), ("prod", "a"), ("prod", "b")]


async def test_a_caller_with_no_callback_is_told_once_what_waits_with_its_files(
    client, publish, eventually, capsys
):
    given = Input("Send \x1b[2J\x9b", files=[File.from_text("payroll.csv", "a,b")])
    handle = await client.start(publish, given)
    ending, said = asyncio.create_task(handle.result()), []
    [request] = await eventually(handle.approvals)
    assert [(file.path, file.read_text()) for file in request.files] == [("payroll.csv", "a,b")]
    await eventually(lambda: asyncio.sleep(0, said.append(capsys.readouterr().err) or said[-1]))
    await handle.approve(request)
    await ending
    text = "".join(said) + capsys.readouterr().err
    assert text.count(f"stretto approve {handle.id} {request.id}") == 1
    assert ("payroll.csv (3 bytes)" in text, "\x1b" in text, "\x9b" in text) == (True, False, False)


@pytest.mark.slow
@pytest.mark.parametrize("delegated", [False, True])
async def test_after_always_rows_stop_asking_the_root_also_in_a_resume(
    client, models, publish, published, failure, history, id, delegated
):
    rows = compose("rows", lambda _: list(map(str, range(400))), publish.map(concurrency=60), len)
    last = Agent("last", model="openai:last")
    models.on("boss", Use("rows", {"input": "x"}), "done").on("last", Fail(401), "ok")
    chain = compose("p", boss(rows.as_tool(approval=False)) if delegated else rows, last)
    asked = []
    always = lambda request: asked.append(request) or "always"  # noqa: E731
    await failure(client.run(chain, "x", id=id, on_approval=always))
    signals = [
        e.HasField("workflow_execution_signaled_event_attributes") for e in await history(id)
    ]
    assert sum(signals) < 100
    await client.resume(id, chain, on_approval=always)
    assert (len(asked), len(published)) == (1, 400)


@pytest.mark.slow
async def test_temporals_limit_on_signals_is_named(models, publish, failure, tmp_path, monkeypatch):
    monkeypatch.setitem(DYNAMIC_CONFIG, "history.maximumSignalsPerExecution", 5)
    try:
        async with connect(home=tmp_path, settings=models.settings) as client:
            wide = publish.map(concurrency=60, on_error="stop")
            result = await failure(client.run(wide, list(map(str, range(60)))))
    finally:
        stop_server(tmp_path)
    assert (result.error.kind, "as many signals" in result.error.message) == ("limit", True)


async def test_an_edit_is_checked_used_told_to_the_model_and_kept_for_a_resume(
    client, models, eventually, failure, id
):
    refunds = []

    @step(approval=True)
    def refund(order: int, amount: Annotated[int, AfterValidator(_even)]) -> str:
        refunds.append((order, amount))
        return "refunded"

    models.on("boss", Use("refund", {"order": 7, "amount": 50}), Fail(401), "done")
    handle = await client.start(boss(refund), "x", id=id)
    [request] = await eventually(handle.approvals)
    for wrong, why in [
        ({"order": 8}, "amount"),
        ({"order": 8, "amount": 3}, "odd"),
        ("8", "object"),
    ]:
        with pytest.raises(UsageError, match=f"stays open.*{why}"):
            await handle.approve(request, input=wrong)
    plain = client.temporal.get_workflow_handle(id)
    await plain.signal("approve", {"id": request.id, "input": {"order": 9, "amount": 5}})
    await plain.signal("approve", {"id": request.id, "inptu": {"order": 9, "amount": 6}})
    await plain.signal("approve", {"id": request.id, "input": {"order": 8, "amount": 20}})
    with pytest.raises(UsageError):
        await handle.approve(request)
    await failure(handle.result())
    await client.resume(id, boss(refund), on_approval=lambda _: False)
    assert {step.action for step in await client.plan_resume(id, boss(refund))} == {"reuse"}
    assert refunds == [(8, 20)]
    [told] = models.requests[-1].tool_results
    assert told.startswith('A person changed your input to {"amount":20,"order":8}')
    assert told.endswith("refunded")


def _even(number):
    if number % 2:
        raise ValueError("it is odd")
    return number


@pytest.mark.parametrize("given", ["x", Input("Note", data={"n": 1})])
async def test_a_stages_input_is_edited_in_the_form_that_is_shown(
    client, models, eventually, given
):
    models.on("*", lambda request: request.prompt)
    handle = await client.start(Agent("a", model="openai:a", approval=True), given)
    [request] = await eventually(handle.approvals)
    await handle.approve(request, input="y" if given == "x" else {**request.input, "data": 2})
    assert (await handle.result()).text == ("y" if given == "x" else "Note\n\n2")


async def test_an_edit_given_while_no_worker_is_up_is_kept(
    home, client, models, publish, eventually, id
):
    async with connect(home=home, settings=models.settings) as first:
        [request] = await eventually((await first.start(publish, "x", id=id)).approvals)
    await client.handle(id).approve(request, input="y")
    assert (await client.resume(id, publish)).output == "published y"
