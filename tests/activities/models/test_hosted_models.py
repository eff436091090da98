"""What today's hosted models refuse and send, and what an agent makes of it."""

import asyncio
import json
import logging
import random
import re
import ssl
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from stretto import Agent, Provider, Settings, connect
from stretto.activities.models import ModelRequest, provider_for, providers
from stretto.activities.models.anthropic import Messages
from stretto.activities.models.tool_schemas import acceptable
from stretto.core.wire.turns import Message, ToolSpec
from stretto.testing import Fail, Raw, Say, Use
from stretto.testing.checks import anthropic as claude, openai as gpt

APIS = ["openai", "openai-responses", "anthropic"]
HI = Message(role="user", text="Hi")


def echo(word: str = "nothing") -> str:
    """Repeat a word."""
    return word


def agent(model, **options):
    return Agent("a", model=model, tools=[echo], **options)


async def test_tools_move_to_responses_when_told_and_options_keep_their_meaning(client, models):
    models.on("*", [Say(reasoning="Hmm."), Use("echo")], "Done")
    options = {"reasoning_effort": "low", "verbosity": "low", "max_completion_tokens": 99}
    assert (await client.run(agent("openai:gpt-6-luna", options=options), "Hi")).text == "Done"
    assert [request.api for request in models.refused] == ["openai"]
    for request in models.requests:
        assert (request.api, request.body["reasoning"]) == ("openai-responses", {"effort": "low"})
        assert (request.body["text"], request.body["max_output_tokens"]) == (
            {"verbosity": "low"},
            99,
        )
    assert "Hmm." in json.dumps(models.requests[1].body)


