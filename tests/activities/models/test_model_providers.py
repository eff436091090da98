"""What a worker's owner sets up: URLs, keys, limits, prices and further APIs."""

import asyncio
import json
import socket
import time

import pytest

from stretto import Agent, RunFailed, connect, pipeline
from stretto.activities.models import ModelApi, provider_for, register_api
from stretto.core.data.errors import StepError
from stretto.core.data.settings import Price, Provider, Settings
from stretto.testing import Fail, Gate, Raw, Say, Stall, Use

LOCAL = Agent("a", model="local:m")
CANARY = "sk-canary-7f3a9c1e5b2d4086"


@pytest.fixture
def local(home, models):
    """`local(**fields)` connects a worker whose provider `local` has those settings."""

    def connect_with(prices=None, **fields):
        provider = Provider(**{"base_url": f"{models.url}/v1", **fields})
        settings = Settings(providers={"local": provider}, prices=prices or {}, retry_delay=0)
        return connect(home=home, settings=settings)

    return connect_with


def fan_out(width):
    return pipeline("wide").parallel([LOCAL.using(name=f"a{n}") for n in range(width)])


async def test_the_makers_variables_are_read_at_each_call(home, models, monkeypatch):
    models.on("m", Fail(401), "Hello")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{models.url}/v1/")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    agent = Agent("a", model="openai:m")
    async with connect(home=home, settings=Settings()) as client:
        with pytest.raises(RunFailed, match="OPENAI_API_KEY is not set"):
            await client.run(agent, "Hi")
        monkeypatch.setenv("OPENAI_API_KEY", "stale")
        with pytest.raises(RunFailed, match=r"openai refused the key in OPENAI_API_KEY \(401\)"):
            await client.run(agent, "Hi")
        monkeypatch.setenv("OPENAI_API_KEY", " fresh\r\n")
        assert (await client.run(agent, "Hi")).text == "Hello"
    assert [r.headers["authorization"] for r in models.requests] == ["Bearer stale", "Bearer fresh"]


@pytest.mark.parametrize(
    ("model", "entry", "message"),
    [
        ("gpt-5", {}, "must be provider:model"),
        ("antropic:m", {}, 'Did you mean "anthropic"'),
        ("local:m", {"api": "opena"}, 'Did you mean "openai"'),
        ("local:m", {"base_url": "localhost:8080"}, "base_url of provider local must be a URL"),
        ("local:m", {"base_url": "http://me:pw@localhost"}, "no login"),
        ("local:m", {"api_key_env": "NO_SUCH_KEY"}, "NO_SUCH_KEY is not set"),
        ("local:m", {"api_key": "a\r\nX-Evil: 1"}, "line break"),
    ],
)
def test_a_wrong_provider_is_explained(model, entry, message):
    provider = Provider(**{"base_url": "http://localhost", **entry})
    with pytest.raises(StepError, match=message) as raised:
        provider_for(model, Settings(providers={"local": provider}))
    assert not raised.value.transient


