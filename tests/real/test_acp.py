"""Real coding agents, whose model is the scripted server."""

import asyncio
import json
import subprocess
import time
from contextlib import asynccontextmanager

import psutil
import pytest
from pydantic import BaseModel

from stretto import AcpAgent, Agent, RunFailed, connect, failover, load_project, pool, race
from stretto.testing import Fail, Gate, Say, Stall, Use

OPENCODE_OFF = ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE"]
CODEX_CONFIG = """
model = "cx"
model_provider = "mock"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
[model_providers.mock]
name = "mock"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "MOCK_KEY"
request_max_retries = 0
stream_max_retries = 0
"""


class Score(BaseModel):
    score: int


def opencode(component, url, home):
    model = {"cost": {"input": 1, "output": 2}, "limit": {"context": 100_000, "output": 4000}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "dummy"},
        "models": {"oc": model, "oc-large": model, "titles": model},
    }
    config = {
        "share": "disabled",
        "model": "mock/oc",
        "small_model": "mock/titles",
        "enabled_providers": ["mock"],
        "provider": {"mock": provider},
    }
    env = {f"OPENCODE_DISABLE_{feature}": "1" for feature in OPENCODE_OFF}
    env |= {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "npm_config_offline": "true"}
    return [component("opencode"), "acp"], env


def opencode_1(component, url, home):
    return [component("opencode-1"), "acp"], opencode(component, url, home)[1]


def id_of(maker):
    return maker.__name__.partition("_")[0]


def codex(component, url, home):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url))
    return [component("codex-acp")], {"MOCK_KEY": "dummy"}


def claude(component, url, home):
    off = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"]
    env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy", "CLAUDE_CODE_MAX_RETRIES": "0"}
    return [component("node"), component("claude-agent-acp")], env | dict.fromkeys(off, "1")


@pytest.fixture
def agents(component, models, home, tmp_path):
    """`async with agents(opencode, codex, **settings) as client:`. No process may be left."""
    models.strict = False  # codex sends fields that the public API does not document
    models.on("titles", "A title")
    user = tmp_path / "user"
    user.mkdir()

    @asynccontextmanager
    async def open_client(*makers, **options):
        acp = {}
        for maker in makers:
            command, env = maker(component, models.url, user)
            env["HOME"] = str(user)
            acp[id_of(maker)] = AcpAgent(command=list(map(str, command)), env=env, **options)
        before = set(psutil.Process().children(recursive=True))
        settings = models.settings.model_copy(update={"acp": acp, "folder": user})
        async with connect(home=home, settings=settings) as client:
            yield client
        assert set(psutil.Process().children(recursive=True)) <= before

    return open_client


@pytest.mark.parametrize(
    ("winner", "fast", "slow"), [("acp:codex", "cx", "oc"), ("acp:opencode", "oc", "cx")]
)
async def test_a_race_closes_the_losers_request(agents, models, winner, fast, slow):
    models.on(fast, Say("first", until=(gate := Gate()))).on(slow, Stall("thinking"))
    async with agents(opencode, codex) as client:
        handle = await client.start(race("r", ["acp:opencode", "acp:codex"]), "go")
        await models.wait_for(lambda: models.calls(fast) and models.calls(slow), 60)
        gate.open()
        result = await handle.result()
        [won], [lost] = models.calls(fast), models.calls(slow)
        await models.wait_for(lambda: lost.disconnected)
    assert (result.winner, result.output) == (winner, "first")
    print(f"the loser's request closed {lost.ended_at - won.ended_at:.2f} s after the winner's")


async def test_failover_passes_a_rate_limit_and_a_stall_but_not_a_bad_key(agents, models):
    either = failover("f", ["acp:codex", "acp:opencode"])
    async with agents(opencode, codex):
        models.on("cx", Fail(429)).on("oc", "from opencode")
        result = await either.run("go")
        assert (result.output, result.attempts[0].error.kind) == ("from opencode", "rate_limit")
        models.on("cx", Fail(401)).on("oc", Fail(401, "Incorrect API key provided"))
        for step in (either, Agent("a", model="acp:opencode")):
            with pytest.raises(RunFailed) as failure:
                await step.run("go")
            assert failure.value.error.kind == "auth"
    async with agents(opencode, codex, stall_timeout=3):
        models.on("oc", Stall()).on("cx", "from codex")
        result = await failover("f", ["acp:opencode", "acp:codex"]).run("go")
        assert (result.output, result.attempts[0].error.kind) == ("from codex", "stall")


async def test_a_pool_gives_each_prompt_a_fresh_conversation(agents, models):
    prompts = [f"ticket-{n}" for n in range(8)]
    models.on("*", lambda request: " ".join(p for p in prompts if p in str(request.body)))
    both = pool("p", ["acp:opencode", "acp:codex"], capacity=2)
    async with agents(opencode, codex), both:
        results = await asyncio.gather(*map(both.run, prompts))
    assert [result.output for result in results] == prompts
    asked = len(models.calls("oc") + models.calls("titles"))
    assert both.cost.by_agent["acp:opencode"].cost_usd == pytest.approx(asked * 20e-6)
    assert both.cost.by_agent["acp:codex"].cost_usd is None


async def test_claude_answers_with_the_chosen_model_and_mends_its_output(agents, models):
    models.on("*", "not JSON").on("*", {"score": 4}, prompt="does not fit")
    async with agents(claude):
        result = await Agent("a", model="acp:claude/haiku", output=Score).run("Rate it.")
        assert result.output == Score(score=4)
        assert "haiku" in models.calls()[-1].model
        assert (result.usage.input_tokens, result.usage.output_tokens) == (20, 10)
        assert result.usage.cost_usd > 0
        models.on("unheard-of", Fail(404, "model: unheard-of"))
        with pytest.raises(RunFailed, match="unheard-of"):
            await Agent("a", model="acp:claude/unheard-of").run("go")