async def test_openais_own_host_gets_responses_unless_only_chat_can_say_it(
    home, models, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-a-test")
    assert provider_for("openai:gpt-6-luna", Settings()).url.endswith(".com/v1/responses")
    monkeypatch.setattr(providers, "_OPENAI_HOST", re.compile(r"127\.0\.0\.1"))
    models.on("*", "Hello")
    async with connect(home=home, settings=models.settings) as client:
        for options in ({}, {"max_tokens": 5}, {"options": {"seed": 1}}):
            await client.run(Agent("a", model="openai:gpt-4.1", **options), "Hi")
    assert [request.api for request in models.requests] == ["openai-responses", "openai", "openai"]
    assert not models.refused


@pytest.mark.parametrize("edit", [{"instructions": "Be terse."}, {"tools": []}])
async def test_stale_thinking_is_left_out_once_and_for_all(client, models, id, edit):
    models.on("*", lambda request: Say("Yes.", reasoning=f"Thought {len(request.messages)}."))
    before = {"model": "anthropic:claude-sonnet-5-6", "instructions": "Help.", "tools": [echo]}
    for definition in (before, before, before | edit, before | edit):
        await client.run(Agent("a", **definition), "Go on.", conversation=id)
    assert len(models.refused) == 1
    _, second, third, fourth = (json.dumps(request.body) for request in models.requests)
    assert "Thought 1." in second and "Thought" not in third
    assert "Thought 5." in fourth and "Thought 1." not in fourth
    assert len(models.requests[3].messages) == 7


async def test_encrypted_reasoning_of_another_account_is_left_out(client, models):
    foreign = Fail(
        400, "The encrypted content could not be verified.", code="invalid_encrypted_content"
    )
    models.on("m", [Say(reasoning="Hmm."), Use("echo")], foreign, "Done")
    assert (await client.run(agent("openai-responses:m"), "Hi")).text == "Done"
    last = models.requests[-1].body
    assert "Hmm." not in json.dumps(last) and last["include"]


@pytest.mark.parametrize(
    "model", ["openai:gpt-6-luna", "openai-responses:o3", "anthropic:claude-sonnet-5-6"]
)
async def test_a_refused_temperature_is_dropped_remembered_and_told_once(
    client, models, caplog, model
):
    models.on("*", "true")
    with caplog.at_level(logging.WARNING, "stretto"):
        await client.run(Agent("a", model=model, temperature=0.2), "Hi")
        await client.run(Agent("b", model=model, temperature=0, output=bool), "Hi")
    assert (len(models.refused), len(models.requests)) == (1, 2)
    assert caplog.text.count("takes no temperature") == 1


async def test_a_temperature_out_of_range_is_an_error(client, models, failure):
    hot = Agent("a", model="anthropic:claude-haiku-4-5", temperature=1.5)
    assert "range" in (await failure(client.run(hot, "Hi"))).error.message


@pytest.mark.parametrize("api", APIS)
async def test_an_unknown_stop_reason_runs_no_tool_and_fails_by_name(client, models, failure, api):
    models.on("m", [Say("Half", finish="out_of_ink"), Use("echo")])
    result = await failure(client.run(agent(f"{api}:m"), "Hi"))
    assert "out_of_ink" in result.error.message and not result.tool_calls
    assert (len(models.requests), result.usage.output_tokens) == (1, 5)


async def test_an_answer_that_broke_its_schema_is_asked_for_again(client, models):
    models.on("m", [Say(finish="schema_enforcement_failed"), Use("echo")], "Whole")
    result = await client.run(agent("anthropic:m"), "Hi")
    assert (result.text, result.tool_calls) == ("Whole", [])


@pytest.mark.parametrize("finish", ["eos_token", "stop_sequence", "STOP"])
async def test_other_words_for_a_whole_answer_are_known(client, models, finish):
    models.on("m", Say("Whole", finish=finish))
    assert (await client.run(agent("openai:m"), "Hi")).text == "Whole"


def message(text, phase=None, kind="output_text"):
    return {"type": "message", "role": "assistant", "phase": phase} | {
        "content": [{"type": kind, "text": text}]
    }


CALL = {"type": "function_call", "call_id": "c", "name": "echo", "arguments": "{}"}
USE = {"type": "tool_use", "id": "c", "name": "echo", "input": {}}


@pytest.mark.parametrize(
    ("api", "answer"),
    [
        ("openai-responses", {"output": [message("Hi", "novel"), CALL]}),
        ("openai-responses", {"output": [message("Hi", kind="novel"), CALL]}),
        ("openai-responses", {"output": [message("Hi"), {"type": "novel"}, CALL]}),
        ("anthropic", {"content": [{"type": "novel"}, USE], "stop_reason": "tool_use"}),
        ("openai", {"choices": [{"message": {"content": [{"type": "novel"}]}}]}),
        ("openai", {"choices": [{"message": {"tool_calls": [{"type": "novel"}]}}]}),
    ],
)
async def test_an_unknown_phase_or_block_is_no_success(client, models, failure, api, answer):
    models.on("m", Raw(answer))
    result = await failure(client.run(agent(f"{api}:m"), "Hi"))
    assert '"novel"' in result.error.message and not result.tool_calls


def streamed(*items):
    events = []
    for index, item in enumerate(items):
        at = {"output_index": index}
        events.append({"type": "response.output_item.added", "item": item, **at})
        for part in item.get("content", ()):
            events.append({"type": "response.output_text.delta", "delta": part["text"], **at})
    return Raw([*events, {"type": "response.completed", "response": {"output": items}}])


async def test_commentary_is_no_answer_but_goes_back_with_its_phase(client, models):
    aside = message("Let me check.", "commentary")
    final = streamed(aside, message("Paris", "final_answer"))
    models.on("m", streamed(aside, CALL), streamed(aside), final)
    handle = await client.start(agent("openai-responses:m"), "Hi")
    deltas = [event.text async for event in handle.events() if event.type == "text_delta"]
    assert (await handle.result()).text == "".join(deltas) == "Paris"
    assert aside in models.requests[1].body["input"]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("said", "text"),
    [
        ("\n<think>Lyon? </thin No.</think>\n\nParis", "Paris"),
        ("<thing> and <think>this</think> stay", "<thing> and <think>this</think> stay"),
        (" <th", " <th"),
    ],
)
async def test_a_leading_think_block_is_reasoning(client, models, api, said, text):
    models.on("m", Say(said, chunks=len(said)))
    handle = await client.start(agent(f"{api}:m"), "Hi")
    events = [event async for event in handle.events() if event.type.startswith("text_")]
    assert (await handle.result()).text == "".join(event.text for event in events) == text


