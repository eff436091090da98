"""Agents on well-behaved servers: requests, structured output, files, transcripts and cost."""

import base64
import json

import pytest
from pydantic import BaseModel

from stretto import Agent, File, Input, RunFailed
from stretto.testing import Raw, Say, Use

APIS = ["openai", "openai-responses", "anthropic"]
PNG, PDF = b"\x89PNG\r\n\x1a\n\xff", b"%PDF-1.4\n\xff"


class Review(BaseModel):
    score: int


@pytest.fixture(params=APIS)
def model(request):
    return f"{request.param}:m"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def draw() -> Input:
    """Draw a chart."""
    return Input("Drawn.", files=[File.from_bytes("chart.png", PNG)])


async def test_an_agent_streams_its_answer_and_reports_usage(client, models, model):
    models.on("m", Say("Hello there 😀", chunks=4, usage=(12, 3), reasoning="Hmm."))
    agent = Agent(
        "a", model=model, instructions="Greet.", temperature=0, options={"metadata": {"k": "v"}}
    )
    result = await client.run(agent, "Hi")
    assert result.text == "Hello there 😀"
    assert (result.usage.input_tokens, result.usage.output_tokens) == (12, 3)
    assert result.usage.cost_usd is None
    [request] = models.requests
    assert (request.instructions, request.prompt) == ("Greet.", "Hi")
    assert request.body["stream"] and request.body["temperature"] == 0
    assert request.body["metadata"] == {"k": "v"}


async def test_a_server_may_ignore_stream(client, models, model):
    call = {"name": "add", "arguments": '{"a": 1, "b": 2}'}
    asking, saying = {
        "openai:m": [
            {"choices": [{"message": {"tool_calls": [{"id": "c", "function": call}]}}]},
            {"choices": [{"message": {"content": "3"}, "finish_reason": "stop"}]},
        ],
        "openai-responses:m": [
            {"output": [{"type": "function_call", "call_id": "c", **call}], "error": None},
            {"output": [{"type": "message", "content": [{"type": "output_text", "text": "3"}]}]},
        ],
        "anthropic:m": [
            {
                "content": [
                    {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1, "b": 2}}
                ]
            },
            {"content": [{"type": "text", "text": "3"}], "stop_reason": "end_turn"},
        ],
    }[model]
    models.on("m", Raw(asking), Raw(saying))
    assert (await client.run(Agent("a", model=model, tools=[add]), "1+2?")).text == "3"
    assert models.requests[1].tool_results == ["3"]


async def test_an_answer_that_breaks_the_schema_is_repaired(client, models, model):
    models.on("m", '{"score": "high"}', 'Sorry:\n```json\n{"score": 7}\n```')
    result = await client.run(Agent("a", model=model, output=Review), "Rate it")
    assert result.output == Review(score=7)
    first, second = models.requests
    assert '"score"' in first.instructions and '"json_schema"' in json.dumps(first.body)
    assert [message.role for message in second.messages] == ["user", "assistant", "user"]
    assert "score: " in second.prompt


async def test_repair_is_bounded_and_its_error_has_the_paths(client, models):
    models.on("m", "{}")
    with pytest.raises(RunFailed, match="score: Field required") as failed:
        await client.run(Agent("a", model="openai:m", output=Review, repairs=1), "Rate it")
    assert failed.value.error.kind == "invalid_output" and len(models.requests) == 2


async def test_an_output_that_is_no_object_comes_back_bare(client, models, model):
    models.on("m", {"value": [1, 2]})
    result = await client.run(Agent("a", model=model, output=list[int]), "Count")
    assert (result.output, result.text) == ([1, 2], "[1,2]")


async def test_reasoning_goes_back_to_its_model_and_stays_out_of_text(client, models, model):
    calls = [Use("add", {"a": 1, "b": 2}), Use("add", {"a": 3, "b": 4})]
    models.on("m", [Say("Adding.", reasoning="Private thought."), *calls], "3 and 7")
    result = await client.run(Agent("a", model=model, tools=[add]), "Sums?")
    assert result.text == "3 and 7" and "Private" not in result.model_dump_json()
    second = models.requests[1]
    assert second.tool_results == ["3", "7"]
    assert json.dumps(second.body).count("Private thought.") == 1
    assert ("assistant", "Adding.") in second.messages