def test_a_makers_key_goes_to_no_other_provider(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", CANARY)
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    other = Provider(api="anthropic", base_url="http://localhost/v1?version=1")
    settings = Settings(providers={"other": other, "anthropic": Provider(max_concurrency=2)})
    assert provider_for("anthropic:m", settings).headers["x-api-key"] == CANARY
    assert "x-api-key" not in provider_for("other:m", settings).headers
    assert provider_for("other:m", settings).url == "http://localhost/v1/messages?version=1"


async def test_an_echoed_key_is_neither_shown_nor_stored(local, models):
    def note(text: str) -> str:
        """Take a note."""
        return text

    echo = [Say(f"It is {CANARY}", reasoning=CANARY, chunks=9), Use("note", {"text": CANARY})]
    models.on("m", echo, Fail(400, f"Bad request from {CANARY}"))
    async with local(headers={"X-Token": CANARY}) as client:
        with pytest.raises(RunFailed, match=r"Bad request from \[secret\]") as failed:
            await client.run(Agent("a", model="local:m", tools=[note]), "Hi")
    assert models.requests[0].headers["x-token"] == CANARY
    assert CANARY not in failed.value.result.model_dump_json()
    assert CANARY not in json.dumps(models.requests[1].body)  # which is the stored transcript


async def test_your_own_price_comes_first(local, models):
    models.on("m", Say("Hi", usage=(100, 10, 40)))
    async with local(prices={"local:m": Price(input=2, output=10, cached_input=1)}) as client:
        usage = (await client.run(LOCAL, "Hi", budget=1.0)).usage
    assert usage.cost_usd == pytest.approx((60 * 2 + 40 * 1 + 10 * 10) / 1e6)


async def test_silence_is_a_stall_but_slowness_is_not(local, models):
    models.on("m", Stall(), Stall("So"), Say("Slowly", chunks=6, chunk_delay=0.15))
    async with local(stall_timeout=0.5) as client:
        assert (await client.run(LOCAL, "Hi")).text == "Slowly"
    assert [request.disconnected for request in models.requests] == [True, True, False]


async def test_a_server_that_is_down_costs_nothing(local):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with local(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}") as client:
            with pytest.raises(RunFailed, match="can't connect to local") as failed:
                await client.run(LOCAL, "Hi")
    assert failed.value.error.kind == "connection" and failed.value.result.usage.input_tokens == 0


async def test_a_connection_that_the_server_gave_up_costs_no_retry(local):
    answer = b'{"choices": [{"message": {"content": "Hello"}}]}'
    dropped = []

    async def answer_once(reader, writer):
        await reader.readuntil(b'"stream"')
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(answer), answer))
        try:
            dropped.append(await reader.readuntil(b"POST"))
        except asyncio.IncompleteReadError:
            return
        finally:
            writer.close()

    async with await asyncio.start_server(answer_once, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with local(base_url=url) as client:
            for _ in range(2):
                assert (await client.run(LOCAL.using(retries=0), "Hi")).text == "Hello"
    assert len(dropped) == 1


async def test_calls_beyond_max_concurrency_wait_without_using_their_timeout(local, models):
    models.on("m", Say("Hi", delay=0.3))
    agents = [LOCAL.using(name=f"a{n}", timeout=1, retries=0) for n in range(8)]
    async with local(max_concurrency=2) as client:
        await client.run(pipeline("wide").parallel(agents), "Hi")
    calls = models.requests
    assert max(sum(o.started_at <= r.started_at < o.ended_at for o in calls) for r in calls) == 2


async def test_requests_per_second_spaces_the_starts(local, models):
    models.on("m", "Hi")
    async with local(requests_per_second=5) as client:
        await client.run(fan_out(1), "Hi")  # so that setting up doesn't pass for spacing
        began = time.time()
        await client.run(fan_out(4), "Hi")
    assert models.requests[-1].started_at - began >= 0.6


async def test_no_connection_limit_queues_a_wide_fan_out(local, models):
    gate = Gate()
    models.on("m", Say("Hi", until=gate))
    async with local() as client:
        handle = await client.start(fan_out(110), "Hi")
        await models.wait_for(lambda: len(models.requests) == 110, timeout=60)
        gate.open()
        await handle.result()
    assert len({request.headers["idempotency-key"] for request in models.requests}) == 110


async def test_a_registered_api_serves_a_provider(local, models):
    class Plain(ModelApi):
        @staticmethod
        def path(base):
            return f"{base}/chat/completions"

        def body(self):
            return {
                "model": self.request.model,
                "messages": [],
                "ask": self.request.messages[-1].text,
            }

        def read_event(self, event):
            self.say(event["text"])
            self.ending = "complete" if event.get("done") else None

        read_whole = read_event

    register_api("plain", Plain)
    models.on("m", Raw([{"text": "Hel"}, {"text": "lo", "done": True}]))
    async with local(api="plain") as client:
        assert (await client.run(LOCAL, "Hi")).text == "Hello"
    assert models.requests[0].body["ask"] == "Hi"
