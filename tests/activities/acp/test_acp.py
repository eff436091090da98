import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from stretto import AcpAgent, Agent, Price, RunFailed, Settings, StepError, failover, race
from stretto.activities.acp import command_for
from stretto.activities.acp.catalog import BUILT_IN, Maker
from stretto.testing import Gate, Say

from .acp_bot import bot_fixture  # noqa: F401


class Score(BaseModel):
    score: int


async def test_an_answer_has_its_text_tools_and_usage(bot):
    done = {"toolCallId": "1", "status": "completed"}
    done["content"] = [{"type": "content", "content": {"type": "text", "text": "a.py\ud83d"}}]
    usage = {"inputTokens": 60, "cachedReadTokens": 40, "outputTokens": 10, "totalTokens": 110}
    bot.script(
        [
            ["say", "Let me "],
            ["say", "look."],
            ["update", "agent_thought_chunk", {"content": {"type": "text", "text": "hm"}}],
            ["update", "tool_call", {"toolCallId": "1", "title": "ls", "rawInput": {"dir": "."}}],
            ["update", "tool_call_update", done],
            ["update", "news_from_the_future", {}],
            ["say", "One file."],
            ["cost", 0.25],
            ["end", "end_turn", usage],
        ]
    )
    result = await bot.run("What is here?", {"instructions": "Be brief."})
    assert result.output == "Let me look.\n\nOne file."
    [tool] = result.tool_calls
    assert (tool.name, tool.arguments, tool.result) == ("ls", {"dir": "."}, "a.py\ufffd")
    usage = result.usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost_usd) == (100, 10, 0.25)
    assert bot.prompts == ["<instructions>\nBe brief.\n</instructions>\n\nWhat is here?"]


async def test_an_answer_is_mended_in_its_session_whose_cost_reports_are_totals(bot):
    bot.script(
        [["say", '{"score": "high"}'], ["cost", 0.10]], [["say", '{"score": 3}'], ["cost", 0.25]]
    )
    result = await bot.run(agent={"output": Score})
    assert (result.output, result.usage.cost_usd) == (Score(score=3), 0.25)
    assert len(bot.heard("session/new")) == 1
    assert "score: Input should be a valid integer" in bot.prompts[1]


async def test_mending_is_bounded_and_its_cost_is_counted(bot):
    bot.script([["say", "no JSON today"], ["cost", 0.1]])
    result = await bot.run(agent={"output": Score, "repairs": 1})
    assert (result.error.kind, result.usage.cost_usd) == ("invalid_output", 0.1)
    assert len(bot.prompts) == 2


async def test_an_unknown_cost_is_no_zero_and_a_budget_needs_a_price(bot):
    usage = {"inputTokens": 1000, "outputTokens": 500, "totalTokens": 1500}
    bot.script([["say", "hi"], ["cost", 0], ["cost", 3, "EUR"], ["end", "end_turn", usage]])
    async with bot.connect(settings={"prices": {"acp:twin": Price(input=1, output=2)}}):
        assert (await bot.ask(budget=1)).error.kind == "config"
        assert not bot.heard("started")
        assert (await bot.ask()).usage.cost_usd is None
        assert (await bot.ask(model="acp:twin", budget=1)).usage.cost_usd == 0.002


async def test_log_lines_are_skipped_and_a_huge_line_is_delivered(bot):
    noise = [["print", line] for line in ("Starting up…", '{"level": "info"}', "[1]", "")]
    bot.script([*noise, ["say", "x", 5_000_000]])
    assert (await bot.run()).output == "x" * 5_000_000
    assert not bot.heard(None)


async def test_text_just_after_the_end_of_the_turn_is_kept(bot):
    bot.script([["say", "all "], ["end"], ["sleep", 0.01], ["say", "of it"]])
    assert (await bot.run()).output == "all of it"


