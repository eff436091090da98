"""Models behind pydantic-ai: Gemini's and Bedrock's wire formats against local doubles."""

import asyncio
import base64
import json
import os
import subprocess
import sys

import pytest
from aiohttp import web
from pydantic import BaseModel

from stretto import Agent, File, Input, Provider, RunFailed, Settings, connect, failover
from stretto.testing import Cut, Stall

pytestmark = pytest.mark.slow

MODEL = "pydantic-ai:google:gemini-3-flash-preview"
KEY = "AIza-canary-5f0c1d7e9a3b4c68"
SIGNATURE = base64.b64encode(b"\xfb\xff signed thought").decode()
USAGE = {
    "promptTokenCount": 1000,
    "cachedContentTokenCount": 400,
    "candidatesTokenCount": 60,
    "thoughtsTokenCount": 40,
}


class Forecast(BaseModel):
    city: str
    sunny: bool


def says(*parts, finish="STOP"):
    """The events of one answer, a part each."""
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    events = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    if finish:
        events[-1]["candidates"][0]["finishReason"] = finish
        events[-1]["usageMetadata"] = USAGE
    return events


def refuses(status, message, *details):
    return status, {"error": {"code": status, "message": message, "details": details}}


def asks(city, **more):
    return {"functionCall": {"name": "weather", "args": {"city": city}}, **more}


class Double:
    """Gives `replies` in order, and the last one from then on."""

    def __init__(self):
        self.replies, self.requests, self.headers, self.transports = [], [], [], []

    async def answer(self, request):
        self.requests.append(await request.json())
        self.headers.append(request.headers)
        self.transports.append(request.transport)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if isinstance(reply, tuple):
            return web.json_response(reply[1], status=reply[0])
        events = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in reply)
        return web.Response(text=events, content_type="text/event-stream")


