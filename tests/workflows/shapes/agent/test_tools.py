import asyncio
import json
import re

import pytest

from stretto import Agent, Context, File, step
from stretto.testing import Fail, Use


def boss(*tools, **options):
    return Agent("boss", model="openai:boss", tools=tools, **options)


@step(title="Add", read_only=True)
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


async def test_a_tool_has_its_schema_from_hints_and_its_description_from_the_docstring(
    client, models
):
    models.on("boss", Use("add", {"a": 2, "b": 3}), "five")
    result = await client.run(boss(add), "x")
    offered = models.requests[0].body["tools"][0]["function"]
    assert offered["description"] == "Add two numbers."
    assert offered["parameters"]["properties"] == {
        "a": {"type": "integer"},
        "b": {"type": "integer", "default": 1},
    }
    assert models.requests[1].tool_results == ["5"]
    assert [(call.name, call.arguments, call.result) for call in result.tool_calls] == [
        ("add", {"a": 2, "b": 3}, "5")
    ]
    assert add.as_tool().metadata.items() >= {"title": "Add", "read_only": True}.items()


async def test_parallel_tool_calls_run_at_once_up_to_parallelism(client, models):
    pair, running, most = asyncio.Barrier(2), set(), []

    async def meet(n: int):
        running.add(n)
        most.append(len(running))
        await pair.wait()
        running.remove(n)
        return n

    models.on("boss", [Use("meet", {"n": n}) for n in range(4)], "done")
    await client.run(boss(meet, parallelism=2), "x")
    assert (models.requests[1].tool_results, max(most)) == (["0", "1", "2", "3"], 2)


async def test_the_model_is_told_of_its_mistakes_and_can_correct_itself(client, models):
    mistakes = [
        Use("ad", {}),
        Use("add", {"a": "many"}),
        Use("add", {"a": 1, "c": 2}),
        Use("add", "{oops"),
    ]
    models.on("boss", mistakes, Use("add", {"a": 1}), "two")
    result = await client.run(boss(add), "x")
    unknown, invalid, extra, broken = models.requests[1].tool_results
    assert 'Did you mean "add"?' in unknown
    assert "a: Input should be a valid integer" in invalid
    assert "c: Extra inputs" in extra and "JSON" in broken
    assert (result.text, [call.is_error for call in result.tool_calls]) == (
        "two",
        [True] * 4 + [False],
    )


async def test_a_failed_tool_is_not_called_again_by_a_retry_or_a_resume(
    client, models, failure, id
):
    charges = []

    def charge(amount: int):
        charges.append(amount)
        if len(charges) == 1:
            raise ConnectionError("card network down")
        return "charged"

    agent = boss(charge)
    models.on("boss", Use("charge", {"amount": 5}), Use("charge", {"amount": 5}), Fail(401), "done")
    await failure(client.run(agent, "x", id=id))
    assert "card network down" in models.requests[1].tool_results[0]
    assert (await client.resume(id, agent)).text == "done"
    assert (charges, len(models.requests)) == ([5, 5], 4)


async def test_max_turns_is_an_error_that_a_resume_can_lift(client, models, failure, id):
    models.on("boss", *[Use("add", {"a": n}) for n in range(3)], "done")
    assert (await failure(client.run(boss(add, max_turns=2), "x", id=id))).error.kind == "max_turns"
    assert (await client.resume(id, boss(add, max_turns=9))).text == "done"
    assert len(models.requests) == 4


async def test_a_tool_can_check_the_deadline_before_slow_work(client, models):
    def deep_research(question: str, ctx: Context):
        return {"error": "insufficient_time"} if ctx.seconds_left < 120 else "findings"

    models.on("boss", Use("deep_research", {"question": "why"}), "from what I have")
    await client.run(boss(deep_research, timeout=60), "x")
    assert json.loads(models.requests[1].tool_results[0]) == {"error": "insufficient_time"}


async def test_a_file_from_a_tool_reaches_the_model(client, models):
    models.on("boss", Use("fetch"), "read it")
    await client.run(boss(step(lambda: File.from_text("a.txt", "the content"), name="fetch")), "x")
    assert "the content" in json.dumps(models.requests[1].body)


def read(page: int, size: int) -> str:
    return f"{page:04}" * (size // 4)


def stored(client):
    folder = client.connection.home / "store"
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("size", [3600, 4096])
async def test_thirty_tool_turns_store_at_most_350_kb_of_history(client, models, history, size):
    models.on("boss", *[Use("read", {"page": n, "size": size}) for n in range(30)], "done")
    result = await client.run(boss(read, max_turns=40), "x")
    assert sum(event.ByteSize() for event in await history(result.id)) <= 350_000
    assert [m.text for m in models.requests[-1].messages if m.role == "tool"] == [
        read(n, size) for n in range(30)
    ]


@pytest.mark.slow
async def test_a_huge_prompt_and_a_hundred_turns_store_bytes_linearly(client, models):
    sizes = [400] * 99 + [5_000_000]
    models.on("boss", *[Use("read", {"page": n, "size": s}) for n, s in enumerate(sizes)], "done")
    before, prompt = stored(client), "word " * 160_000
    await client.run(boss(read, max_turns=200), prompt)
    assert models.requests[-1].prompt == prompt
    assert models.requests[-1].tool_results == [read(99, 5_000_000)]
    assert stored(client) - before < 5 * (len(prompt) + sum(sizes))


async def test_tools_named_in_another_script_get_names_of_their_own(client, models):
    names = ["погода", "оплата", "get_погода", "get_оплата"]
    tools = [step(lambda name=name: name, name=name).as_tool() for name in names]
    offered = [tool.plan.name for tool in tools]
    assert len(set(offered)) == 4 and all(re.fullmatch(r"[\w-]{1,64}", n, re.A) for n in offered)
    assert offered[0] == "______-ua98895d7"
    models.on("any", Use(offered[1], {}), ".")
    result = await client.run(Agent("any", model="openai:any", tools=tools), "x")
    assert result.tool_calls[0].result == "оплата"
