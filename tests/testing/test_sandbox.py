import asyncio
import itertools
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from stretto import (
    AcpAgent,
    Agent,
    Price,
    Provider,
    RunFailed,
    Settings,
    UsageError,
    connect,
    failover,
    flow,
    pipeline,
    saved,
    step,
)
from stretto.testing import Fail, Models, Sandbox, Say, Use

writer = Agent("writer", model="openai:gpt-5-mini", instructions="Write.")
editor = Agent("editor", model="openai:gpt-5-mini", instructions="Edit.")
post = pipeline("post").step(writer).step(editor)


@pytest.fixture
def sandbox():
    with Sandbox() as opened:
        yield opened


async def test_agents_that_share_a_model_are_scripted_by_name(sandbox):
    sandbox.on("writer", "draft").on("post/editor", lambda call: f"{call.prompt}, edited")
    assert (await post.run("topic")).text == "draft, edited"
    assert [call.step for call in sandbox.calls("gpt-5-mini")] == ["post/writer", "post/editor"]
    assert [call.prompt for call in sandbox.calls("writer")] == ["topic"]


async def test_no_setting_leads_to_a_real_provider_agent_or_cluster(monkeypatch, tmp_path):
    with Models() as real:
        outside = real.env | {"OPENAI_API_KEY": "live-key", "STRETTO_HOME": str(tmp_path / "home")}
        outside |= {"TEMPORAL_ADDRESS": real.url[7:], "STRETTO_BLOBS": str(tmp_path / "blobs")}
        for name, value in outside.items():
            monkeypatch.setenv(name, value)
        own = Provider(api="anthropic", base_url=real.url, api_key="live-key")
        coder = AcpAgent(command=["touch", str(tmp_path / "started")])
        settings = Settings(providers={"own": own}, acp={"coder": coder}, model="acp:coder")
        models = ["openai:a", "openai-responses:b", "anthropic:c", "own:d", "acp:coder/e", None]
        models.append("pydantic-ai:openai-chat:f")
        with Sandbox() as sandbox:
            sandbox.on("*", lambda call: f"{call.api} {call.model}")
            async with connect(settings=settings):
                results = await asyncio.gather(*(Agent("a", model=m).run("hi") for m in models))
        assert [result.text for result in results] == [
            *["openai a", "openai-responses b", "anthropic c", "anthropic d"],
            *["openai coder/e", "openai coder", "openai openai-chat:f"],
        ]
        assert not any("live-key" in str(call.headers) for call in sandbox.requests)
        assert (real.requests, list(tmp_path.iterdir())) == ([], [])
        assert outside.items() <= os.environ.items()


