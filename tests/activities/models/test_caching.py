"""Prompt caching, on a server that caches and bills as the providers do."""

import asyncio

import pytest

from stretto import Agent, Compact, compose, connect, flow, pipeline, race
from stretto.activities.models import caching
from stretto.testing import Fail, Gate, Say, Stall, Use

CLAUDE, GPT = "anthropic:claude-sonnet-4-6", "openai-responses:gpt-6.2-sol"
LONG, SIZE = "Obey" * 4000, 4000
ROWS = [f"row {number}" for number in range(20)]
both = pytest.mark.parametrize("model", [CLAUDE, GPT])
every = pytest.mark.parametrize("model", [CLAUDE, GPT, "openai:gpt-6-luna", "openai:gpt-5-mini"])


def look(page: int, tokens: int = 800) -> str:
    """Read a page."""
    return f"{page:04}" * tokens


def agent(model, **options):
    return Agent("a", **{"model": model, "instructions": LONG} | options)


def looking(turns, **arguments):
    return [*(Use("look", {"page": page, **arguments}) for page in range(turns - 1)), "Done"]


@pytest.fixture(autouse=True)
def metered(models, monkeypatch):
    monkeypatch.setattr(caching, "_PATIENCE", 600)  # so that no load on the machine ends a wait
    models.meter().on("*", "Done")


@pytest.fixture
def share(models):
    """Of the plain price, once the cost has been checked against the server's bill."""

    def of(result):
        usage = result.usage
        assert usage.cost_usd == pytest.approx(models.bill, rel=1e-6)
        return usage.cost_usd / (usage.cost_usd + usage.saved_by_cache_usd)

    return of


@pytest.fixture
def reads(client):
    """The tokens that each model call of a run read from the cache, and those that it didn't."""

    async def of(result):
        events = client.handle(result.id).events()
        used = [event.usage async for event in events if event.type == "call_finished"]
        return [(u.cached_tokens, u.input_tokens - u.cached_tokens) for u in used if u.input_tokens]

    return of


@every
async def test_a_tool_loop_reads_all_of_its_last_request(client, models, share, reads, model):
    models.on("*", *looking(8))
    result = await client.run(agent(model, tools=[look]), "Go")
    assert share(result) < 0.4
    assert all(fresh < 1000 for _, fresh in (await reads(result))[1:])


@every
async def test_one_row_fills_the_cache_for_the_others(client, share, model):
    result = await client.run(agent(model).map(), ROWS)
    assert share(result) < 0.25
    assert 19 * (SIZE - 128) < result.usage.cached_tokens <= 19 * SIZE


@every
async def test_a_call_that_is_made_once_pays_the_plain_price(client, share, model):
    other = Agent("b", model=model, instructions="Else" * 4000)
    assert share(await client.run(compose("p", agent(model), other), "Go")) == 1


@both
async def test_a_second_run_and_a_single_row_pay_no_premium(client, model):
    for step, input in [(agent(model), "Go"), (agent(model), "Go"), (agent(model).map(), ["Go"])]:
        assert (await client.run(step, input)).usage.saved_by_cache_usd == 0


@both
async def test_a_retry_and_a_repair_pay_no_premium(client, models, share, model):
    models.on("*", Fail(500), "Not JSON", {"value": 1})
    schema = {"type": "object", "properties": {"value": {"type": "integer"}}}
    assert share(await client.run(agent(model, output=schema), "Go")) == 1


@both
async def test_always_shares_the_instructions_between_runs(client, model):
    always = agent(model, cache="always")
    assert [(await client.run(always, row)).usage.cached_tokens for row in "ab"] == [0, SIZE]


@both
async def test_with_cache_off_nothing_is_written_or_read(client, models, share, model):
    models.on("*", lambda request: "Done" if request.tool_results else Use("look", {"page": 1}))
    assert share(await client.run(agent(model, tools=[look], cache=False).map(), ROWS[:3])) == 1


@both
async def test_branches_share_their_instructions(client, model):
    votes = pipeline("p").parallel([agent(model)] * 3)
    assert (await client.run(votes, "Go")).usage.cached_tokens == 2 * SIZE


async def test_a_flow_is_cached_from_its_second_call(client):
    step = agent(CLAUDE)

    @flow
    async def many(text: str) -> int:
        return len(await asyncio.gather(*(step.run(row) for row in ROWS[:5])))

    assert (await client.run(many, "Go")).usage.cached_tokens == 3 * SIZE


@both
@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: compose("p", step)])
async def test_a_conversation_reads_its_earlier_turns(client, id, model, wrap):
    step = wrap(agent(model, instructions="Help."))
    turns = [await client.run(step, f"{n:04}" * 2000, conversation=id) for n in range(4)]
    assert turns[-1].usage.cached_tokens >= 4000


async def test_a_turn_with_more_tool_calls_than_a_mark_looks_back(client, models, reads):
    models.on("*", [Use("look", {"page": page, "tokens": 1}) for page in range(12)], "Done")
    first, second = await reads(await client.run(agent(CLAUDE, tools=[look]), LONG))
    assert second[0] == sum(first)