@pytest.fixture
async def double():
    made, app = Double(), web.Application()
    app.router.add_post("/v1beta/models/{model}:streamGenerateContent", made.answer)
    app.router.add_post("/model/{model}/converse-stream", made.answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    made.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield made
    await runner.cleanup()


@pytest.fixture
async def client(home, double, models, monkeypatch):
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", double.url)
    monkeypatch.setenv("GOOGLE_API_KEY", KEY)
    monkeypatch.delenv("GEMINI_API_KEY", raising=False)
    scripted = models.settings.providers["openai"]
    providers = {
        "openai": scripted,
        "pydantic-ai:openai-chat": scripted.model_copy(update={"stall_timeout": 5}),
        "pydantic-ai:bedrock": Provider(base_url=double.url),
    }
    async with connect(home=home, settings=Settings(providers=providers, retry_delay=0)) as client:
        yield client


async def test_a_tool_loop_with_structured_output_resumes(client, double, id, tmp_path):
    def weather(city: str) -> str:
        with (tmp_path / "asked").open("a") as log:
            print(city, file=log)
        if city == "Atlantis":
            raise ValueError("no such city")
        return "sunny"

    agent = Agent("a", model=MODEL, instructions="Be brief.", tools=[weather], output=Forecast)
    thought = {"text": "Two cities.", "thought": True}
    double.replies = [
        says(thought, asks("Paris", thoughtSignature=SIGNATURE), asks("Atlantis")),
        refuses(400, f"API key not valid: {KEY}"),
        says('{"city": "Paris", ', '"sunny": true}'),
    ]
    with pytest.raises(RunFailed) as failed:
        await client.run(agent, "Where is it sunny?", id=id, budget=1.0)
    assert failed.value.error.kind == "auth" and KEY not in str(failed.value)
    result = await client.resume(id, agent)

    assert result.output == Forecast(city="Paris", sunny=True)
    assert sorted((tmp_path / "asked").read_text().split()) == ["Atlantis", "Paris"]
    first, refused, last = double.requests
    assert refused == last and double.headers[0]["x-goog-api-key"] == KEY
    assert last["systemInstruction"]["parts"][0]["text"].startswith("Be brief.")
    assert first["tools"][0]["functionDeclarations"][0]["name"] == "weather"
    _, said, told = last["contents"]
    assert said["parts"][0] == thought
    signature = said["parts"][1]["thoughtSignature"]
    assert base64.urlsafe_b64decode(signature) == base64.b64decode(SIGNATURE)
    paris, atlantis = (part["functionResponse"]["response"] for part in told["parts"])
    assert "sunny" in paris.values() and "no such city" in atlantis["error"]
    assert (result.usage.input_tokens, result.usage.output_tokens) == (2000, 200)
    assert result.usage.cost_usd == pytest.approx(2 * (600 * 0.5 + 400 * 0.05 + 100 * 3) / 1e6)


async def test_text_is_streamed_without_thoughts_and_files_are_attached(client, double):
    double.replies = [says({"text": "Hm.", "thought": True}, "A ", "dot.")]
    agent = Agent("a", model=MODEL, temperature=0.5, max_tokens=99, options={"seed": 7})
    handle = await client.start(agent, Input("See.", files=[File.from_bytes("a.png", b"\x89PNG")]))
    deltas = [event.text async for event in handle.events() if event.type == "text_delta"]
    assert "".join(deltas) == (await handle.result()).text == "A dot."
    [request] = double.requests
    assert "image/png" in json.dumps(request["contents"][0]["parts"][1])
    assert {"temperature": 0.5, "maxOutputTokens": 99, "seed": 7}.items() <= request[
        "generationConfig"
    ].items()


async def test_a_schema_is_enforced_unless_the_server_refuses_it(client, double):
    double.replies = [refuses(400, "response_json_schema is too complex"), says("true")]
    assert (await client.run(Agent("a", model=MODEL, output=bool), "?")).output is True
    enforced = ["responseJsonSchema" in r.get("generationConfig", {}) for r in double.requests]
    assert enforced == [True, False]


async def test_each_failure_has_its_kind_and_costs_one_request(client, double):
    agent = Agent("a", model=MODEL, retries=0)
    cases = [
        (refuses(503, "The model is overloaded."), "overloaded"),
        (refuses(400, "The input exceeds the maximum number of tokens allowed"), "context_length"),
        (refuses(404, "No such model"), "bad_request"),
        (says("Half", finish="MAX_TOKENS"), "truncated"),
        (says("Half", finish="SAFETY"), "refused"),
        ([{"promptFeedback": {"blockReason": "SAFETY"}}], "refused"),
        (says(asks("Paris"), finish="OTHER"), "invalid_output"),
        (says("Half", finish="MALFORMED_FUNCTION_CALL"), "transient"),
        (says("Half", finish=None), "connection"),
        ([*says("Half", finish=None), refuses(500, "Internal error")[1]], "overloaded"),
    ]
    for number, (reply, kind) in enumerate(cases, 1):
        double.replies = [reply]
        with pytest.raises(RunFailed) as failed:
            await client.run(agent, "go")
        assert (failed.value.error.kind, len(double.requests)) == (kind, number), failed.value


async def test_a_rate_limit_is_waited_out_or_failed_over(client, double, models):
    wait = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "1s"}
    limit = refuses(429, "You exceeded your current quota.", wait)
    double.replies = [says("warm"), limit, says("ok"), limit]
    await client.run(Agent("a", model=MODEL), "go")
    started = asyncio.get_running_loop().time()
    assert (await client.run(Agent("a", model=MODEL), "go")).text == "ok"
    assert asyncio.get_running_loop().time() - started >= 1
    models.on("spare", "from the spare")
    result = await client.run(failover("f", [MODEL, "openai:spare"]), "go")
    assert (result.text, result.attempts[0].error.kind) == ("from the spare", "rate_limit")
    assert len(double.requests) == 4


