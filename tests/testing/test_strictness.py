"""The scripted server refuses what the real APIs do, as the makers' own SDKs see it."""

import anthropic
import openai
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from stretto.testing import Models, Say, Use
from stretto.testing.checks import anthropic as claude, openai as gpt

HI = {"role": "user", "content": "Hi"}
OBJECT = {"type": "object", "properties": {}}
EITHER = {"type": "object", "anyOf": [OBJECT]}


@pytest.fixture
def ask(models):
    models.on("*", "Hello")
    options = {"api_key": "key", "max_retries": 0}
    with (
        openai.OpenAI(base_url=f"{models.url}/v1", **options) as one,
        anthropic.Anthropic(base_url=models.url, **options) as other,
    ):

        def ask(api, model=None, messages=(HI,), **body):
            if api == "chat":
                create, given = one.chat.completions.create, {"messages": messages}
            elif api == "responses":
                create, given = one.responses.create, {"input": messages}
            else:
                create, given = other.messages.create, {"messages": messages, "max_tokens": 99}
            usual = "claude-sonnet-5-6" if api == "messages" else "gpt-4.1"
            return create(model=model or usual, **given, extra_body=body)

        yield ask


def tool(api, name="find", schema=OBJECT):
    function = {"name": name, "parameters": schema}
    shapes = {
        "chat": {"type": "function", "function": function},
        "responses": {"type": "function", **function},
        "messages": {"name": name, "input_schema": schema},
    }
    return {"tools": [shapes[api]]}


FUNCTION = {"name": "find", "arguments": "{}"}
CALLS = {
    "chat": {"role": "assistant", "tool_calls": [{"id": "c", "function": FUNCTION}]},
    "responses": {"type": "function_call", "call_id": "c", **FUNCTION},
    "messages": {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "find"}]},
}
RESULTS = {
    "chat": {"role": "tool", "tool_call_id": "c", "content": "here"},
    "responses": {"type": "function_call_output", "call_id": "c", "output": "here"},
    "messages": {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}]},
}
OPEN_OUTPUT = {"type": "json_schema", "name": "answer", "strict": True, "schema": OBJECT}
REFUSED = [
    *[(api, {"colour": "blue"}, "colour") for api in CALLS],
    *[(api, tool(api, name="a.b"), "pattern") for api in CALLS],
    *[(api, tool(api, schema=EITHER), "top level") for api in CALLS],
    *[(api, tool(api, schema=OBJECT | {"required": True}), "(?i)schema") for api in CALLS],
    *[(api, {"messages": [HI, CALLS[api], HI]}, "tool") for api in CALLS],
    *[(api, {"messages": [HI, RESULTS[api]]}, "tool") for api in CALLS],
    ("chat", tool("chat", schema={"type": "object"}), "missing properties"),
    ("chat", {"model": "gpt-6-luna", **tool("chat")}, "use /v1/responses"),
    ("chat", {"model": "gpt-6-luna", "temperature": 0.2}, "Only the default"),
    ("chat", {"model": "o3", "max_tokens": 99}, "max_completion_tokens"),
    ("responses", {"reasoning_effort": "low"}, "Unknown parameter"),
    ("responses", {"max_output_tokens": 5}, ">= 16"),
    ("responses", {"text": {"format": OPEN_OUTPUT}}, "additionalProperties"),
    ("responses", {"store": False, "messages": [{"type": "reasoning", "id": "r"}]}, "not found"),
    ("messages", {"temperature": 0.2}, "deprecated"),
    ("messages", {"max_tokens": None}, "Field required"),
    ("messages", {"messages": [{"role": "user", "content": " "}]}, "non-whitespace"),
    ("messages", {"output_config": {"format": OPEN_OUTPUT}}, "not supported"),
]


@pytest.mark.parametrize(("api", "body", "words"), REFUSED)
def test_a_wrong_request_gets_the_makers_error_unless_strict_is_off(models, ask, api, body, words):
    with pytest.raises((anthropic if api == "messages" else openai).BadRequestError, match=words):
        ask(api, **body)
    assert ([r.status for r in models.refused], models.requests) == ([400], [])
    models.strict = False
    ask(api, **body)
    assert len(models.requests) == 1


@pytest.mark.parametrize("api", CALLS)
def test_right_requests_pass_and_a_compatible_server_may_have_other_fields(models, ask, api):
    ask(api, messages=[HI, CALLS[api], RESULTS[api]], **tool(api))
    ask(api, model="qwen3", top_k=5, temperature=0.2)
    assert not models.refused


def test_tools_pass_in_chat_completions_once_reasoning_is_off(ask):
    answer = ask("chat", "gpt-6-luna", reasoning_effort="none", temperature=0, **tool("chat"))
    assert answer.choices[0].message.content == "Hello"


def test_the_known_fields_are_those_of_the_sdks():
    assert set(gpt.CHAT_FIELDS) == set(CompletionCreateParamsStreaming.__annotations__)
    assert set(gpt.RESPONSES_FIELDS) == set(ResponseCreateParamsStreaming.__annotations__)
    in_headers = {"user_profile_id", "workspace_id"}
    assert set(claude.FIELDS) == set(MessageCreateParamsStreaming.__annotations__) - in_headers


def test_thinking_is_bound_to_its_text_and_to_all_before_it(models, ask):
    models.on("*", Say("Hello", reasoning="Hmm."))
    thought, text = (b.model_dump(exclude_none=True) for b in ask("messages", system="A").content)

    def again(first=HI, thought=thought, system="A", **body):
        said = {"role": "assistant", "content": [thought, text]}
        ask("messages", messages=[first, said, HI], system=system, **body)

    again()
    again(model="claude-sonnet-4-6", system="B")
    for edit in ({"system": "B"}, tool("messages"), {"first": HI | {"content": "Ho"}}):
        with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
            again(**edit)
    for edit in ({"thinking": "Hm."}, {"signature": "made up"}):
        with pytest.raises(anthropic.BadRequestError, match="Invalid `signature`"):
            again(thought=thought | edit)


@pytest.mark.parametrize("api", CALLS)
def test_a_window_and_a_rate_can_be_set(models, ask, api):
    sdk = anthropic if api == "messages" else openai
    models.limit("m", window=10).limit(requests_per_second=0.01)
    with pytest.raises(sdk.BadRequestError, match=r"too long|maximum context length"):
        ask(api, "m", [HI | {"content": "word " * 10}])
    ask(api, "m")
    with pytest.raises(sdk.RateLimitError) as refused:
        ask(api, "m")
    assert 0 < int(refused.value.response.headers["retry-after"]) <= 100


def test_a_listed_model_has_its_own_window(ask):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 128000"):
        ask("chat", "gpt-4o", [HI | {"content": "word " * 110_000}])


def test_the_sdks_put_streamed_answers_together():
    with Models().on(
        "*", [Say("Looking.", reasoning="Hmm.", chunks=3), Use("find", {"a": 1})]
    ) as m:
        one = openai.OpenAI(base_url=f"{m.url}/v1", api_key="key")
        other = anthropic.Anthropic(base_url=m.url, api_key="key")
        with one, other:
            with one.responses.stream(model="gpt-6-luna", input="Hi") as stream:
                assert stream.get_final_response().output[-1].arguments == '{"a":1}'
            with one.chat.completions.stream(model="gpt-4.1", messages=[HI]) as stream:
                assert stream.get_final_completion().choices[0].message.content == "Looking."
            with other.messages.stream(model="claude-x", messages=[HI], max_tokens=9) as stream:
                assert stream.get_final_message().content[-1].input == {"a": 1}
