"""Instructions and keys that depend on the run, and the worker's `deps`."""

import asyncio
import json
import threading

import pytest

from stretto import Agent, Context, DefinitionError, connect, flow, load_project, pool, step
from stretto.project.checks import check
from stretto.testing import Fail, Use

KEYS = {"ann": "key-of-ann-0123456789", "bob": "key-of-bob-0123456789"}


class Shop:
    def __init__(self):
        self.lock, self.refunds, self.motto = threading.Lock(), [], "only-on-the-worker"


@step
def refund(order: int, ctx: Context[Shop]) -> str:
    ctx.deps.refunds.append(order)
    return "paid"


def keyed(models, function):
    provider = models.provider().model_copy(update={"api_key": function})
    return models.settings.model_copy(update={"providers": {"openai": provider}})


def stored(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


async def test_instructions_are_written_for_each_run(client, models, history, id):
    models.on("m", lambda request: request.instructions)
    agent = Agent("a", model="openai:m", instructions=lambda ctx: f"Serve {ctx.values['name']}.")
    for shape in (agent, pool("p", [agent], capacity=1)):
        for name in ("Ann", "Bob"):
            result = await client.run(shape, "Hi", context={"name": name})
            assert result.text == f"Serve {name}."
    await client.run(agent, "Hi", context={"name": "Ann"}, id=id)
    await history(id)


async def test_a_delegate_and_a_variant_get_them_too(client, models):
    async def persona(ctx: Context) -> str:
        return f"Serve {ctx.values['name']}."

    helper = Agent("helper", model="openai:small").using(instructions=persona)
    models.on("small", lambda request: request.instructions)
    models.on("big", Use("helper", {"input": "x"}), lambda request: request.tool_results[0])
    boss = Agent("boss", model="openai:big", tools=[helper])
    assert "Serve Ann." in (await client.run(boss, "Hi", context={"name": "Ann"})).text


async def test_another_context_asks_again_only_if_the_instructions_differ(client, models, id):
    models.on("m", lambda request: request.instructions)
    agent = Agent("a", model="openai:m", instructions=lambda ctx: ctx.values["name"])
    for context in ({"name": "Ann"}, {"name": "Ann", "other": 1}, {"name": "Bob"}):
        assert (await client.run(agent, "Hi", id=id, context=context)).text == context["name"]
    assert len(models.requests) == 2


@pytest.mark.parametrize("wrong", [lambda ctx: ctx.values["name"], lambda ctx: None])
async def test_faulty_instructions_fail_before_the_model_is_asked(client, models, failure, wrong):
    result = await failure(client.run(Agent("a", model="openai:m", instructions=wrong), "Hi"))
    assert result.error.step == "a/instructions" and not models.requests


async def test_each_run_has_its_own_key_and_none_is_stored(home, models):
    async def key(ctx):
        return ctx.deps[ctx.values["user"]]

    models.on("m", lambda request: f"{request.prompt} {request.headers['authorization']}")
    agent = Agent("a", model="openai:m")
    async with connect(home=home, settings=keyed(models, key), deps=KEYS) as client:
        runs = (client.run(agent, user, context={"user": user}) for user in KEYS)
        assert [r.text for r in await asyncio.gather(*runs)] == [
            f"{u} Bearer [secret]" for u in KEYS
        ]
    assert {r.prompt: r.headers["authorization"][7:] for r in models.requests} == KEYS
    assert not any(key.encode() in stored(home) for key in KEYS.values())


@pytest.mark.parametrize("key", [lambda ctx: KEYS[ctx.values["user"]], lambda ctx: ""])
async def test_no_other_key_stands_in_for_a_missing_one(home, models, failure, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", "the-operators-own-key")
    async with connect(home=home, settings=keyed(models, key)) as client:
        error = (await failure(client.run(Agent("a", model="openai:m"), "Hi"))).error
    assert error.kind == "auth" and "api_key function" in error.message and not models.requests


async def test_deps_reach_tools_are_not_stored_and_acting_on_them_is_not_repeated(
    home, models, failure, id
):
    models.on("m", Use("refund", {"order": 7}), Fail(401), "Done.")
    agent, shop = Agent("a", model="openai:m", tools=[refund]), Shop()
    async with connect(home=home, settings=models.settings, deps=shop) as client:
        await failure(client.run(agent, "Refund 7.", id=id))
    async with connect(home=home, settings=models.settings, deps=(other := Shop())) as client:
        await client.run(agent.using(instructions="Edited."), "Refund 7.", id=id)
    assert (shop.refunds, other.refunds) == ([7], [])
    assert "ctx" not in json.dumps(models.requests[0].body["tools"])
    assert b"only-on-the-worker" not in stored(home)


async def test_a_flow_gets_no_deps(home):
    @flow
    async def has_deps(_, ctx: Context[Shop] | None = None):
        return [ctx.run_id != "", ctx.deps is not None]

    async with connect(home=home, deps=Shop()) as client:
        assert (await client.run(has_deps, 0)).output == [True, False]


@pytest.fixture
def project(tmp_path, models):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/a.md").write_text("---\nmodel: own:m\ninstructions: {step: persona}\n---")
    (tmp_path / "stretto.toml").write_text(
        f'[providers.own]\nbase_url = "{models.url}/v1"\napi_key_function = "key"'
    )
    (tmp_path / "steps.py").write_text(
        "from stretto import Context, step\n"
        f"deps = {KEYS}\n"
        "def key(ctx): return ctx.deps[ctx.values['user']]\n"
        "@step\n"
        "def persona(ctx: Context): return f'Serve {ctx.values[\"user\"]} of {len(ctx.deps)}.'\n"
    )
    return tmp_path


def test_a_project_has_all_three(project, models, cli):
    models.on("m", lambda request: request.instructions)
    assert cli("run", "a", "Hi", "--context", "user=bob").stdout == "Serve bob of 2.\n"
    assert models.requests[0].headers["authorization"] == f"Bearer {KEYS['bob']}"
    assert [finding.severity for finding in check(load_project(project))] == ["warning"]


def test_a_key_function_that_is_missing_stops_the_load(project):
    (project / "stretto.toml").write_text('[providers.own]\napi_key_function = "kye"')
    with pytest.raises(DefinitionError, match=r'stretto.toml.*"kye", which is not a function'):
        load_project(project)