async def test_bedrock_makes_no_tries_of_its_own(client, double, monkeypatch):
    env = {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    double.replies = [(503, {"message": "Try again later."})]
    with pytest.raises(RunFailed, match="Try again later") as failed:
        await client.run(
            Agent("a", model="pydantic-ai:bedrock:amazon.nova-pro-v1:0", retries=0), "go"
        )
    assert (failed.value.error.kind, len(double.requests)) == ("overloaded", 1)


async def test_bedrock_gets_cache_points_only_where_a_prefix_comes_again(
    client, double, monkeypatch
):
    env = {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    double.replies = [(503, {"message": "Try again later."})]
    model = "pydantic-ai:bedrock:anthropic.claude-sonnet-4-6"
    agent = Agent("a", model=model, instructions="Obey" * 4000, retries=0)
    for step in (agent, agent.map()):
        with pytest.raises(RunFailed):
            await client.run(step, ["x", "y"])
    assert ["cachePoint" in str(each["system"]) for each in double.requests] == [False, True, True]
    assert "cachePoint" not in str([each["messages"] for each in double.requests])


async def test_a_stream_that_is_cut_or_stalls_is_no_answer(client, models):
    agent = Agent("a", model="pydantic-ai:openai-chat:m", retries=0)
    for reply, kind in (
        (Cut("Half"), "connection"),
        (Cut("Half", drop=True), "connection"),
        (Stall("Half"), "stall"),
    ):
        models.on("m", reply)
        with pytest.raises(RunFailed) as failed:
            await client.run(agent, "go")
        assert failed.value.error.kind == kind and failed.value.result.usage.estimated
    assert len(models.requests) == 3


async def test_a_cancel_closes_the_request(client, models):
    models.on("m", Stall("Half"))
    handle = await client.start(Agent("a", model="pydantic-ai:openai-chat:m", retries=0), "go")
    await models.wait_for(lambda: models.requests)
    await handle.cancel()
    with pytest.raises(RunFailed) as failed:
        await handle.result()
    assert failed.value.error.kind == "cancelled"
    await models.wait_for(lambda: models.requests[0].disconnected)


@pytest.mark.parametrize(
    "model, options, kind, message",
    [
        ("pydantic-ai:gemini", {}, "config", "pydantic-ai:provider:model"),
        ("pydantic-ai:gogle:gemini-3-flash-preview", {}, "config", "Unknown model"),
        ("pydantic-ai:claude-agent:sonnet", {}, "config", "Use acp:claude"),
        ("pydantic-ai:cohere:command", {}, "config", r"pydantic-ai-slim\[cohere\]"),
        (MODEL, {"thinkng": "low"}, "config", 'Did you mean "thinking"'),
        (MODEL, {"extra_body": {"model": "other"}}, "config", 'can\'t set "extra_body"'),
        (MODEL, {"max_retries": 5}, "config", 'can\'t set "max_retries"'),
    ],
)
async def test_a_wrong_name_or_option_is_named(client, double, model, options, kind, message):
    with pytest.raises(RunFailed, match=message) as failed:
        await client.run(Agent("a", model=model, options=options), "go")
    assert (failed.value.error.kind, double.requests) == (kind, [])


async def test_each_run_has_its_own_key(home, double, models, monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", KEY)
    google = Provider(base_url=double.url, api_key=lambda ctx: f"key-of-{ctx.values['user']}")
    double.replies = [says("ok")]
    async with connect(home=home, settings=Settings(providers={"pydantic-ai:google": google})) as c:
        for user in ("ann", "bo"):
            await c.run(Agent("a", model=MODEL), "go", context={"user": user})
        await models.wait_for(lambda: all(each.is_closing() for each in double.transports))
    assert [headers["x-goog-api-key"] for headers in double.headers] == ["key-of-ann", "key-of-bo"]


async def test_a_missing_key_is_named(client, monkeypatch):
    monkeypatch.delenv("GOOGLE_API_KEY")
    with pytest.raises(RunFailed, match="GOOGLE_API_KEY") as failed:
        await client.run(Agent("a", model=MODEL), "go")
    assert failed.value.error.kind == "auth"


def test_without_the_extra_other_models_work_and_the_error_gives_the_command(home, models):
    models.on("m", "hello")
    program = f"""
import asyncio, sys
from stretto import Agent, RunFailed
async def main():
    print((await Agent("a", model="openai:m").run("go")).text, "pydantic_ai" in sys.modules)
    sys.modules["pydantic_ai"] = None
    try:
        await Agent("a", model={MODEL!r}).run("go")
    except RunFailed as failed:
        print(failed.error.message)
asyncio.run(main())
"""
    done = subprocess.run(
        [sys.executable, "-Pc", program],
        env=os.environ | models.env,
        capture_output=True,
        text=True,
    )
    works, error = done.stdout.splitlines()
    assert works == "hello False" and 'pip install ".[pydantic-ai]"' in error