async def test_reasoning_without_an_end_is_no_answer(client, models):
    models.on("m", "<think>Lyon?", "Paris")
    assert (await client.run(agent("openai:m"), "Hi")).text == "Paris"


async def test_a_tool_call_that_the_server_turns_down_is_asked_for_again(client, models, failure):
    error = {"code": "tool_use_failed", "message": "Failed.", "failed_generation": "spend limit"}
    slip = Raw({"error": error}, status=400)
    models.on("m", slip, Raw([{"error": error}]), "Done", slip)
    assert (await client.run(agent("openai:m"), "Hi")).text == "Done"
    assert (
        "what openai:m wrote" in (await failure(client.run(agent("openai:m"), "Hi"))).error.message
    )
    assert len(models.requests) == 3 + 5


@pytest.mark.parametrize("api", APIS)
async def test_ids_stay_acceptable_when_a_server_repeats_them(client, models, api):
    models.on("m", Use("echo", id="call_0"), Use("echo", id="call_0"), "Done")
    assert (await client.run(agent(f"{api}:m"), "Hi")).text == "Done"


@pytest.mark.parametrize("api", APIS)
async def test_a_conversation_can_move_to_another_api(client, models, id, api):
    models.on("*", [Say(reasoning="Hmm."), Use("echo", id="functions.echo:" + "0" * 70)], "Done")
    models.strict = False
    await client.run(agent("openai:first"), "Hi", conversation=id)
    models.strict = True
    assert (await client.run(agent(f"{api}:m"), "More", conversation=id)).text == "Done"


def routed(status, message, **metadata):
    return Raw({"error": {"code": status, "message": message, "metadata": metadata}}, status=status)


RAW = json.dumps({"error": {"message": "prompt is too long: 9 tokens > 8 maximum"}})
FLAGGED = "m requires moderation. Your input was flagged"


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (routed(400, "Provider returned error", raw=RAW), "context_length", "9 tokens > 8"),
        (routed(403, FLAGGED, flagged_input="credit balance"), "refused", "flagged"),
        (routed(400, "Odd", flagged_input="context window"), "bad_request", "Odd"),
        (Fail(429, "No.", code="project_spend_limit_exceeded"), "quota", "Add credit"),
        (Fail(429, "Request too large for m on tokens per min"), "context_length", "Shorten"),
        (Raw("<!DOCTYPE html><p>Blocked", status=403), "config", "proxy or gateway"),
        (Raw("", status=407), "config", "(407)"),
        (Raw("", status=500, headers={"x-should-retry": "false"}), "overloaded", "(500)"),
    ],
)
async def test_an_error_is_known_by_its_cause_at_once(client, models, failure, reply, kind, words):
    models.on("m", reply)
    error = (await failure(client.run(agent("openai:m"), "Hi"))).error
    assert (error.kind, words in error.message, len(models.requests)) == (kind, True, 1)


@asynccontextmanager
async def answering(response, **options):
    """A server that gives each request these bytes. Yields its port and the requests."""
    seen = []

    async def answer(reader, writer):
        seen.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(response)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, **options) as server:
        yield server.sockets[0].getsockname()[1], seen


async def asked_at(home, url):
    settings = Settings(providers={"far": Provider(base_url=url)}, retry_delay=0)
    async with connect(home=home, settings=settings) as client:
        return await client.run(Agent("a", model="far:m"), "Hi")


