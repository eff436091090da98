"""The bridge to pydantic-ai's models, against llama.cpp and a real, tiny model."""

from typing import Literal

import pytest
from pydantic import BaseModel

from stretto import Agent, Price, Provider, RunFailed, Settings, connect

MODEL = "pydantic-ai:openai-chat:smol"
BRIEF = {"model": MODEL, "temperature": 0, "max_tokens": 60}


class Sky(BaseModel):
    sky: Literal["sunny", "rainy"]


@pytest.fixture
async def client(llama, home):
    local = Provider(base_url=f"{llama.url}/v1", api_key=llama.api_key)
    prices = {MODEL: Price(input=1, output=2)}
    settings = Settings(providers={"pydantic-ai:openai-chat": local}, prices=prices)
    async with connect(home=home, settings=settings) as client:
        yield client


async def test_a_tool_loop_with_structured_output_resumes(client, id, tmp_path):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        with (tmp_path / "asked").open("a") as log:
            print(city, file=log)
        return "It is sunny. Now answer in words."  # or so small a model calls it again

    agent = Agent("a", tools=[get_weather], output=Sky, max_turns=4, **BRIEF)
    with pytest.raises(RunFailed) as failed:
        await client.run(agent, "What is the weather in Paris?", id=id, budget=1e-9)
    assert failed.value.error.kind == "budget" and failed.value.result.usage.input_tokens > 0
    result = await client.resume(id, agent, budget=1.0)
    assert isinstance(result.output, Sky)
    assert [call.name for call in result.tool_calls] == ["get_weather"]
    assert len((tmp_path / "asked").read_text().splitlines()) == 1
    usage = result.usage
    assert usage.cost_usd == pytest.approx((usage.input_tokens + 2 * usage.output_tokens) / 1e6)


@pytest.mark.parametrize(
    "prompt, max_tokens, kind",
    [("word " * 6000, 200, "context_length"), ("Tell me a long story.", 3, "truncated")],
    ids=["input", "answer"],
)
async def test_what_is_too_long_is_named(client, prompt, max_tokens, kind):
    with pytest.raises(RunFailed) as failed:
        await client.run(Agent("a", **BRIEF | {"max_tokens": max_tokens}), prompt)
    assert failed.value.error.kind == kind
