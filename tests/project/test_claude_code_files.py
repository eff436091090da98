"""Agent files in the styles that people write for Claude Code."""

import random
import sys
from pathlib import Path

import pytest

from stretto import McpServer, RunFailed, connect
from stretto.testing import Use

SERVER = [sys.executable, "-IS", str(Path(__file__).parents[1] / "activities/mcp/mcp_server.py")]


@pytest.fixture
def agent(project):
    def load(front_matter, files=None):
        text = f"---\n{front_matter}\n---\n\nYou mend tests.\n".encode()
        return project({"agents/x.md": text, **(files or {})}).steps["x"]

    return load


def tools_of(step):
    return [tool.name for tool in step.plan.tools] + [tool.step for tool in step.plan.named_tools]


@pytest.mark.parametrize(
    "written, model",
    [
        ("sonnet", "anthropic:claude-sonnet-5-6"),
        ("Opus", "anthropic:claude-opus-5-6"),
        ("haiku", "anthropic:claude-haiku-5-5"),
        ("fable", "anthropic:claude-fable-5-2"),
        ("sonnet[1m]", "anthropic:claude-sonnet-5-6"),
        ("claude-sonnet-4-5-20250929", "anthropic:claude-sonnet-4-5-20250929"),
        ("inherit", None),
        ("claude-proxy:Large", "claude-proxy:Large"),
    ],
)
def test_an_alias_is_that_claude_model(agent, written, model):
    assert agent(f"model: {written}").plan.model == model


def test_cosmetic_fields_change_nothing(agent):
    plain = agent("model: haiku").plan
    extras = "color: blue\ncategory: testing\ntags: [a, b]\nversion: 1.0.0\nmode: subagent"
    assert agent(f"model: haiku\n{extras}\npermissionMode: bypassPermissions").plan == plain


EXAMPLES = """Use it for flaky tests. Examples:

<example>
Context: A test fails now and then
user: "Why?"
assistant: "I'll ask x: it knows."
</example>"""


@pytest.mark.parametrize(
    "written, description",
    [
        ("Use it when: a test fails", None),
        ("Fixes C# bugs such as #12", None),
        ("**Always** use it. For example:", None),
        ("[beta] Mends tests", None),
        ('"Flaky" tests are its job', None),
        ("`pytest` expert", None),
        (EXAMPLES, None),
        (
            r"Examples:\n\n<example>\nuser: hi\n</example>",
            "Examples:\n\n<example>\nuser: hi\n</example>",
        ),
        ('"Quoted: as YAML has it"', "Quoted: as YAML has it"),
        ('"Quoted: over\n  two lines"', "Quoted: over two lines"),
        (">-\n  Folded:\n  text", "Folded: text"),
        ("Plain, over\n  two lines", "Plain, over two lines"),
        ("Mends tests  # a comment", "Mends tests"),
    ],
)
def test_a_description_is_the_rest_of_its_line(agent, written, description):
    plan = agent(f"description: {written}\nmaxTurns: 3").plan
    assert (plan.description, plan.max_turns) == (description or written, 3)


def test_no_prose_in_a_description_costs_another_field(agent):
    pieces = ["a", "é", ": ", " #x", '"', "'", "[", "]", "{", "*", "& ", "- ", "%", "@", "!", ", "]
    chance = random.Random(7)
    for _ in range(100):
        prose = "Use " + "".join(chance.choices(pieces, k=8)) + "."
        plan = agent(f"description: {prose}\nmaxTurns: 3").plan
        assert (plan.description, plan.max_turns) == (prose, 3)


def test_lines_keep_their_numbers_after_examples(agent, refusal):
    assert "x.md:9: " in refusal(agent, f"description: {EXAMPLES}\nhooks: {{Stop: []}}")


