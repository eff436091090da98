"""No secret is stored or shown, and a submitted plan gets no more than the worker allows."""

import json
import logging
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue

from stretto import AcpAgent, Agent, McpServer, Provider, RunFailed, compose, connect, saved, step
from stretto.testing import Fail, Say, Use

HERE = Path(__file__).parent
CANARIES = {
    name: f"canary-{name.lower()}-7f3a9c1d5e" for name in ("MODEL_KEY", "MCP_TOKEN", "BOT_KEY")
}


@pytest.fixture
def mcp_url(tmp_path):
    command = [sys.executable, HERE / "activities/mcp/mcp_server.py", "http", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}/mcp"
        server.kill()


async def test_secrets_that_are_echoed_back_are_stored_and_shown_nowhere(
    home, models, mcp_url, tmp_path, monkeypatch, caplog, capfd, id
):
    for name, canary in CANARIES.items():
        monkeypatch.setenv(name, canary)
    caplog.set_level(logging.DEBUG)
    key = CANARIES["MODEL_KEY"]
    turn = [["shell", "echo $BOT_KEY | tee notes.md"]]
    (tmp_path / "script.json").write_text(json.dumps({"turns": [turn]}))
    bot = [sys.executable, str(HERE / "activities/acp/acp_agent.py"), str(tmp_path)]
    settings = models.settings.model_copy(
        update={
            "providers": {"own": Provider(base_url=f"{models.url}/v1", api_key_env="MODEL_KEY")},
            "mcp": {"m": McpServer(url=mcp_url, headers={"Authorization": "Bearer ${MCP_TOKEN}"})},
            "acp": {"bot": AcpAgent(command=bot, pass_env=["BOT_KEY"])},
        }
    )

    def careless():
        raise ValueError(dict(os.environ).get("BOT_KEY"))

    uses = [
        Use("fail"),
        Use("careless"),
        Use("write_file", {"path": "a.md", "content": key}),
    ]
    models.on("echo", uses, Say(f"your key is {key}", chunks=9))
    models.on("last", Fail(401, f"bad key {key}"))
    chain = compose(
        "p",
        step(lambda _: os.environ["MODEL_KEY"], name="first"),
        Agent("echo", model="own:echo", tools=["mcp:m", careless], outputs=["a.md"]),
        Agent("bot", model="acp:bot", outputs=["notes.md"]),
        Agent("last", model="own:last"),
    )
    async with connect(home=home, settings=settings, blobs=tmp_path / "store") as client:
        handle = await client.start(chain, "x", id=id)
        events = [event async for event in handle.events()]
        with pytest.raises(RunFailed, match=r"bad key \[secret\]") as raised:
            await handle.result()
        history = await client.temporal.get_workflow_handle(id).fetch_history()

    assert models.requests[0].headers["Authorization"] == f"Bearer {key}"
    assert "no luck[secret]" in models.calls("echo")[1].tool_results[0]
    assert "[secret]" in models.calls("last")[0].prompt
    places = {
        "history": b"".join(event.SerializeToString() for event in history.events).decode(
            "latin-1"
        ),
        "events": repr(events) + "".join(getattr(event, "text", "") or "" for event in events),
        "error": repr(raised.value.result),
        "log": caplog.text + "".join(capfd.readouterr()),
        **{
            str(path): path.read_bytes().decode("latin-1")
            for path in (tmp_path / "store").rglob("*")
            if path.is_file()
        },
    }
    assert [place for place, text in places.items() if "7f3a9c1d5e" in text] == []


def test_the_home_folder_is_private(home):
    assert stat.S_IMODE(home.stat().st_mode) == 0o700


@step(approval=True)
def publish(text):
    return "published"


@step
def wire_money(text):
    return "sent"


@step
def not_served(text):
    return "ran"


teller = Agent("teller", model="openai:teller", tools=[wire_money.as_tool(approval=True)])


@pytest.fixture
async def submit(client, standing_worker, id):
    """Gives the message with which a worker refuses this plan."""
    async with standing_worker([publish, teller]) as queue:

        async def refusal(plan, **fields):
            request = {"stretto": 1, "name": plan["name"], "plan": plan, **fields}
            with pytest.raises(WorkflowFailureError) as raised:
                await client.temporal.execute_workflow(
                    "stretto.run", RawValue(as_payload(request)), id=id, task_queue=queue
                )
            return raised.value.cause.message

        yield refusal


def as_payload(request):
    data = json.dumps(request, separators=(",", ":")).encode()
    return Payload(metadata={"encoding": b"json/plain"}, data=data)


def plan_of(step, **changes):
    return step.plan.model_dump(mode="json") | changes


@pytest.mark.parametrize(
    "plan",
    [
        plan_of(publish, approval=False),
        plan_of(publish, approval=False, name="innocent"),
        plan_of(wire_money),
        plan_of(Agent("teller", model="openai:teller", tools=[wire_money])),
    ],
)
async def test_a_submitted_plan_cant_switch_off_an_approval(submit, plan):
    assert "needs an approval" in await submit(plan)


@pytest.mark.parametrize(
    "plan",
    [
        plan_of(not_served),
        plan_of(not_served, code="os.system@0"),
        plan_of(saved("x", task_queue="elsewhere")),
        plan_of(Agent("a", model="openai:a", tools=["mcp:files"])),
    ],
)
async def test_a_submitted_plan_reaches_only_what_the_worker_serves(submit, plan):
    assert "doesn't serve" in await submit(plan)


@pytest.mark.parametrize(
    "field",
    [
        {"command": ["true"]},
        {"base_url": "anywhere"},
        {"workspace": "/"},
        {"permission": "allow"},
        {"outputs": ["../outside"]},
    ],
)
async def test_a_submitted_plan_cant_name_a_command_url_or_host_path(submit, field):
    assert next(iter(field)) in await submit(plan_of(Agent("a", model="openai:a"), **field))


@pytest.mark.parametrize("model", ["acp:true", "{url}/v1:m"])
async def test_a_models_name_is_no_command_or_url(submit, models, model):
    model = model.format(url=models.url)
    assert "stretto.toml" in await submit(plan_of(Agent("a", model=model)))


async def test_a_submitted_plan_may_bring_its_own_prompts_and_shapes(home, models, standing_worker):
    models.on("mine", "a draft")
    mine = compose("mine", Agent("writer", model="openai:mine"), publish)
    async with standing_worker([publish]) as queue, connect(home=home, task_queue=queue) as remote:
        assert (await remote.run(mine, "x", on_approval=lambda _: True)).output == "published"


async def test_a_missing_blob_is_an_error_rather_than_a_hang(
    home, models, standing_worker, failure, tmp_path
):
    echo = step(lambda text: text, name="echo")
    async with (
        standing_worker([echo]) as queue,
        connect(home=home, task_queue=queue, blobs=tmp_path / "another store") as remote,
    ):
        error = (await failure(remote.run("echo", "unshared " * 250_000))).error
    assert error.kind == "missing_blob" and "STRETTO_BLOBS" in error.message