async def test_a_proxy_that_refuses_to_connect_is_named_at_once(home, models, monkeypatch, failure):
    async with answering(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n") as (port, seen):
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        url = models.url.replace("http://127.0.0.1", "https://localhost")
        error = (await failure(asked_at(home, url))).error
    assert (error.kind, len(seen)) == ("config", 1)
    assert "proxy or gateway refused" in error.message and "403" in error.message


async def test_a_certificate_fails_at_once_and_the_advice_works(
    home, tmp_path, monkeypatch, failure
):
    pem, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    write_certificate(pem, key)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem, key)
    body = b'{"choices": [{"message": {"content": "Hello"}}]}'
    response = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    async with answering(response, ssl=context) as (port, _):
        error = (await failure(asked_at(home, f"https://127.0.0.1:{port}"))).error
        assert error.kind == "config" and "SSL_CERT_FILE" in error.message
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert (await asked_at(home, f"https://127.0.0.1:{port}")).text == "Hello"


def write_certificate(pem, key):
    name = x509.Name.from_rfc4514_string("CN=test")
    secret, now, day = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), timedelta(1)
    made = x509.CertificateBuilder(name, name, secret.public_key(), 1, now - day, now + day)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    pem.write_bytes(
        made.add_extension(hosts, False).sign(secret, SHA256()).public_bytes(Encoding.PEM)
    )
    key.write_bytes(secret.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))


def fields(*names, **more):
    typed = {name: {"type": "string"} for name in names}
    return {"type": "object", "properties": typed, "required": list(names), **more}


def offered(schema):
    return acceptable(ToolSpec(name="find", parameters=schema)).parameters


def test_a_choice_at_the_root_becomes_one_object_with_every_field():
    plain = offered(
        {
            "anyOf": [fields("kind", "id"), {"$ref": "#/$defs/b"}],
            "$defs": {"b": fields("kind", "name")},
        }
    )
    assert (list(plain["properties"]), plain["required"]) == (["kind", "id", "name"], ["kind"])
    assert "anyOf" in plain["description"]
    assert offered({"type": "object"}) == offered({}) == {"type": "object", "properties": {}}
    assert json.dumps(offered(fields("b", "a"))) == json.dumps(fields("b", "a"))


def test_references_that_loop_or_multiply_are_followed_once():
    twice = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    last = {"60": fields("id", allOf=[{"$ref": "#"}])}
    assert offered({"$ref": "#/$defs/0", "$defs": twice | last})["required"] == ["id"]


def test_any_schema_is_adapted_to_one_that_the_apis_take_and_that_shows_every_field():
    dice = random.Random(7)
    leaves = [
        {"type": "string"},
        {"type": "array"},
        {"type": "array", "items": [{}]},
        True,
        {"properties": []},
    ]

    def schema(depth):
        names = dice.sample(["a", "b", "$c", "items"], dice.randrange(3))
        made = {"properties": {name: dice.choice(leaves) for name in names}} if names else {}
        made |= dice.choice([{}, {"required": names}, {"type": "object"}])
        if depth and (word := dice.choice(["anyOf", "oneOf", "allOf", None])):
            made[word] = [schema(depth - 1) for _ in range(2)]
        return made

    for _ in range(100):
        original = schema(2)
        plain = offered(original)
        function = {"type": "function", "name": "find", "parameters": plain}
        gpt.check_responses({"model": "gpt-4.1", "input": "Hi", "tools": [function]})
        request = ModelRequest(
            "claude-x", "", "", [HI], [ToolSpec(name="f", parameters=plain)], *[None] * 3
        )
        body = {k: v for k, v in Messages(request, print).body().items() if v is not None}
        claude.check(body, "", False)
        assert all(
            f"'{n}': " in str(plain["properties"])
            for n in ("a", "b")
            if f"'{n}': " in str(original)
        )
