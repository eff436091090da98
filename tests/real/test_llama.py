"""Each API against llama.cpp and a real, tiny model."""

from typing import Literal

import pytest
from pydantic import BaseModel

from stretto import Agent, RunFailed, connect, pipeline
from stretto.core.data.settings import Price, Provider, Settings

APIS = ["openai", "openai-responses", "anthropic"]
BRIEF = {"temperature": 0, "max_tokens": 200}


class Mood(BaseModel):
    mood: Literal["happy", "sad"]


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is sunny in {city}."


@pytest.fixture
async def client(llama, home):
    providers = {
        f"{prefix}{api}": Provider(api=api, base_url=f"{llama.url}/v1", api_key=key)
        for prefix, key in (("", llama.api_key), ("locked-", "not-the-key"))
        for api in APIS
    }
    prices = {f"{api}:smol": Price(input=1, output=2) for api in APIS}
    async with connect(home=home, settings=Settings(providers=providers, prices=prices)) as client:
        yield client


@pytest.mark.parametrize("api", APIS)
async def test_the_review_pipeline_completes(client, api):
    def agent(name):
        return Agent(
            name,
            model=f"{api}:smol",
            instructions=f"You are the {name}. Answer in one short sentence.",
            options={"stop_sequences" if api == "anthropic" else "stop": ["."]},  # or it rambles
            **BRIEF,
        )

    reviewers = [agent(name) for name in ("tone-reviewer", "technical-reviewer", "seo-reviewer")]
    review = (
        pipeline("blog-review")
        .parallel(reviewers, accumulate=agent("synthesiser"))
        .step(agent("editor"))
    )
    result = await client.run(review, "Is this right? Paris is the capital of France.", budget=1.0)
    assert result.text.strip()
    assert [stage.type for stage in result.stages] == ["parallel", "serial"]
    usage = result.usage
    assert usage.input_tokens > 100 and usage.output_tokens >= 5 and not usage.estimated
    assert usage.cost_usd == pytest.approx((usage.input_tokens + 2 * usage.output_tokens) / 1e6)


@pytest.mark.parametrize("output", [Mood, bool])
async def test_structured_output_is_typed(client, output):
    agent = Agent("judge", model="openai:smol", output=output, **BRIEF)
    assert isinstance((await client.run(agent, "I won a prize!")).output, output)


@pytest.mark.parametrize("api", APIS)
async def test_a_wrong_key_is_an_auth_error(client, api):
    with pytest.raises(RunFailed, match="401") as failed:
        await client.run(Agent("a", model=f"locked-{api}:smol", **BRIEF), "Hi")
    assert failed.value.error.kind == "auth"


@pytest.mark.parametrize("api", APIS)
async def test_a_context_overflow_is_named(client, api):
    with pytest.raises(RunFailed) as failed:
        await client.run(Agent("a", model=f"{api}:smol", **BRIEF), "word " * 6000)
    assert failed.value.error.kind == "context_length"


@pytest.mark.parametrize("api", APIS)
async def test_an_answer_that_reaches_the_token_limit_is_no_success(client, api):
    agent = Agent("a", model=f"{api}:smol", temperature=0, max_tokens=3)
    with pytest.raises(RunFailed) as failed:
        await client.run(agent, "Tell me a long story.")
    assert failed.value.error.kind == "truncated"


@pytest.mark.parametrize("api", APIS)
async def test_the_model_calls_a_python_tool(client, api):
    agent = Agent("a", model=f"{api}:smol", tools=[get_weather], max_turns=4, **BRIEF)
    result = await client.run(agent, "What is the weather in Paris?")
    call = result.tool_calls[0]
    assert call.name == "get_weather" and not call.is_error
    assert call.result == get_weather(**call.arguments)


async def test_an_evaluation_compares_two_apis_and_is_free_the_second_time(client, id):
    mood = Agent(
        "mood", instructions="Is this happy or sad?", output=Mood, repairs=0, max_tokens=24
    )
    cases = [{"text": "I won a prize!", "mood": "happy"}, {"text": "My cat died.", "mood": "sad"}]
    options = {"expect": "mood", "models": ["openai:smol", "anthropic:smol"], "id": id}

    first = await client.evaluate(mood, cases, **options)
    again = await client.evaluate(mood, cases, **options)

    samples = [each for case in first.cases for some in case.samples.values() for each in some]
    assert len(samples) == 4
    assert all(
        not each.error or each.error.kind in ("truncated", "invalid_output") for each in samples
    )
    for was, now in zip(first.variants, again.variants, strict=True):
        assert was.low <= was.score <= was.high and was.paid_usd == was.cost_usd > 0
        assert now == was.model_copy(update={"paid_usd": 0})
