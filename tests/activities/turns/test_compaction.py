"""Agents that outgrow their model's window."""

import json
import random
import re
from pathlib import Path

import pytest

from stretto import Agent, Budget, Compact, Compacted, Price, TextDelta, connect, load_project, step
from stretto.testing import Fail, Gate, Sandbox, Say, Use

APIS = ["openai", "openai-responses", "anthropic"]
paid = []


@step(read_only=True)
def page(n: int, size: int = 3000) -> str:
    return f"page {n} ".ljust(size, "x")


@step
def refund(order: int) -> str:
    paid.append(order)
    return f"refund R-{order}"


def is_summary(request):
    return request.instructions.startswith("Summarise this record")


def reading(pages, size=3000, then="Done."):
    """Asks for each page in turn, knowing only what the request shows."""

    def reply(request):
        if is_summary(request):
            return "Pages were read."
        last = re.match(r"page (\d+)", "".join(request.tool_results))
        n = int(last[1]) + 1 if last else 1
        return Use("page", {"n": n, "size": size}) if n <= pages else then

    return reply


def reader(api="openai", **options):
    options = {"instructions": "Read on.", "max_turns": 5000, "tools": [page, refund], **options}
    return Agent("reader", model=f"{api}:m", **options)


def summaries(models):
    return [request for request in models.requests if is_summary(request) and request.finished]


def shown(request):
    return "\n".join(message.text for message in request.messages)


def sized(home, models, window):
    prices = {f"{api}:m": Price(input=1, output=1, context_window=window) for api in APIS}
    return connect(home=home, settings=models.settings.model_copy(update={"prices": prices}))


@pytest.mark.parametrize("api", APIS)
async def test_a_refused_request_leads_to_one_summary(client, models, history, id, api):
    models.limit("m", window=10_000).on("m", reading(30))
    result = await client.run(reader(api), "Read all pages.", id=id)
    assert result.text == "Done." and len(result.tool_calls) == 30
    assert len(models.refused) == len(summaries(models)) == 2
    last = models.requests[-1]
    assert last.instructions == "Read on." and "Pages were read." in shown(last)
    assert last.messages[0].text.startswith("Read all pages.") and page(30) in shown(last)
    assert result.usage.input_tokens == 10 * (31 + 2)
    await history(id)


async def test_a_known_window_is_never_met_and_the_transcript_stays_whole(home, models):
    models.limit("m", window=10_000).on("m", reading(30))
    async with sized(home, models, 10_000) as client:
        handle = await client.start(reader(), "Read all pages.")
        events = [event async for event in handle.events()]
        compacted = [event for event in events if isinstance(event, Compacted)]
        whole = await handle.transcript(compacted[-1])
    assert not models.refused
    assert [event.summary for event in compacted] == ["Pages were read."] * len(summaries(models))
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == "Done."
    results = [message.text for message in whole if message.role == "tool"]
    assert len(results) > 20 and results == [page(n + 1) for n in range(len(results))]
    assert events[-1].result.usage.cost_usd == pytest.approx(15e-6 * len(models.requests))
    assert len({r.headers["idempotency-key"] for r in models.requests}) == len(models.requests)


async def test_the_servers_own_count_is_believed(home, models):
    turns = [[Say(usage=(n * 3000, 5)), Use("page", {"n": n, "size": 900})] for n in (1, 2, 3)]
    models.on("m", *turns, "Done.").on(is_summary, "Short.")
    async with sized(home, models, 10_000) as client:
        await client.run(reader(), "Read.")
    assert [is_summary(request) for request in models.requests] == [False] * 3 + [True, False]


@pytest.mark.parametrize("edit", [{}, {"instructions": "Edited."}])
async def test_a_resume_pays_for_no_summary_again(client, models, failure, id, edit):
    paid.clear()
    script = reading(20, then=Fail(401))
    models.limit("m", window=10_000).on("m", Use("refund", {"order": 7}), script)
    await failure(client.run(reader(), "Read.", id=id))
    before = len(models.requests)
    assert summaries(models)
    models.on("m", "Done.")
    assert (await client.run(reader(**edit), "Read.", id=id)).text == "Done."
    assert len(models.requests) == before + 1 and paid == [7]
    assert models.requests[-1].instructions == edit.get("instructions", "Read on.")


async def test_a_summary_counts_against_the_budget(client, models, failure):
    models.on("m", reading(30)).on("cheap", Say("Short.", usage=(5000, 5)))
    agent = reader(compact=Compact(at=3000, model="openai:cheap"))
    result = await failure(client.run(agent, "Read.", budget=Budget(tokens=5000)))
    assert result.error.kind == "budget" and models.requests[-1].model == "cheap"


async def test_an_unpriced_summariser_is_refused_before_anything_is_spent(home, models, failure):
    async with sized(home, models, 10_000) as client:
        agent = reader(compact=Compact(model="openai:unlisted"))
        assert (await failure(client.run(agent, "Read.", budget=1))).error.kind == "config"
    assert not models.requests