async def test_files_reach_the_model_by_their_type(client, models, model):
    models.on("m", Use("draw"), "Seen")
    files = [
        File.from_bytes("notes.rs", b"\xef\xbb\xbffn main() {}"),
        File.from_bytes("paper.pdf", PDF),
        File.from_bytes("all.zip", b"PK\x03\x04\xff"),
    ]
    await client.run(Agent("a", model=model, tools=[draw]), Input("Look", files=files))
    first, second = models.requests
    assert '<file path="notes.rs">\nfn main() {}\n</file>' in first.prompt
    assert "all.zip" in first.prompt and "PK" not in first.prompt
    assert base64.b64encode(PDF).decode() in json.dumps(first.body)
    assert base64.b64encode(PNG).decode() in json.dumps(second.body)


async def test_text_in_another_encoding_is_refused_by_name(client, models):
    given = Input("Look", files=[File.from_bytes("notes.txt", "é".encode("utf-16"))])
    with pytest.raises(RunFailed, match=r"notes\.txt is not UTF-8"):
        await client.run(Agent("a", model="openai:m"), given)
    assert not models.requests


async def test_a_model_writes_only_its_declared_outputs(client, models, model):
    models.on(
        "m",
        Use("write_file", {"path": "../post.md", "content": "Astray"}),
        Use("write_file", {"path": "post.md", "content": "The post"}),
        "Done",
    )
    result = await client.run(Agent("a", model=model, outputs=["post.md"]), "Write")
    [file] = result.files
    assert (file.path, file.read_text(), file.source) == ("post.md", "The post", "a")
    assert "must be one of post.md" in models.requests[1].tool_results[0]
    assert "The post" in json.dumps(models.requests[2].body)
    assert "The post" not in result.model_dump_json()


async def test_a_5_mb_answer_arrives_intact(client, models):
    text = "é0123456789" * 460_000
    models.on("m", Say(text, chunks=3))
    assert (await client.run(Agent("a", model="openai:m"), "Go")).text == text


@pytest.mark.parametrize(
    ("listed", "fresh", "cached", "written"),
    [("openai:gpt-5-mini", 0.25, 0.025, 2), ("anthropic:claude-haiku-4-5", 1, 0.1, 5)],
)
async def test_listed_models_are_priced_with_their_cached_tokens(
    client, models, listed, fresh, cached, written
):
    models.on(listed, Say("Hi", usage=(1000, 100, 400)))
    usage = (await client.run(Agent("a", model=listed), "Hi")).usage
    assert usage.input_tokens == 1000
    assert usage.cost_usd == pytest.approx((600 * fresh + 400 * cached + 100 * written) / 1e6)


async def test_usage_that_is_not_reported_is_unknown(client, models, model):
    priced = model.replace(":m", ":claude-haiku-4-5" if "anthropic" in model else ":gpt-5-mini")
    models.on("*", Say("Hi", usage=None))
    usage = (await client.run(Agent("a", model=priced), "Hi")).usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost_usd) == (None, None, None)


async def test_an_unpriced_model_is_refused_under_a_usd_budget(client, models):
    with pytest.raises(RunFailed, match=r'\[prices\."openai:m"\]'):
        await client.run(Agent("a", model="openai:m"), "Hi", budget=1.0)
    assert not models.requests


async def test_options_cannot_swap_the_model(client, models):
    with pytest.raises(RunFailed, match='can\'t set "model"'):
        await client.run(Agent("a", model="openai:m", options={"model": "dear"}), "Hi")
    assert not models.requests


@pytest.mark.slow
@pytest.mark.timeout(200)
async def test_a_model_that_streams_for_90_seconds_is_called_once(client, models):
    models.on("m", Say("x" * 46, chunks=46, chunk_delay=2))
    assert (await client.run(Agent("a", model="openai:m"), "Go")).text == "x" * 46
    assert len(models.requests) == 1