@pytest.mark.parametrize("limits", [{"start_timeout": 0.7}, {"agent": {"timeout": 0.7}}])
async def test_an_agent_that_never_greets_times_out_with_its_last_words(bot, limits):
    bot.script([], mute="initialize")
    error = (await bot.run(**limits)).error
    assert (error.kind, error.transient) == ("timeout", True)
    assert error.message.endswith("waiting for a login")


async def test_a_silent_agent_stalls_but_a_slow_one_does_not(bot):
    async with bot.connect(stall_timeout=0.5):
        bot.script([["wait"]])
        assert (await bot.ask()).error.kind == "stall"
        bot.script([["sleep", 0.1], ["say", "."]] * 7)
        assert (await bot.ask()).output == "." * 7


async def test_errors_are_classified(bot):
    codex_429 = {"codex_error_info": {"too_many_attempts": {"http_status_code": 429}}}
    cases = [
        ("auth", ["fail", -32000, "Authentication required"]),
        ("auth", ["fail", 401, "nope"]),
        ("auth", ["fail", -32603, "Internal error", {"message": "unexpected status 401"}]),
        ("auth", ["fail", -32603, "Internal error: Incorrect API key provided"]),
        ("quota", ["fail", -32603, "API Error: 400 Your credit balance is too low"]),
        ("rate_limit", ["fail", -32603, "Internal error", codex_429]),
        ("overloaded", ["fail", -32603, "Internal error: API Error: 529 {}"]),
        ("context_length", ["fail", -32603, "Internal error: Prompt is too long"]),
        ("connection", ["fail", -32603, "stream disconnected before completion"]),
        ("connection", ["exit", 3, "out of memory"]),
        ("error", ["fail", -32603, "a fault at line 500"]),
        ("truncated", ["end", "max_tokens"]),
        ("refused", ["end", "refusal"]),
    ]
    async with bot.connect():
        for kind, action in cases:
            bot.script([["say", "half"], action])
            error = (await bot.ask()).error
            transient = kind in ("rate_limit", "overloaded", "connection")
            assert (error.kind, error.transient) == (kind, transient), error.message
            assert action[0] != "exit" or "status 3" in error.message
            assert action[0] == "end" or action[2] in error.message


async def test_an_overloaded_agent_is_retried_and_failed_over(bot, models):
    models.on("spare", "from the spare")
    bot.script([["fail", -32004, "Overloaded"]])
    async with bot.connect():
        await bot.ask(retries=1)
        assert len(bot.prompts) == 2
        assert (await failover("f", ["acp:bot", "openai:spare"]).run("go")).winner == "openai:spare"


async def test_a_model_is_set_or_else_the_step_fails(bot):
    async with bot.connect():
        for handshake in ({"models": ["small", "large"]}, {"set_model": True}):
            bot.script([["tell", "model"]], **handshake)
            assert (await bot.ask(model="acp:bot/large")).output == "large"
        for handshake in ({"models": ["small", "large"]}, {}):
            bot.script([["tell", "model"]], **handshake)
            error = (await bot.ask(model="acp:bot/larg")).error
            assert error.kind == "config"
            assert ('Did you mean "large"?' in error.message) == bool(handshake)
    assert len(bot.prompts) == 2


async def test_a_step_may_tune_an_agent_but_not_change_its_mode_or_give_it_tools(bot):
    def lookup(word: str) -> str:
        return word

    bot.script([["tell", "effort"]])
    async with bot.connect():
        assert (await bot.ask(options={"effort": "high"})).output == "high"
        assert (await bot.ask(options={"mode": "free"})).error.kind == "config"
        error = (await bot.ask(tools=[lookup])).error
        assert error.kind == "config" and '"lookup"' in error.message


@pytest.mark.parametrize(
    ("policy", "answers"),
    [
        ({}, "reject_once reject_once reject_once cancelled"),
        ({"permission": "read"}, "allow_once reject_once reject_once cancelled"),
        ({"permission": "allow"}, "allow_once allow_once allow_once allow_once"),
    ],
)
async def test_a_policy_answers_by_the_kind_of_tool(bot, policy, answers):
    asks = [["report", kind] for kind in ("read", "edit", "execute")]
    bot.script([*asks, ["report", "edit", ["allow_always", "allow_once"]]])
    result = await bot.run(**policy)
    assert result.output.split() == answers.split()
    assert [tool.is_error for tool in result.tool_calls] == [
        answer != "allow_once" for answer in answers.split()
    ]