async def test_a_summariser_with_a_smaller_window_reads_every_turn_in_parts(client, models):
    models.limit("m", window=10_000).limit("small", window=2500)
    models.on("m", reading(30)).on("small", "Short.")
    assert (
        await client.run(reader(compact=Compact(model="openai:small")), "Read.")
    ).text == "Done."
    seen = "".join(map(shown, [*summaries(models), models.requests[-1]]))
    assert all(page(n + 1) in seen for n in range(30))


async def test_a_rare_effect_survives_hundreds_of_others(client, models):
    @step
    def log(n: int) -> str:
        paid.append(n)
        return "logged".ljust(300)

    turns = [[Use("log", {"n": 10 * n + k}) for k in range(10)] for n in range(20)]
    models.on("m", Use("refund", {"order": 7}), *turns, "Done.").on(is_summary, "Nothing.")
    await client.run(reader(tools=[refund, log], compact=Compact(at=3000)), "Work.")
    last = shown(models.requests[-1])
    assert len(summaries(models)) > 3 and "refund R-7" in last and len(last) < 12_000
    listed = int(re.search(r"log already made: (\d+)", last)[1])
    assert listed + sum(m.role == "tool" for m in models.requests[-1].messages) == 200


async def test_what_a_person_said_survives_in_a_conversation(client, models, id):
    models.limit("m", window=2000).on("m", "chatter " * 250).on(is_summary, "Nothing.")
    said = ["Hello.", "My card ends in 4242.", *(f"Question {n}?" for n in range(10))]
    for text in said:
        await client.run(Agent("chat", model="openai:m"), text, conversation=id)
    assert len(summaries(models)) > 1 and not models.requests[-1].tools
    assert all(text in shown(models.requests[-1]) for text in said)


async def test_the_model_can_search_what_was_summarised(client, models):
    search = Use("read_result", {"id": "earlier", "search": "PAGE 2 "})
    models.on("m", reading(12, then=search))
    models.on(lambda r: "[At " in "".join(r.tool_results), lambda r: r.tool_results[0])
    result = await client.run(reader(compact=Compact(at=3000)), "Read.")
    assert "page 2 xxx" in result.text and page(2) not in shown(models.requests[-1])


async def test_it_can_be_switched_off(client, models, failure):
    models.limit("m", window=10_000).on("m", reading(30))
    result = await failure(client.run(reader(compact=False), "Read."))
    assert result.error.kind == "context_length" and not summaries(models)
    assert (await client.run(reader(), "Read.", id=result.id)).text == "Done."


async def test_a_task_that_is_too_long_by_itself_fails_at_once(client, models, failure):
    models.limit("m", window=1000).on("m", "never")
    assert (await failure(client.run(reader(), "x" * 9000))).error.kind == "context_length"
    assert len(models.refused) == 1 and not models.requests


async def test_a_server_that_refuses_everything_ends_the_run(client, models, failure):
    too_long = Fail(400, code="context_length_exceeded")
    models.on("m", *(Use("page", {"n": n}) for n in range(8)), too_long)
    assert (await failure(client.run(reader(), "Read."))).error.kind == "context_length"
    assert len(models.requests) < 25


async def test_an_empty_summary_loses_nothing(client, models, failure, id):
    models.limit("m", window=10_000).on("m", reading(15)).on(is_summary, "", "Short.")
    assert "no summary" in (await failure(client.run(reader(), "Read.", id=id))).error.message
    assert len((await client.run(reader(), "Read.", id=id)).tool_calls) == 15


async def test_an_answer_cut_off_by_the_window_makes_room(client, models):
    turns = [Use("page", {"n": n}) for n in range(6)]
    models.on("m", *turns, Say("Hal", finish="length"), "Done.")
    models.on(is_summary, Say("Cut sho", finish="length"))
    result = await client.run(reader(), "Read.")
    assert result.text == "Done." and "Cut sho" in shown(models.requests[-1])
    assert result.usage.input_tokens == 10 * len(models.requests)


@pytest.mark.parametrize("known", [False, True])
async def test_a_large_result_is_stored_and_read_in_parts(home, models, known):
    @step
    def dump() -> str:
        return "start " + "é" * 150_000 + " needle=42 " + "y" * 49_983

    def read(**arguments):
        def reply(request):
            [id] = set(re.findall(r'with id "(\w+)"', shown(request)))
            return Use("read_result", {"id": id, **arguments})

        return reply

    asks = [read(search="Needle"), read(offset=199_990), read(offset=-1), read(id="sha256:0")]
    models.limit("m", window=10_000).on("m", Use("dump", {}), *asks, "Done.")
    async with sized(home, models, 10_000 if known else None) as client:
        result = await client.run(reader(tools=[dump]), "Find it.")
    answered = [request for request in models.requests if request.finished]
    start, found, end, *wrong = (request.tool_results[0] for request in answered[1:])
    assert "200000 characters" in start and "start éé" in start and len(start) < 2500
    assert "needle=42" in found and end.endswith(":]\n" + "y" * 10)
    assert "offset" in wrong[0] and "no stored result" in wrong[1]
    assert [request.tools for request in answered[:2]] == [["dump"], ["dump", "read_result"]]
    assert result.text == "Done." and (len(answered), len(models.refused)) == (6, not known)


