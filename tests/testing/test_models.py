import asyncio
import json

import httpx
import pytest
from pydantic import BaseModel

from stretto.testing import Cut, Fail, Gate, Models, Raw, Say, Stall, Use

PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
every_api = pytest.mark.parametrize("path", PATHS)


@pytest.fixture
def server():
    with Models() as models:
        yield models


@pytest.fixture
async def ask(server):
    async with httpx.AsyncClient(base_url=server.url, verify=False, trust_env=False) as http:

        async def ask(model="m", prompt="hi", path=PATHS[0], **body):
            field = "input" if path.endswith("responses") else "messages"
            first = {"model": model, field: [{"role": "user", "content": prompt}]}
            return await http.post(path, json=first | body)

        yield ask


def said(response):
    return response.json()["choices"][0]["message"]["content"]


async def test_replies_come_in_order_and_the_last_repeats(server, ask):
    server.on("openai:m", "one", "two")
    assert [said(await ask()) for _ in range(3)] == ["one", "two", "two"]
    assert [call.finished for call in server.calls("m")] == [True] * 3


async def test_the_latest_matching_rule_wins(server, ask):
    server.on("*", "any").on("m", "named").on("m", "urgent", prompt="now")
    server.on(lambda request: request.prompt == "?", "asked")
    answers = [
        await ask("other"),
        await ask(),
        await ask(prompt="do it now"),
        await ask(prompt="?"),
    ]
    assert list(map(said, answers)) == ["any", "named", "urgent", "asked"]


async def test_values_and_functions_become_replies(server, ask):
    class Score(BaseModel):
        score: int

    async def echo(request):
        return request.prompt.upper()

    server.on("m", Score(score=3), [1], [], echo)
    assert [said(await ask()) for _ in range(4)] == ['{"score":3}', "[1]", "[]", "HI"]


@every_api
@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_carries_text_reasoning_calls_and_usage(server, ask, path, stream):
    server.on("m", [Say("Looking.", reasoning="Hmm.", usage=(71, 93)), Use("find"), Use("look")])
    response = await ask(path=path, stream=stream, stream_options={"include_usage": True})
    for part in ("Looking.", "Hmm.", '"find"', '"look"', 'tokens":71', 'tokens":93'):
        assert part in response.text
    assert ("event-stream" in response.headers["content-type"]) == stream


async def test_text_streams_in_chunks(server, ask):
    server.on("m", Say("abcdef", chunks=3, chunk_delay=0.001))
    lines = (await ask(path="/v1/messages", stream=True)).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [e["delta"]["text"] for e in events if "text" in e.get("delta", {})] == [
        "ab",
        "cd",
        "ef",
    ]


FIND = {"id": "c", "function": {"name": "find"}}
CONVERSATIONS = {
    "/v1/chat/completions": {
        "tools": [{"type": "function", "function": {"name": "find"}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Where?"}]},
            {"role": "assistant", "content": None, "tool_calls": [FIND]},
            {"role": "tool", "tool_call_id": "c", "content": "here"},
        ],
    },
    "/v1/responses": {
        "tools": [{"type": "function", "name": "find"}],
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": "Where?"},
            {"type": "function_call", "call_id": "c", "name": "find"},
            {"type": "function_call_output", "call_id": "c", "output": "here"},
        ],
    },
    "/v1/messages": {
        "tools": [{"name": "find", "input_schema": {"type": "object"}}],
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "Where?"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "find"}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "here"}],
            },
        ],
    },
}


@every_api
async def test_the_log_reads_the_same_for_every_api(server, ask, path):
    server.on("m", "ok", instructions="brief")
    await ask(path=path, **CONVERSATIONS[path])
    [call] = server.requests
    assert call.messages == [("user", "Where?"), ("assistant", ""), ("tool", "here")]
    assert (call.instructions, call.prompt) == ("Be brief.", "Where?")
    assert (call.tools, call.tool_results) == (["find"], ["here"])


@every_api
async def test_a_failure_has_its_status_message_and_wait(server, ask, path):
    server.on("m", Fail(429, message="Slow down.", retry_after=2))
    response = await ask(path=path)
    assert (response.status_code, response.headers["retry-after"]) == (429, "2")
    assert response.json()["error"]["message"] == "Slow down."
    assert not server.requests[0].finished


@every_api
async def test_a_cut_stream_ends_on_its_text(server, ask, path):
    server.on("m", Cut("half"), Cut("half", drop=True))
    assert "half" in (await ask(path=path, stream=True)).text.strip().splitlines()[-1]
    with pytest.raises(httpx.RemoteProtocolError):
        await ask(path=path, stream=True)
    assert not any(call.finished or call.disconnected for call in server.requests)


async def test_raw_replies_are_sent_as_given(server, ask):
    server.on("m", Raw([{"a": 1}, ("odd", "x"), b": note\n\n"]), Raw("<html>", status=502))
    assert (await ask()).text == 'data: {"a":1}\n\nevent: odd\ndata: x\n\n: note\n\n'
    response = await ask()
    assert (response.status_code, response.text) == (502, "<html>")


@pytest.mark.parametrize("reply", [Stall(), Stall("so far"), Say("late", until=Gate())])
async def test_a_client_that_leaves_is_noticed(server, ask, reply):
    server.on("m", reply)
    asking = asyncio.create_task(ask(stream=True))
    [call] = await server.wait_for(server.calls)
    asking.cancel()
    await server.wait_for(lambda: call.ended_at)
    assert call.disconnected and not call.finished


async def test_a_gate_holds_a_reply_until_it_opens(server, ask):
    gate = Gate()
    server.on("m", Say("late", until=gate))
    leaver, stayer = asyncio.create_task(ask()), asyncio.create_task(ask())
    await server.wait_for(lambda: len(server.requests) == 2)
    leaver.cancel()
    await server.wait_for(lambda: any(call.disconnected for call in server.requests))
    assert not stayer.done()
    gate.open()
    assert said(await stayer) == "late"


def post(models, **options):
    body = {"model": "m", "messages": [{"role": "user", "content": "hello"}]}
    return httpx.post(models.url + PATHS[0], json=body, verify=False, trust_env=False, **options)


def test_an_unscripted_call_is_refused_and_fails_the_block():
    with pytest.raises(AssertionError, match=r"'hello'.*models.on\('m'"), Models() as models:
        response = post(models)
    assert response.status_code == 400
    assert [call.model for call in models.unscripted] == ["m"]


def test_an_error_in_a_reply_function_fails_the_block():
    with pytest.raises(ZeroDivisionError), Models() as models:
        response = post(models.on("m", lambda request: 1 / 0))
    assert response.status_code == 400


def test_a_wait_that_times_out_shows_the_calls(server):
    post(server.on("m", "ok"))
    with pytest.raises(AssertionError, match="prompt='hello'"):
        server.wait_for_sync(lambda: server.calls("other"), timeout=0.01)
