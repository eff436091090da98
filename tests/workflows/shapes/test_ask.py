"""A run asks a person, and takes only an answer that fits."""

import asyncio
import json

import pytest
from pydantic import BaseModel, field_validator

from stretto import Agent, UsageError, ask, compose, connect, parse_workflow, step
from stretto.testing import Fail, Use


class Payout(BaseModel):
    iban: str
    express: bool = False

    @field_validator("iban")
    @classmethod
    def _has_a_country(cls, iban):
        assert iban[:2].isalpha(), "it starts with a country"
        return iban


async def test_the_output_is_the_answer_and_a_wrong_one_leaves_it_open(client, eventually, history):
    handle = await client.start(ask(output=Payout), "Where to?")
    [question] = await eventually(handle.approvals)
    assert (question.kind, question.input) == ("question", "Where to?")
    assert await handle.status() == "waiting"
    with pytest.raises(UsageError, match="it starts with a country"):
        await handle.answer(question, {"iban": "12-3"})
    with pytest.raises(UsageError, match="is a question"):
        await handle.approve(question)
    assert [each.id for each in await handle.approvals()] == [question.id]
    await handle.answer(question, Payout(iban="DE12"))
    assert (await handle.result()).output == Payout(iban="DE12")
    with pytest.raises(UsageError, match="already"):
        await handle.answer(question, {"iban": "FR34"})
    await history(handle.id)


async def test_a_plain_client_may_send_anything_before_the_right_answer(client, eventually):
    handle = await client.start(ask(output=Payout), "Where to?")
    [question] = await eventually(handle.approvals)
    plain, id = client.temporal.get_workflow_handle(handle.id), question.id
    for junk in (None, 5, [id], id, {"id": id}, {"value": 1}, {"id": [], "value": 1}):
        await plain.signal("answer", junk)
    await plain.signal("approve", id)
    for value in (None, "DE12", {"iban": "12-3"}, {"iban": "DE12"}, {"iban": "FR34"}):
        await plain.signal("answer", {"id": id, "value": value})
    assert (await handle.result()).output == Payout(iban="DE12")
    refused = [e.problem async for e in handle.events() if e.type == "answer_refused"]
    assert len(refused) == 4
    assert "it starts with a country" in refused[-1]


async def test_an_answer_never_approves(client, eventually):
    handle = await client.start(step(str.upper, name="shout", approval=True), "x")
    [request] = await eventually(handle.approvals)
    plain = client.temporal.get_workflow_handle(handle.id)
    await plain.signal("answer", {"id": request.id, "value": "no"})
    assert [each.id for each in await handle.approvals()] == [request.id]
    await handle.approve(request)
    assert (await handle.result()).output == "X"


@pytest.mark.parametrize(
    ("output", "typed", "meant"),
    [(int, "5", 5), (bool, "Yes", True), (str, "5", "5"), ({"type": "array"}, "[1]", [1])],
)
async def test_typed_text_is_read_as_the_type_that_is_asked_for(client, output, typed, meant):
    result = await client.run(ask(output=output), "?", on_approval=lambda question: typed)
    assert result.output == meant


async def test_an_agent_two_levels_down_asks_and_a_resume_doesnt_ask_again(
    client, models, failure, id
):
    inner = Agent("inner", model="openai:inner", tools=[ask()])
    chain = compose("p", Agent("boss", model="openai:boss", tools=[inner]))
    models.on("boss", Use("inner", {"input": "x"}), Fail(401), "done")
    models.on("inner", Use("ask", {"input": "Which card?"}), "ok")
    asked = []

    def answer(question):
        asked.append((question.path, question.input))
        return "Visa"

    await failure(client.run(chain, "x", id=id, on_approval=answer))
    assert asked == [("p/boss/inner/ask", "Which card?")]
    assert models.calls("inner")[1].tool_results == ["Visa"]
    assert (await client.resume(id, chain, on_approval=answer)).text == "done"
    assert len(asked) == 1


async def test_a_question_that_is_declined_is_a_tool_error(client, models, eventually):
    models.on("*", Use("ask", {"input": "PIN?"}), "done")
    handle = await client.start(Agent("a", model="openai:a", tools=[ask()]), "x")
    [question] = await eventually(handle.approvals)
    await handle.deny(question, "never")
    await handle.result()
    assert "never" in models.requests[1].tool_results[0]


