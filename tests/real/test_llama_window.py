"""An agent meets the context limit of llama.cpp, of which Stretto is not told."""

import pytest

from stretto import Agent, Provider, Settings, connect

BRIEF = {"model": "local:smol", "temperature": 0, "max_tokens": 100}


@pytest.fixture
async def client(small_llama, home):
    local = Provider(base_url=f"{small_llama.url}/v1", api_key=small_llama.api_key)
    async with connect(home=home, settings=Settings(providers={"local": local})) as client:
        yield client


def refusals(server):
    return server.log.read_text().count("exceeds the available context size")


async def test_older_turns_are_summarised(client, small_llama, id):
    """The model can't be relied on to call tools for long, so a conversation fills its context."""
    only_ok = {"grammar": 'root ::= "OK"'}  # or it may ramble past its token limit
    agent = Agent("a", instructions="Say OK.", options=only_ok, **BRIEF)
    before, summaries = refusals(small_llama), []
    for day in range(4):
        notes = f"Notes of day {day}: " + "The cat sat on the mat, and then it slept. " * 35
        handle = await client.start(agent, notes, conversation=id)
        summaries += [event async for event in handle.events() if event.type == "compacted"]
        await handle.result()
    assert refusals(small_llama) > before and summaries[0].summary.strip()


async def test_a_result_larger_than_the_window_is_stored(client, small_llama):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        return f"It is sunny in {city}. " * 5000

    agent = Agent("a", tools=[get_weather], max_turns=2, **BRIEF)
    before = refusals(small_llama)
    handle = await client.start(agent, "What is the weather in Paris?")
    calls = [e async for e in handle.events() if e.type == "call_finished" and e.kind == "model"]
    # Whether the model then answers or asks again is its own affair.
    assert refusals(small_llama) == before + 1
    assert calls[0].usage.input_tokens + 400 < calls[-1].usage.input_tokens < 1536