async def test_pages_add_up_to_the_whole_result_also_after_a_summary(client, models):
    text, pages = "".join(f"{n:05}" for n in range(2000)), []
    known = {}

    def reply(request):
        if found := re.search(r'characters. Use read_result with id "(\w+)"', shown(request)):
            known["id"] = found[1]
        if request.tool_results[0].startswith("[Characters"):
            pages.append(request.tool_results[0].partition("\n")[2])
        at = len("".join(pages))
        return Use("read_result", {**known, "offset": at}) if at < len(text) else "Done."

    models.on("m", Use("numbers", {}), reply).on(is_summary, "Short.")
    numbers = step(name="numbers")(lambda: text)
    await client.run(reader(tools=[numbers], max_tool_result=1000, compact=Compact(at=1000)), "Go.")
    assert "".join(pages) == text and summaries(models)


@pytest.mark.parametrize("seed", range(4))
async def test_any_mix_of_results_ends_in_an_answer(home, models, seed):
    dice = random.Random(seed)
    sizes = [10, 900, 4000, 9000, 60_000]
    turns = [
        [Use("page", {"n": n, "size": dice.choice(sizes)}) for n in range(dice.choice([1, 2, 20]))]
        for _ in range(10)
    ]
    models.limit("m", window=8000).on("m", *turns, "Done.").on(is_summary, "word " * 200)
    async with sized(home, models, 8000 if seed % 2 else None) as client:
        assert (await client.run(reader(APIS[seed % 3]), "Read.")).text == "Done."
    assert len(summaries(models)) <= 10


async def test_a_markdown_agent_sets_both(tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/a.md").write_text("---\ncompact: {at: 900}\nmax_tool_result: 50\n---")
    (tmp_path / "agents/b.md").write_text("---\ncompact: false\n---")
    a, b = (step.plan for step in load_project(tmp_path).steps.values())
    assert (a.compact, a.max_tool_result, b.compact) == (Compact(at=900), 50, False)


async def test_a_sandbox_scripts_summaries_by_name():
    with Sandbox() as sandbox:
        sandbox.on("reader", reading(6)).on("summary", "Scripted.")
        await reader(compact=Compact(at=3000)).run("Read.")
    assert "Scripted." in shown(sandbox.calls("reader")[-1])


async def test_a_fresh_worker_reads_nothing_before_the_last_summary(home, models, id):
    models.limit("m", window=2000).on("m", "chatter " * 250).on(is_summary, "Nothing.")
    chat = Agent("chat", model="openai:m")
    async with connect(home=home, settings=models.settings) as client:
        while not summaries(models):
            handle = await client.start(chat, f"Hello, {id}.", conversation=id)
            events = [event async for event in handle.events()]
        [summary] = [event for event in events if isinstance(event, Compacted)]
        blobs = client.connection.blobs
        earlier = json.loads(await blobs.get(summary.transcript))["prior"]
        [stored] = Path(blobs.location).rglob(earlier.partition(":")[2])
        stored.unlink()
    async with connect(home=home, settings=models.settings) as client:
        assert (await client.run(chat, "Again.", conversation=id)).text.startswith("chatter")


async def test_a_result_lists_only_the_latest_tool_calls(client, models):
    turns = [[Use("missing", {"n": 110 * n + k}) for k in range(110)] for n in range(10)]
    models.on("m", *turns, "Done.")
    calls = (await client.run(reader(), "Go.")).tool_calls
    assert [call.arguments["n"] for call in calls] == list(range(100, 1100))


@pytest.mark.parametrize(
    ("window", "usage"), [(100_000, (10, 5)), (None, None), (None, (10, 4096))]
)
async def test_an_answer_cut_off_by_another_limit_fails(home, models, failure, window, usage):
    turns = [Use("page", {"n": n}) for n in range(3)]
    models.on("m", *turns, Say("Hal", finish="length", usage=usage))
    async with sized(home, models, window) as client:
        assert (await failure(client.run(reader(), "Read."))).error.kind == "truncated"
    assert len(models.requests) == 4


async def test_a_message_sent_on_the_way_survives_and_displaces_no_result(client, models):
    gate, script = Gate(), reading(12)
    models.on("m", script, script, [Say(until=gate), Use("page", {"n": 3})], script)
    handle = await client.start(reader(compact=Compact(at=2000)), "Read.")
    await models.wait_for(lambda: len(models.requests) == 3, timeout=60)
    await handle.send("The code is 4242.")
    gate.open()
    assert len((await handle.result()).tool_calls) == 12
    assert is_summary(models.requests[3]) and page(3) in shown(models.requests[4])
    assert len(summaries(models)) > 2 and "The code is 4242." in shown(models.requests[-1])
