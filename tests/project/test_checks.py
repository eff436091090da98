import pytest

from stretto.project.checks import check

PRICED = "".join(f'[prices."openai:{name}"]\ninput = 1\noutput = 1\n' for name in "abc")


@pytest.fixture
def findings(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "test")

    def found(files, settings=""):
        checked = check(project({"stretto.toml": settings + "\n" + PRICED, **files}))
        return [f"{finding.severity} {finding}" for finding in checked]

    return found


def agent(fields):
    return {"agents/x.md": f"---\n{fields}\n---"}


async def test_a_sound_project_has_no_findings(findings):
    assert findings(agent("model: openai:gpt-5-mini\nbudget: 1")) == []


def test_a_missing_key_is_reported_once(findings, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    (only,) = findings({})
    assert only.startswith("error agents/a.md: openai needs a key, and OPENAI_API_KEY")


@pytest.mark.parametrize(
    ("fields", "settings", "expected"),
    [
        ("model: opnai:x", "", 'unknown provider. Did you mean "openai"?'),
        ("max_turns: 3", "", 'agent "x" has no model'),
        ("tools: [x]", "", 'agent "x" has no model'),
        ("model: acp:own", "[acp.own]\ncommand = ['./none']", 'no program "./none"'),
        ("model: openai:a\ntools: [mcp:file]", "[mcp.files]\nurl='x'", 'Did you mean "files"?'),
        (
            "model: openai:a\ntools: [mcp:f/x]",
            "[mcp.f]\ncommand=['./none']",
            'can\'t find a program "./none"',
        ),
        ("model: openai:a\ntools: [mcp:f]", "[mcp.f]\nurl='${NOT_SET}'", "Set NOT_SET"),
    ],
)
def test_what_an_agent_lacks_is_an_error(findings, fields, settings, expected):
    (only,) = findings(agent(fields), settings)
    assert only.startswith("error agents/x.md: ") and expected in only


def test_a_model_may_come_from_a_caller_or_the_settings(findings):
    assert findings(agent(""), 'model = "openai:a"') == []
    assert findings(agent("") | {"agents/y.md": "---\nmodel: openai:a\ntools: [x]\n---"}) == []
    assert "has no model" in findings({"workflows/w.md": "---\nstep: x\n---"})[0]


def test_a_missing_price_is_an_error_only_under_a_budget_in_usd(findings):
    for budget, severity in [("{tokens: 9}", "warning"), ("2", "error")]:
        capped = {"workflows/w.md": f"---\nbudget: {budget}\nrace: [x]\n---"}
        (only,) = findings(agent("model: openai:unlisted") | capped)
        assert only.startswith(f"{severity} agents/x.md: openai:unlisted has no known price")


FLOWS = """\
import asyncio, os, time as clock
from datetime import datetime as moment
from pathlib import Path
from random import choice as pick
import httpx, dice
from stretto import Agent, flow, step
KEY = os.environ.get("KEY")
client = httpx.Client(verify=False)
_hidden = Agent("hidden")

@step
def stamp(_): return clock.time()

@flow
async def safe(pick):
    @step
    def inner(_): return open("x").read()
    await asyncio.sleep(1)
    return pick(KEY, await stamp.run(1), Path("a").name, moment.fromisoformat("2020-01-01"))

@flow
async def unsafe(x):
    moment.now()
    pick([1])
    os.environ["A"]
    os.environ.get("A")
    open("x")
    Path("x").read_text()
    client.get("/")
    import uuid as u; u.uuid4()
    stamp(1), dice.roll()
    await _hidden.run(x)
"""


def test_flows_are_read_through_aliases_and_the_functions_they_call(findings):
    dice = "import secrets\ndef roll(): return secrets.randbelow(6)"
    hidden, *found = findings({"steps.py": FLOWS, "dice.py": dice})
    assert 'agent "hidden" has no model' in hidden
    assert [finding.split(" with ")[0].replace(': flow "unsafe"', "") for finding in found] == [
        "error steps.py:23 reads the clock",
        "error steps.py:24 draws random values",
        "error steps.py:25 reads the environment",
        "error steps.py:26 reads the environment",
        "error steps.py:27 does I/O",
        "error steps.py:28 does I/O",
        "error steps.py:29 does I/O",
        "error steps.py:30 draws random values",
        "error steps.py:12 reads the clock",
        "error dice.py:2 draws random values",
    ]


BOUND = """\
import functools, time
from stretto import flow

async def stamped(text, prefix): return time.time()
class Approvals:
    async def answer(self, text): return time.time()

partial = flow(functools.partial(stamped, prefix="a"))
method = flow(Approvals().answer)
"""


def test_a_flow_made_from_a_partial_or_a_method_is_read_too(findings):
    assert sorted(finding.split(" with ")[0] for finding in findings({"steps.py": BOUND})) == [
        'error steps.py:4: flow "stamped" reads the clock',
        'error steps.py:6: flow "answer" reads the clock',
    ]