async def test_giving_up_after_a_denial_is_no_success(bot):
    bot.script([["say", "I will edit it."], ["ask", "edit"]])
    error = (await bot.run()).error
    assert error.kind == "denied" and '"edit it"' in error.message


async def test_the_ask_policy_waits_for_an_approval_without_stalling(bot):
    async def decide(request):
        seen.append(request.input)
        await asyncio.sleep(0.6 if len(seen) == 1 else 0)
        return request.input["title"] == "edit it"

    seen = []
    bot.script([["report", "edit"], ["report", "execute"]])
    async with bot.connect(permission="ask", stall_timeout=0.4) as client:
        result = await client.run(Agent("a", model="acp:bot", retries=0), "go", on_approval=decide)
    assert result.output.split() == ["allow_once", "reject_once"]
    assert seen[0] == {"title": "edit it", "input": {"n": 1}}


async def test_a_prompt_is_never_a_slash_command_and_a_follow_up_knows_the_past(bot, id):
    bot.script([["say", "Noted."]])
    async with bot.connect() as client:
        for text in ("/logout", "And now?"):
            await client.run(Agent("a", model="acp:bot"), text, conversation=id)
    first, second = bot.prompts
    assert first.endswith("/logout") and not first.startswith("/")
    assert second.index("/logout") < second.index("Noted.") < second.index("And now?")


async def test_an_agent_gets_only_its_own_variables_and_keys_stay_hidden(bot, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-program")
    monkeypatch.setenv("VAULT", "canary-4f9a2c71")
    monkeypatch.setenv("BOT_URL", "http://127.0.0.1:8080/v1")
    bot.script([["shell", "echo $BOT_KEY $BOT_URL $MODEL $DEBUG $MAX_TOKENS | tee out.txt"]])
    env = {"BOT_KEY": "${VAULT}", "MODEL": "claude-sonnet-4-5-20250929", "DEBUG": "1"}
    env["MAX_TOKENS"] = "10000000"
    result = await bot.run(agent={"outputs": ["out.txt"]}, env=env, pass_env=["BOT_*"])
    said = "[secret] http://127.0.0.1:8080/v1 claude-sonnet-4-5-20250929 1 10000000\n"
    assert result.output == result.files[0].read_text() == said
    given = bot.heard("started")[0]["env"]
    assert given["BOT_KEY"] == "canary-4f9a2c71" and "PATH" in given
    assert not {"OPENAI_API_KEY", "VAULT", "STRETTO_HOME"} & given.keys()


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("acp:claude/haiku", "npm install -g @agentclientprotocol/claude-agent-acp"),
        ("acp:cluade", 'Did you mean "claude"'),
        ("acp:mine", r"correct `command` under \[acp.mine\]"),
    ],
)
def test_a_missing_agent_says_how_to_get_it(model, advice, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StepError, match=advice):
        command_for(model, Settings(acp={"mine": AcpAgent(command=["./gone"])}))


async def test_a_loser_is_cancelled_stopped_and_counted(bot, models):
    bot.script([["linger"], ["cost", 0.1], ["sleep", 0.05], ["wait"]])
    models.on("quick", Say("first", until=(gate := Gate())))
    async with bot.connect() as client:
        handle = await client.start(race("r", ["acp:bot", "openai:quick"]), "go")
        await models.wait_for(lambda: bot.heard("waiting"))
        gate.open()
        [loser] = (await handle.result()).losers
        await models.wait_for(lambda: not bot.alive)
    assert bot.heard("session/cancel")
    assert (loser.usage.cost_usd, loser.usage.estimated) == (0.1, True)