@pytest.mark.parametrize(
    "front_matter, tools",
    [
        (
            "tools: mcp__box__read_file, mcp__db, mcp__web__*",
            ["mcp:box/read_file", "mcp:db", "mcp:web"],
        ),
        ("tools:\n  - mcp__box__a__b", ["mcp:box/a__b"]),
        ("tools: Agent(a, b), Task(x)", ["a", "b", "x"]),
        ("tools: '*'", []),
        ("mcpServers: [box]", ["mcp:box"]),
        ("mcpServers: [box, db]\ntools: mcp__box__read", ["mcp:box/read"]),
        ("tools: mcp__box__a, mcp__box__b\ndisallowedTools: Write, mcp__box__b", ["mcp:box/a"]),
        ("tools: mcp__box__a, mcp__db\ndisallowedTools: [mcp__box__*]", ["mcp:db"]),
        ("tools: [{step: 'mcp:box/rm_all'}, a]\ndisallowedTools: mcp__box__rm*", ["a"]),
        ("mcpServers: [box]\ndisallowedTools: mcp__*", []),
        ("tools: Agent(a, b)\ndisallowedTools: Agent(b)", ["a"]),
        ("tools: Agent(a, b), Bash\ndisallowedTools: Agent, Bash(rm *)", []),
    ],
)
def test_tools_are_mapped_and_those_denied_are_left_out(agent, front_matter, tools):
    assert tools_of(agent(front_matter)) == tools


def test_a_step_may_stand_in_for_one_of_claude_codes_tools(agent):
    steps = "from stretto import step\n@step\ndef Read(path: str) -> str:\n    return path"
    assert tools_of(agent("tools: Read", {"steps.py": steps})) == ["Read"]


@pytest.mark.parametrize(
    "front_matter, message",
    [
        (
            "model: opus\ntools: Read, Grep, nmap, a",
            "x.md:3: `tools` names Read, Grep, nmap, which",
        ),
        ("model: opus\ntools: [Bash]", "write `model: acp:claude/opus`"),
        ("model: acp:codex\ntools: Read", "`tools` names Read"),
        ("model: acp:claude\ntools: Read, Bash(git diff:*, ls)", "as Bash(git diff:*, ls) does"),
        (
            "mcpServers: [box]\ndisallowedTools: mcp__box__rm",
            "can't take mcp:box/rm out of mcp:box",
        ),
        ("mcpServers: [box]\ndisallowedTools: mcp__*__rm", "can't take mcp:*/rm out of mcp:box"),
        ("tools: mcp__box\npermissionMode: plan", "`permissionMode: plan` can't be applied"),
        ("mcpServers:\n  - box: {command: box}", "Move their definitions to .mcp.json"),
        ("hooks:\n  PreToolUse: []", "`hooks`"),
        ("isolation: worktree", "`isolation`"),
        ("memory: project", "`memory`"),
        ("maxTurns: many", "`maxTurns`"),
        ("maxTurns: 3\nmax_turns: 30", "`maxTurns`"),
        ("model: inherit\neffort: high", "`effort` needs a Claude `model`"),
        ("allowed-tools: Read", 'unknown field "allowed-tools"'),
        ("disallowed_tools: Write", 'Did you mean "disallowedTools"'),
    ],
)
def test_what_cannot_be_mapped_is_named(agent, refusal, front_matter, message):
    assert message in refusal(agent, front_matter)


def test_skills_are_found_where_claude_code_keeps_them(agent):
    skill = {".claude/skills/style/SKILL.md": "---\ndescription: How we write.\n---\nBriefly."}
    assert [one.name for one in agent("skills: style", skill).plan.skills] == ["style"]


async def test_the_limits_hold_on_a_model_api(agent, home, models, tmp_path):
    limits = "maxTurns: 2\npermissionMode: default\ndisallowedTools: Write\neffort: low"
    step = agent(f"model: sonnet\ntools: mcp__box__echo\n{limits}")
    models.on("claude-sonnet-5-6", Use("echo", {"text": "hi"}))
    changes = {"mcp": {"box": McpServer(command=SERVER)}, "folder": tmp_path}
    async with connect(home=home, settings=models.settings.model_copy(update=changes)) as client:
        with pytest.raises(RunFailed) as failed:
            await client.run(step, "go", on_approval=lambda request: False)
    assert (failed.value.error.kind, len(models.requests)) == ("max_turns", 2)
    assert not (tmp_path / "calls.log").exists()
    body = models.requests[0].body
    assert body["output_config"] == {"effort": "low"} and "claude_code" not in body