async def test_claude_keeps_to_the_limits_of_an_agent_file(agents, models, tmp_path):
    files = {
        "reader": "tools: Read, Bash\nmaxTurns: 2\neffort: low",
        "careful": "disallowedTools: Write, Edit",
        "planner": "permissionMode: plan",
    }
    (tmp_path / "agents").mkdir()
    for name, limits in files.items():
        text = f"---\nmodel: acp:claude/sonnet\n{limits}\n---\nLook."
        (tmp_path / f"agents/{name}.md").write_text(text)
    steps = load_project(tmp_path).steps
    async with agents(claude, codex, permission="allow"):
        models.on("*", Use("Bash", {"command": "echo again"}))
        with pytest.raises(RunFailed) as failure:
            await steps["reader"].run("go")
        asked = [call for call in models.calls() if call.tools]
        assert (failure.value.error.kind, len(asked)) == ("max_turns", 2)
        assert set(asked[0].tools) - {"DeferredToolPlaceholder"} == {"Bash", "Read"}
        assert asked[0].body["output_config"]["effort"] == "low"
        models.on("*", "Done.")
        await steps["careful"].run("go")
        offered = set([call.tools for call in models.calls() if call.tools][-1])
        assert "Read" in offered and not {"Write", "Edit"} & offered
        with pytest.raises(RunFailed, match="can't keep to the agent's `disallowedTools`"):
            await steps["careful"].using(model="acp:codex").run("go")
        with pytest.raises(RunFailed, match="permissionMode: plan"):
            await steps["planner"].run("go")


@pytest.mark.parametrize("maker", [codex, claude])
async def test_a_model_servers_error_is_never_the_answer(agents, models, maker):
    agent = Agent("a", model=f"acp:{id_of(maker)}", retries=0)
    async with agents(maker):
        for status, kind in (429, "rate_limit"), (500, "overloaded"), (401, "auth"), (400, None):
            models.on("*", Fail(status))
            with pytest.raises(RunFailed) as failure:
                await agent.run("go")
            error = failure.value.error
            assert error.kind == kind if kind else not error.transient, error


async def test_codex_logs_in_with_the_workers_key_and_takes_options(
    agents, models, monkeypatch, tmp_path
):
    monkeypatch.setenv("OPENAI_API_KEY", key := models.env["OPENAI_API_KEY"])
    monkeypatch.setenv("OPENAI_BASE_URL", f"{models.url}/v1")
    models.on("*", "hello")
    async with agents(codex):
        config = CODEX_CONFIG.replace('model_provider = "mock"', "")
        config = config.replace(
            "features.", "features.enable_request_compression = false\nfeatures."
        )
        (tmp_path / "user/.codex/config.toml").write_text(config.format(url=models.url))
        tuned = Agent(
            "a",
            model="acp:codex/gpt-6.2-sol",
            options={"reasoning_effort": "low"},
            timeout=20,
            retries=0,
        )
        assert (await tuned.run("go")).output == "hello"
    call = models.calls("gpt-6.2-sol")[-1]
    assert call.headers["authorization"] == f"Bearer {key}"
    assert call.body["reasoning"]["effort"] == "low"
    assert key in (tmp_path / "user/.codex/auth.json").read_text()


@pytest.mark.parametrize(
    ("maker", "tool", "argument"),
    [
        (opencode, "shell", "command"),
        (opencode, "write", None),
        (opencode_1, "bash", "command"),
        (codex, "exec_command", "cmd"),
        (claude, "Bash", "command"),
    ],
)
async def test_an_agent_changes_nothing_unless_allowed_and_then_returns_a_patch(
    agents, models, tmp_path, maker, tool, argument
):
    arguments = {argument: "echo fixed > fix.txt", "description": "Fix it"}
    if tool == "write":
        arguments = {"path": "fix.txt", "content": "fixed\n"}
    if maker is codex:
        arguments = {"cmd": arguments["cmd"], "sandbox_permissions": "require_escalated"}
    models.on("*", lambda r: Use(tool, arguments) if r.tools and not r.tool_results else "Done.")
    project = tmp_path / "project"
    subprocess.run(["git", "init", "-q", project], check=True)
    fixer = Agent("a", model=f"acp:{id_of(maker)}", outputs=["fix.txt"])
    async with agents(maker, workspace=project):
        with pytest.raises(RunFailed) as failure:
            await fixer.run("Fix it.")
    assert failure.value.error.kind in ("denied", "missing_output")
    async with agents(maker, workspace=project, isolate="worktree", permission="allow"):
        result = await fixer.run("Fix it.")
    output, patch = result.files
    assert output.read_text() == "fixed\n" and "+fixed" in patch.read_text()
    assert len(result.tool_calls) == 1
    assert [path.name for path in project.iterdir()] == [".git"]


async def test_a_warm_pool_starts_opencode_once(agents, models):
    """Run with -s for the times of ten warm prompts and ten cold starts, taken in turn."""
    models.on("oc-large", "ok")
    cold = Agent("a", model="acp:opencode/mock/oc-large")
    warm = pool("p", [cold], capacity=1)
    seconds = {warm: [], cold: []}
    async with agents(opencode), warm:
        await warm.run("warm up")
        [guard] = [p for p in psutil.Process().children() if "acp" in p.cmdline()]
        for step in [warm, cold] * 10:
            started = time.monotonic()
            assert (await step.run("go")).output == "ok"
            seconds[step].append(time.monotonic() - started)
        assert guard.is_running()
    for step, times in seconds.items():
        print(f"{step}: {sum(times):.1f} s, each {min(times):.2f} to {max(times):.2f} s")