async def test_a_project_folder_runs_without_its_keys(sandbox, tmp_path):
    files = {
        "stretto.toml": f'[providers.own]\nbase_url = "{sandbox.url}/own"\napi_key_env = "UNSET"',
        "agents/tone.md": "---\nmodel: own:large\noutput: {type: object}\n---\nReview the tone.",
        "agents/editor.md": "---\nmodel: acp:claude\n---\nEdit.",
        "workflows/review.md": "---\nstages:\n  - step: tone\n  - step: editor\n---\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    sandbox.on("tone", {"score": 3}).on("editor", "A better post.")
    async with connect(project=tmp_path) as client:
        assert (await client.run("review", "A post.")).text == "A better post."
    assert "score" in sandbox.calls("editor")[0].prompt
    assert {call.path for call in sandbox.requests} == {"/v1/chat/completions"}


async def test_models_cost_what_they_would(sandbox):
    sandbox.on("*", Say("ok", usage=(1000, 0)))
    settings = Settings(prices={"acp:claude": Price(input=2, output=0)})
    async with connect(settings=settings) as client:
        coded = await client.run(Agent("a", model="acp:claude"), "hi", budget=1)
        listed = await client.run(Agent("a", model="openai:gpt-6-luna"), "hi", budget=1)
        bridged = await client.run(
            Agent("a", model="pydantic-ai:openai:gpt-6-luna"), "hi", budget=1
        )
    assert bridged.usage.cost_usd == pytest.approx(listed.usage.cost_usd)
    assert coded.usage.cost_usd == pytest.approx(0.002)
    assert listed.usage.cost_usd > 0


def test_tests_can_use_the_same_run_id():
    for reply in ("first", "second"):
        with Sandbox() as sandbox:
            sandbox.on("writer", reply)
            assert asyncio.run(writer.run("topic", id="same")).text == reply


async def test_retries_do_not_wait(sandbox):
    sandbox.on("writer", Fail(503), "draft")
    async with connect(settings=Settings(retry_delay=30)) as client:
        result = await client.run(writer, "topic")
        history = await client.temporal.get_workflow_handle(result.id).fetch_history()
    assert (result.text, len(sandbox.requests)) == ("draft", 2)
    assert "retry writer" not in str(history.events)


async def test_a_failed_run_can_be_resumed(sandbox):
    sandbox.on("writer", "draft").on("editor", Fail(401), "final")
    async with connect(steps=[post]) as client:
        with pytest.raises(RunFailed):
            await client.run("post", "topic", id="post-1")
        assert (await client.resume("post-1")).text == "final"
    assert len(sandbox.calls("writer")) == 1


async def test_an_unscripted_call_fails_the_test_even_if_it_is_swallowed():
    @flow
    async def forgiving(topic: str) -> str:
        with suppress(RunFailed):
            await failover("either", [writer, editor]).run(topic)
        return "fine"

    hint = r"unscripted call from forgiving/either/writer.*on\('writer'"
    with pytest.raises(AssertionError, match=hint), Sandbox(), suppress(Exception):
        await forgiving.run("topic")


@pytest.mark.parametrize("delegated", [False, True])
async def test_a_flow_that_is_not_deterministic_fails_the_test(delegated):
    counter = itertools.count()

    @flow
    async def drifting(topic: str) -> str:
        return (await writer.run(f"{topic} {next(counter)}")).text

    boss = Agent("boss", model="openai:boss", tools=[drifting.as_tool(approval=False)])
    with pytest.raises(AssertionError, match="took another course"), Sandbox() as sandbox:
        sandbox.on("writer", "draft").on("boss", Use("drifting", {"input": "x"}), "done")
        await (boss if delegated else drifting).run("topic")
    assert len(sandbox.calls("writer")) == 1


async def test_a_replay_repeats_no_step(sandbox):
    made = asyncio.Queue()

    @step
    async def note(text: str) -> str:
        made.put_nowait(text)
        return text

    @flow
    async def steady(topic: str) -> str:
        return (await note.run((await writer.run(topic)).text)).text

    sandbox.on("writer", "draft" * 2000)
    assert (await steady.run("topic")).text == "draft" * 2000
    assert (made.qsize(), len(sandbox.requests)) == (1, 1)


async def test_saved_steps_get_a_standing_worker(sandbox):
    sandbox.on("writer", "draft")
    async with sandbox.serve("writers", [writer]):
        assert (await saved("writer", task_queue="writers").run("topic")).text == "draft"


async def test_a_sandbox_does_not_open_under_a_real_client(client):
    with pytest.raises(UsageError, match="real models"), Sandbox():
        pass


def test_only_one_sandbox_is_open_at_a_time(sandbox):
    with pytest.raises(UsageError, match="already open"), Sandbox():
        pass


USERS_TESTS = """
import asyncio, contextlib, os, pathlib
from stretto import Agent
from stretto.workers.local_server.server import server_status

writer = Agent("writer", model="anthropic:claude-sonnet-4-5")

def test_scripted(stretto_sandbox):
    stretto_sandbox.on("writer", "draft")
    assert asyncio.run(writer.run("topic")).text == "draft"
    home = pathlib.Path(os.environ["STRETTO_HOME"])
    pathlib.Path("server").write_text(f"{server_status(home).pid} {home}")

def test_unscripted(stretto_sandbox):
    with contextlib.suppress(Exception):
        asyncio.run(writer.run("topic"))
"""


@pytest.mark.slow
def test_the_fixture_serves_a_users_tests_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "test_writer.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "stretto.pytest_plugin"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith("1 failed, 1 passed in"), done.stdout
    assert "unscripted call from writer" in done.stdout
    pid, home = (tmp_path / "server").read_text().split(" ", 1)
    assert not os.path.exists(home)
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