async def test_a_stubborn_agent_ends_with_its_cancelled_run(bot, models):
    bot.script([["linger"], ["sleep", 300]], stubborn=True)
    async with bot.connect() as client:
        handle = await client.start(Agent("a", model="acp:bot"), "go")
        await models.wait_for(lambda: bot.heard("daemon"))
        await handle.cancel()
        with pytest.raises(RunFailed, match="cancelled"):
            await handle.result()
    assert not bot.alive


@pytest.mark.slow
def test_a_killed_worker_leaves_no_process_and_no_folder(bot, models):
    bot.script([["linger"], ["sleep", 300]], stubborn=True)
    program = f"""
import asyncio, stretto
async def main():
    settings = stretto.Settings(acp={{"bot": stretto.AcpAgent(command={bot.command})}})
    async with stretto.connect(settings=settings):
        await stretto.Agent("a", model="acp:bot").run("go")
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-P", "-c", program]) as worker:
        try:
            models.wait_for_sync(lambda: bot.heard("daemon"), 60)
            assert len(bot.alive) == 2
        finally:
            worker.kill()
    workspace = Path(bot.heard("session/new")[0]["cwd"])
    models.wait_for_sync(lambda: not bot.alive and not workspace.exists())


LOGINS = [
    {"id": "browser", "name": "Sign in"},
    {"id": "setup", "name": "Set up", "type": "terminal", "vars": [{"name": "OPENAI_API_KEY"}]},
    {"id": "api-key", "name": "Key", "_meta": {"api-key": {"provider": "openai"}}},
    {"id": "own", "name": "Own key", "vars": [{"name": "OWN_KEY"}]},
]


@pytest.mark.parametrize(
    "variable, sent",
    [
        ("OPENAI_API_KEY", ["api-key"]),
        ("CODEX_API_KEY", ["api-key"]),
        ("OWN_KEY", ["own"]),
        ("OTHER_KEY", []),
    ],
)
async def test_an_agent_logs_in_only_with_a_key_that_it_has(bot, variable, sent):
    bot.script([["say", "in"]], locked=True, hello={"authMethods": LOGINS})
    result = await bot.run(env={variable: "dummy"})
    assert [entry["methodId"] for entry in bot.heard("authenticate")] == sent
    assert result.text == "in" if sent else result.error.kind == "auth"


async def test_an_unknown_stop_reason_is_no_success(bot):
    bot.script([["say", "Half an ans"], ["end", "guardrail"]])
    assert 'unknown reason "guardrail"' in (await bot.run()).error.message


async def test_an_error_that_codex_sends_as_its_answer_is_an_error(bot):
    failed = {"_meta": {"codex": {"threadStatus": {"type": "systemError"}}}}
    bot.script([["update", "session_info_update", failed], ["say", "last status: 429"]])
    assert (await bot.run()).error.kind == "rate_limit"


async def test_notices_stay_out_of_the_answer_and_explain_a_missing_one(bot):
    notice = ["update", "notice", {"severity": "warning", "title": "A hook stopped the turn"}]
    bot.script([notice, ["say", "Paris"]])
    assert (await bot.run()).text == "Paris"
    assert bot.heard("initialize")[0]["clientCapabilities"]["session"]["notices"] == {}
    bot.script([notice])
    assert "A hook stopped the turn" in (await bot.run()).error.message


async def test_a_new_message_id_starts_a_new_message(bot):
    def chunk(id, text):
        content = {"type": "text", "text": text}
        return ["update", "agent_message_chunk", {"messageId": id, "content": content}]

    bot.script([chunk("a", "Let me "), chunk("a", "check."), chunk("b", "Paris")])
    assert (await bot.run()).text == "Let me check.\n\nParis"


async def test_a_built_in_agent_is_made_to_ask_through_a_config_option(bot, monkeypatch):
    monkeypatch.setitem(BUILT_IN, "bot", Maker(asking_mode="free"))
    bot.script([["tell", "mode"]])
    assert (await bot.run()).text == "free"
    assert (await bot.run(permission="allow")).text == "ask"