@both
async def test_a_summary_and_a_stored_result_keep_the_instructions(client, models, reads, model):
    models.on("*", *looking(4)[:-1], *looking(2, tokens=9000)[:-1], *looking(5))
    models.on("*", "So far, so good.", instructions="Summarise")
    step = agent(model, tools=[look], compact=Compact(at=8000), max_tool_result=8000)
    used = await reads(await client.run(step, "Go"))
    own = [request.instructions == LONG for request in models.requests]
    assert not all(own) and any("This result has" in str(r.body) for r in models.requests)
    assert all(cached > SIZE for (cached, _), it in zip(used[1:], own[1:], strict=True) if it)


@both
async def test_a_message_from_a_person_spoils_nothing(client, models, reads, model):
    models.on("*", [Use("look", {"page": 1}), Say(until=(held := Gate()))], *looking(2))
    handle = await client.start(agent(model, tools=[look]), "Go")
    await models.wait_for(lambda: models.requests, timeout=60)
    await handle.send("And hurry.")
    held.open()
    first, second, third = await reads(await handle.result())
    assert models.requests[-1].prompt == "And hurry."
    assert (second[0], third[0]) == (sum(first), sum(second))


async def test_the_next_row_takes_over_when_the_first_fails(client, models):
    models.on("*", Fail(400), "Done")
    result = await client.run(agent(CLAUDE).map(on_error="collect"), ROWS[:5])
    assert sorted(row.status for row in result.output) == [*["completed"] * 4, "failed"]
    assert result.usage.cached_tokens == 3 * SIZE


async def test_rows_stop_waiting_for_a_first_call_that_stalls(client, models, monkeypatch):
    monkeypatch.setattr(caching, "_PATIENCE", 0.05)
    models.on("*", Stall(), "Done")
    handle = await client.start(agent(CLAUDE).map(), ROWS[:5])
    await models.wait_for(lambda: sum(r.finished for r in models.requests) == 4, timeout=60)
    await handle.cancel()


@both
async def test_rows_start_once_the_first_answer_has_begun(client, models, model):
    models.on("*", Stall("The"), "Done")
    handle = await client.start(agent(model).map(), ROWS[:5])
    await models.wait_for(lambda: sum(r.finished for r in models.requests) == 4, timeout=60)
    await handle.cancel()


@pytest.mark.parametrize(
    "step",
    [
        agent("anthropic:claude-haiku-4-5").map(),
        agent(CLAUDE, cache=False).map(),
        agent("openai:qwen3").map(),
        race("r", [agent(CLAUDE, tools=[look])] * 3),
    ],
    ids=["too short for the model", "off", "another maker's model", "a race"],
)
async def test_nothing_waits_where_that_saves_nothing_or_costs_a_race(client, models, step):
    models.on("*", Say("Done", until=(held := Gate())))
    handle = await client.start(step, ROWS[:3])
    await models.wait_for(lambda: len(models.requests) == 3, timeout=60)
    held.open()
    await handle.result()


@pytest.mark.parametrize("api", ["openai", "openai-responses", "anthropic"])
async def test_other_makers_models_are_sent_no_hints(client, models, api):
    models.on("*", *looking(2))
    await client.run(agent(f"{api}:qwen3", tools=[look]), "Go")
    assert not any("cache" in str(request.body) for request in models.requests)


@both
async def test_a_gateway_that_refuses_hints_is_asked_without_them(client, models, model):
    def refuse(request):
        name = "cache_control" if model == CLAUDE else "prompt_cache_key"
        return Fail(400, f"Unknown field {name}") if "cache" in str(request.body) else "Done"

    models.on("*", refuse)
    await client.run(agent(model).map(concurrency=1), ROWS[:3])
    assert [request.status for request in models.requests] == [400, 200, 200, 200]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (CLAUDE, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}),
        (GPT, {"prompt_cache_options": {"ttl": "12h"}, "prompt_cache_key": "mine"}),
        ("openai-responses:gpt-6-luna", {"prompt_cache_options": {"ttl": "12h"}}),
    ],
)
async def test_an_agents_own_lifetime_holds(client, models, share, reads, model, options):
    def later(request):
        models.age_cache(2000)
        return Use("look", {"page": 1}) if len(models.requests) < 4 else "Done"

    models.on("*", later)
    result = await client.run(agent(model, tools=[look], options=options), "Go")
    assert share(result) < 1 and not models.refused
    assert all(fresh < 1000 for _, fresh in (await reads(result))[1:])
    assert options.items() <= models.requests[-1].body.items()


async def test_switching_the_cache_off_repeats_no_call(client, models, failure, history, id):
    def both_of(**options):
        return compose("p", agent(CLAUDE, tools=[look], **options), Agent("b", model="openai:b"))

    models.on(CLAUDE, *looking(3)).on("b", Fail(400), "Done")
    await failure(client.run(both_of(), "Go", id=id))
    await history(id)
    await client.resume(id, both_of(cache=False))
    assert len(models.calls(CLAUDE)) == 3


async def test_an_agents_file_can_switch_it_off(home, models, tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "stretto.toml").touch()
    for cache in ("false", "always"):
        text = f"---\nmodel: {CLAUDE}\ncache: {cache}\n---\n{LONG}"
        (tmp_path / "agents" / f"is-{cache}.md").write_text(text)
    async with connect(home=home, settings=models.settings, project=tmp_path) as client:
        for name in ("is-false", "is-always"):
            await client.run(name, "Go")
    assert ["cache_control" in str(request.body) for request in models.requests] == [False, True]
