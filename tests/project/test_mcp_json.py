import json
import sys
from pathlib import Path

import pytest

from stretto import connect
from stretto.project.checks import check
from stretto.testing import Use

SERVER = str(Path(__file__).parents[1] / "activities/mcp/mcp_server.py")
BOX = {"command": sys.executable, "args": ["-IS", SERVER]}
USER = {"agents/user.md": "---\nmodel: openai:user\ntools: mcp__box\n---\nUse it."}


@pytest.fixture
def servers(project):
    def load(entries, toml=""):
        text = json.dumps({"mcpServers": entries})
        return project({".mcp.json": text, "stretto.toml": toml, **USER})

    return load


def faults(project):
    return [finding.message for finding in check(project) if "box" in finding.message]


async def test_only_the_server_that_an_agent_names_starts(servers, home, models, tmp_path):
    other = {"command": "touch", "args": ["started"]}
    project = servers({"box": {"type": "stdio", **BOX}, "other": other, "odd": {"type": "ws"}})
    assert faults(project) == []
    models.on("user", Use("echo", {"text": "hi"}), "done")
    settings = project.settings.model_copy(update={"providers": models.settings.providers})
    async with connect(home=home, settings=settings) as client:
        result = await client.run(project.steps["user"], "go")
    assert result.tool_calls[0].result == "hi"
    assert not (tmp_path / "started").exists()


def test_each_field_is_mapped(servers):
    found = servers(
        {
            "box": {"command": "box", "args": ["--port", 80], "env": {"N": 1, "ON": True}},
            "web": {"type": "http", "url": "${URL}", "headers": {"A": "b"}, "timeout": 9000},
            "old": {"type": "sse", "url": "${URL}", "disabled": False, "_why": "", "env": {}},
        }
    ).settings.mcp
    assert found["box"].command == ["box", "--port", "80"]
    assert [value.get_secret_value() for value in found["box"].env.values()] == ["1", "true"]
    assert (found["web"].url, found["web"].stall_timeout, found["web"].sse) == ("${URL}", 9, False)
    assert found["web"].headers["A"].get_secret_value() == "b"
    assert found["old"].sse and not found["old"].fault


def test_stretto_toml_adds_to_a_server_or_replaces_it(servers):
    entries = {"box": BOX | {"env": {"A": "1"}}, "db": BOX | {"env": {"A": "1"}}}
    toml = '[mcp.box]\napproval = true\nenv = {B = "2"}\n[mcp.db]\ncommand = ["db"]'
    box, db = servers(entries, toml).settings.mcp.values()
    assert (box.approval, box.command[-1], list(box.env)) == (True, SERVER, ["A", "B"])
    assert (db.command, db.env) == (["db"], {})


@pytest.mark.parametrize(
    "entry, fault",
    [
        (BOX | {"disabled": True}, '"disabled"'),
        (BOX | {"disabledTools": ["rm"]}, '"disabledTools"'),
        (BOX | {"tools": []}, '"tools"'),
        (BOX | {"args": "-y box"}, '"args" must be a list'),
        (BOX | {"env": {"KEY": ["hunter2"]}}, "env: KEY"),
        ({"type": "ws", "url": "ws://localhost"}, '"type"'),
        ({"url": "http://localhost", "oauth": {"clientId": "a"}}, '"oauth"'),
        ({"args": ["box"]}, "either a command or a url"),
        ({"command": "${NEVER_SET}"}, "Set NEVER_SET"),
        ({"command": "${NEVER_SET:-no-such-program}"}, "can't find a program"),
    ],
)
def test_a_named_servers_fault_is_found_by_check(servers, entry, fault):
    [message] = faults(servers({"box": entry}))
    assert '"box" in .mcp.json' in message and fault in message and "hunter2" not in message


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"mcpServers": {\n"a": {"command": "b",}}}', ".mcp.json:2: this is not valid JSON"),
        ("[]", "must look like"),
        ('{"mcpServers": []}', "must look like"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_file_that_cannot_be_read_says_where(project, refusal, text, message):
    assert message in refusal(project, {".mcp.json": text})


@pytest.mark.parametrize("form", ['\ufeff{"mcpServers": %s}\r\n', '{"servers": %s}', "%s"])
def test_the_forms_of_other_programs_are_read(project, form):
    text = (form % json.dumps({"box": BOX})).encode()
    assert project({".mcp.json": text}).settings.mcp["box"].command[-1] == SERVER
