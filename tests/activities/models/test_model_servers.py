"""Servers that fail, or that speak their API with an accent."""

import json
import time
from email.utils import formatdate

import pytest

from stretto import Agent, RunFailed
from stretto.activities.models.failures import retry_after
from stretto.testing import Cut, Fail, Raw, Say, Stall, Use

APIS = ["openai", "openai-responses", "anthropic"]
PLAIN = Agent("a", model="openai:m")


def echo(word: str = "nothing") -> str:
    """Repeat a word."""
    return word


WITH_TOOL = Agent("a", model="openai:m", tools=[echo])


def chunk(finish=None, usage=None, **delta):
    """As JSON in ASCII, which can carry half a character."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return json.dumps({"choices": [choice], "usage": usage})


def call(arguments, name="echo", **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


async def failure(client, agent):
    with pytest.raises(RunFailed) as failed:
        await client.run(agent, "Hi")
    return failed.value.result


OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
HALF = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hal"}}
FAILED = {"type": "response.failed", "response": {"error": {"code": "server_error"}}}


@pytest.mark.parametrize(
    ("api", "broken"),
    [
        *[(api, Cut("Hal")) for api in APIS],
        ("openai", Cut("Hal", drop=True)),
        ("openai", Raw([chunk(content="Hal"), {"error": {"message": "Oops"}}, "[DONE]"])),
        ("openai", Raw([chunk("error", content="Hal"), "[DONE]"])),
        ("openai", Raw([chunk(content="Hal"), '{"choi', chunk("stop"), "[DONE]"])),
        ("openai", Raw(["[DONE]"])),
        ("openai", Raw({"error": {"code": 502, "message": "Upstream"}})),
        ("anthropic", Raw([HALF, OVERLOADED])),
        ("openai-responses", Raw([{"type": "response.output_text.delta", "delta": "Hal"}, FAILED])),
    ],
)
async def test_a_broken_stream_is_void_and_tried_again(client, models, api, broken):
    models.on("m", broken, "Half and half")
    result = await client.run(PLAIN.using(model=f"{api}:m"), "Hi")
    assert result.text == "Half and half"
    assert result.usage.estimated and result.usage.input_tokens > 10
    first, second = models.requests
    assert first.headers["idempotency-key"] == second.headers["idempotency-key"]


@pytest.mark.parametrize(
    ("reply", "kind", "transient"),
    [
        (Fail(401), "auth", False),
        (Raw([], status=403), "auth", False),
        (Raw('[{"error": {"message": "API key not valid."}}]', status=400), "auth", False),
        (Fail(429, "Check your plan.", code="insufficient_quota"), "quota", False),
        (Fail(400, "Your credit balance is too low"), "quota", False),
        (Fail(400, "Too much", code="context_length_exceeded"), "context_length", False),
        (Fail(400, "prompt is too long: 9 tokens > 8 maximum"), "context_length", False),
        (Fail(400, "Blocked", code="content_filter"), "refused", False),
        (Fail(404), "bad_request", False),
        (Raw(status=307, headers={"Location": "/v1/messages"}), "config", False),
        (Fail(429, "Quota exceeded for requests per minute"), "rate_limit", True),
        (Fail(529), "overloaded", True),
        (Raw("<html>Bad gateway</html>", status=502), "overloaded", True),
    ],
)
async def test_errors_are_classified_and_cost_nothing(client, models, reply, kind, transient):
    models.on("m", reply)
    result = await failure(client, PLAIN.using(retries=1))
    assert (result.error.kind, result.error.transient) == (kind, transient)
    assert len(models.requests) == 1 + transient
    assert (result.usage.input_tokens, result.usage.cost_usd) == (0, 0)


async def test_a_web_page_is_no_answer(client, models):
    models.on("m", Raw("<html>", headers={"Content-Type": "text/html"}))
    assert "Check the base URL" in (await failure(client, PLAIN)).error.message


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("finish", "kind"), [("length", "truncated"), ("content_filter", "refused")]
)
async def test_an_unfinished_answer_fails_but_is_paid(client, models, api, finish, kind):
    models.on("m", Say("Once upon", finish=finish, usage=(7, 2)))
    result = await failure(client, PLAIN.using(model=f"{api}:m"))
    assert (result.error.kind, len(models.requests)) == (kind, 1)
    assert (result.usage.output_tokens, result.usage.estimated) == (2, False)


async def test_a_refusal_is_quoted(client, models):
    models.on("m", Raw([chunk(refusal="I can't "), chunk("stop", refusal="help."), "[DONE]"]))
    error = (await failure(client, PLAIN)).error
    assert error.kind == "refused" and "I can't help." in error.message


async def test_a_retry_waits_as_long_as_the_server_asks(client, models):
    models.on("m", Fail(429, retry_after=0.4), Fail(429, retry_after="soon"), "Hello")
    assert (await client.run(PLAIN, "Hi")).text == "Hello"
    assert models.requests[1].started_at - models.requests[0].ended_at >= 0.39


def test_retry_after_may_be_a_date_or_junk():
    in_a_minute = formatdate(time.time() + 60, usegmt=True)
    assert retry_after({"retry-after": in_a_minute}) == pytest.approx(60, abs=10)
    assert retry_after({"retry-after": "2", "retry-after-ms": "1500"}) == 1.5
    for junk in ("", "soon", "-1", "nan", "inf", "Mon, 99 Jan 99999999999 00:00:00 GMT"):
        assert retry_after({"retry-after": junk}) is None


async def test_a_timeout_closes_the_connection_and_estimates_the_cost(client, models):
    models.on("m", Stall("So far"))
    result = await failure(client, PLAIN.using(timeout=0.5, retries=0))
    assert result.error.kind == "timeout"
    assert result.usage.estimated and result.usage.output_tokens == 2
    await models.wait_for(lambda: models.requests[0].disconnected)


async def test_a_whole_answer_counts_although_its_stream_never_closes(client, models):
    models.on("m", Raw([chunk("stop", content="Hi") + "\n\ndata: [DONE]", b""], chunk_delay=999))
    assert (await client.run(PLAIN, "Hi")).text == "Hi"


async def test_cumulative_usage_counts_once(client, models):
    def used(tokens):
        return {"prompt_tokens": 5, "completion_tokens": tokens}

    stream = [{"choices": []}, b": ping\n\n", chunk(None, used(1), content="a")]
    models.on("m", Raw([*stream, chunk("stop", used(2), content="b")]))
    result = await client.run(PLAIN, "Hi")
    assert (result.text, result.usage.input_tokens, result.usage.output_tokens) == ("ab", 5, 2)


async def test_split_and_lone_surrogates_do_not_lose_the_answer(client, models):
    pieces = [chunk(content=piece) for piece in ("a\ud83d", "\ude00 \udc00", " \u2028\ud83d")]
    models.on("m", Raw([call('{"word": "\\ud83d"}'), "[DONE]"]), Raw([*pieces, "[DONE]"]))
    assert (await client.run(WITH_TOOL, "Hi")).text == "a😀 \ufffd \u2028\ufffd"
    assert models.requests[1].tool_results == ["\ufffd"]


A, B = '{"word": "a"}', '{"word": "b"}'


@pytest.mark.parametrize(
    ("calls", "results"),
    [
        ([call(""), call(None, index=1), call("null", index=2)], ["nothing"] * 3),
        ([call({"word": "a"}), call(json.dumps(B), index=1)], ["a", "b"]),
        ([call(A, index=0, id="1"), call(B, index=0, id="2")], ["a", "b"]),
        ([call(A), call(B)], ["a", "b"]),
        ([call(A, index=0, id="same"), call(B, index=1, id="same")], ["a", "b"]),
        ([call(A[:5], index=0, id="1"), call(A[5:], index=0, id="1")], ["a"]),
        ([call("", index=0), call(B, index=1), call(A, name=None, index=0)], ["a", "b"]),
    ],
)
async def test_odd_tool_calls_run_and_go_back_well_formed(client, models, calls, results):
    models.on("m", Raw([*calls, chunk("stop"), "[DONE]"]), "Done")
    await client.run(WITH_TOOL, "Hi")
    second = models.requests[1]
    assert second.tool_results == results
    sent = second.body["messages"][1]["tool_calls"]
    assert len({c["id"] for c in sent if c["id"]}) == len(results)
    assert all(isinstance(json.loads(c["function"]["arguments"]), dict) for c in sent)


@pytest.mark.parametrize("api", APIS)
async def test_a_model_is_told_of_arguments_that_are_not_json(client, models, api):
    models.on("m", [Say(reasoning="Hmm."), Use("echo", '{"word": "cu')], "Sorry")
    await client.run(WITH_TOOL.using(model=f"{api}:m"), "Hi")
    assert "not valid JSON" in models.requests[1].tool_results[0]
    assert '\\"cu' not in json.dumps(models.requests[1].body)


async def test_signatures_go_back_whole(client, models):
    def thought(**piece):
        return chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, **piece}])

    signed = {"google": {"thought_signature": "g"}}
    thoughts = [thought(text="One "), thought(text="two"), thought(signature="s")]
    models.on("m", Raw([*thoughts, call(A, extra_content=signed), "[DONE]"]), "Done")
    await client.run(WITH_TOOL, "Hi")
    sent = models.requests[1].body["messages"][1]
    assert sent["tool_calls"][0]["extra_content"] == signed
    assert sent["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "One two", "signature": "s"}
    ]


async def test_fields_that_a_server_refuses_are_dropped_once_and_for_all(client, models):
    complaints = {
        "stream_options": Fail(422, "Extra inputs are not permitted: stream_options"),
        "max_tokens": Fail(400, "'max_tokens' is not supported. Use 'max_completion_tokens'."),
        "response_format": Fail(400, "This response_format type is unavailable"),
    }
    models.on("picky", lambda r: next((v for k, v in complaints.items() if k in r.body), "true"))
    agent = Agent("a", model="openai:picky", output=bool, max_tokens=9, retries=0)
    for _ in range(2):
        assert (await client.run(agent, "Hi")).output is True
    assert [request.status for request in models.requests] == [422, 400, 400, 200, 200]
    assert models.requests[-1].body["max_completion_tokens"] == 9