async def test_after_its_timeout_it_gives_the_default_for_good_or_fails(client, failure, id):
    lenient = ask(output=int, timeout=0.1, default=7)
    assert (await client.run(lenient, "?", id=id)).output == 7
    assert (await client.resume(id, lenient, on_approval=lambda _: 1)).output == 7
    strict = ask(timeout=0.1)
    result = await failure(client.run(strict, "?"))
    assert result.error.kind == "timeout"
    again = await client.resume(result.id, strict.using(timeout=None), on_approval=lambda _: "a")
    assert again.output == "a"


async def test_a_default_of_another_type_fails_before_anyone_is_asked(client, failure):
    result = await failure(client.run(ask(output=int, timeout=99, default="many"), "?"))
    assert "default" in result.error.message


async def test_an_answer_given_while_no_worker_is_up_is_kept(home, client, models, eventually, id):
    age = ask(output={"type": "integer"})
    async with connect(home=home, settings=models.settings) as first:
        [question] = await eventually((await first.start(age, "Age?", id=id)).approvals)
    handle = client.handle(id)
    await client.temporal.get_workflow_handle(id).signal("answer", {"id": question.id, "value": []})
    await handle.answer(question, 41)
    assert await handle.approvals() == []
    with pytest.raises(UsageError, match="already"):
        await handle.answer(question, 42)
    assert (await client.resume(id, age, on_approval=lambda _: 43)).output == 41


async def test_of_two_answers_at_once_the_one_that_is_accepted_counts(client, eventually):
    handle = await client.start(ask(), "?")
    [question] = await eventually(handle.approvals)
    tries = (handle.answer(question, text) for text in "ab")
    ends = await asyncio.gather(*tries, return_exceptions=True)
    assert [text for text, end in zip("ab", ends, strict=True) if end is None] == [
        (await handle.result()).output
    ]


async def test_each_row_of_a_wide_map_gets_its_own_answer(client):
    rows = [f"q{n}" for n in range(55)]
    result = await client.run(ask().map(concurrency=55), rows, on_approval=lambda q: f"{q.input}!")
    assert result.output == [f"{row}!" for row in rows]


async def test_a_callback_for_approvals_leaves_a_question_to_others(client, eventually, capsys):
    handle = await client.start(ask(), "Name?")
    ending = asyncio.create_task(handle.result(on_approval=lambda _: True))
    await eventually(lambda: asyncio.sleep(0, "stretto answer" in capsys.readouterr().err))
    await handle.answer((await handle.approvals())[0], "Ada")
    assert (await ending).output == "Ada"


async def test_in_markdown_it_is_a_stage(client):
    text = """---
name: survey
stages:
  - ask: count
    prompt: "How many {initial}?"
    output: {type: integer}
  - ask: {name: late, timeout: 0.1, default: yes, output: {type: boolean}}
---
"""
    asked = []

    def answer(question):
        asked.append(question.input)
        return "3" if question.step == "count" else None

    result = await client.run(parse_workflow(text), "apples", on_approval=answer)
    assert (asked[0], result.output) == ("How many apples?", True)


@pytest.mark.slow
async def test_a_projects_agent_is_answered_and_steered_from_the_command_line(
    client, models, spawn, cli, tmp_path, eventually, id
):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/desk.md").write_text("---\nmodel: openai:a\ntools: [ask]\n---\nHelp.")
    models.on("a", Use("ask", {"input": "Which order?"}), "done")
    running = spawn("run", "desk", "hi", "--id", id)
    await eventually(lambda: asyncio.sleep(0, models.requests))
    await eventually(client.handle(id).approvals)
    [question] = json.loads(cli("approvals", id, "--json").stdout)
    assert question["kind"] == "question"
    assert cli("send", id, "Be brief.").returncode == 0
    assert cli("answer", id, question["id"], "7").returncode == 0
    out, err = running.communicate(timeout=60)
    assert (out, f"stretto answer {id} {question['id']}" in err) == ("done\n", True)
    assert [text for _, text in models.requests[1].messages[-2:]] == ["7", "Be brief."]
    late = cli("send", id, "Hello?")
    assert (late.returncode, "completed" in late.stderr) == (2, True)
