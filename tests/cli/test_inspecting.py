import json
import sys
from pathlib import Path

from stretto.testing import Use

HOSTILE = "\x1b]0;owned\x07[bold red]hi[/]\nanswer\n\u202e"


def test_a_fork_is_listed_read_and_compared_and_model_text_stays_text(cli, review, models, id):
    models.on("draft", "a draft").on("edit", "edited", HOSTILE)
    cli("run", "review", "hi", "--id", id)
    (review / "agents/edit.md").write_text("---\nmodel: anthropic:edit\n---\nEdit well.")
    forked = json.loads(cli("fork", id, "--as", fork := f"{id}-b", "--json").stdout)
    assert (forked["id"], forked["output"]) == (fork, HOSTILE)

    calls = json.loads(cli("calls", fork, "--json").stdout)
    assert [(call["path"], call["model"], call["reused"]) for call in calls] == [
        ("review/draft", "openai:draft", True),
        ("review/edit", "anthropic:edit", False),
    ]
    assert calls[0].keys() >= {"id", "kind", "status", "usage", "duration_ms"}
    shown = cli("show", fork, "--call", calls[1]["id"]).stdout
    assert "\ninstructions\n    Edit well.\n" in shown
    assert "\nuser\n    a draft\n" in shown
    assert shown.count("\nanswer\n") == 1
    compared = cli("diff", id, fork).stdout
    assert "its instructions" in compared
    for text in (shown, compared):
        assert "[bold red]hi[/]" in text
        assert not set(text) & set("\x1b\x07\u202e")

    call = json.loads(cli("show", fork, "--call", "review/draft", "--json").stdout)
    assert (call["request"]["messages"][0]["text"], call["response"]["text"]) == ("hi", "a draft")
    missing = cli("show", fork, "--call", "nothing")
    assert (missing.returncode, f"stretto calls {fork}" in missing.stderr) == (2, True)


def test_a_batch_is_forked_into_a_file_of_its_own(cli, review, write, models, id):
    models.on("draft", "a draft").on("other", "else")
    write({"rows.jsonl": '"x"\n"y"\n'})
    cli("run", "draft", "--each", "rows.jsonl", "--out", "a.jsonl", "--id", id)
    before = (review / "a.jsonl").read_text()
    assert cli("fork", id, "--out", "a.jsonl").returncode == 2
    assert cli("fork", id, "--out", "b.jsonl", "--model", "openai:other").returncode == 0
    assert (review / "a.jsonl").read_text() == before
    assert (review / "b.jsonl").read_text() == before.replace("a draft", "else")


def test_the_calls_of_an_mcp_tool_and_a_coding_agent_are_shown(cli, write, models, tmp_path, id):
    tool = {"toolCallId": "1", "title": "ls", "rawInput": {"dir": ".", "password": "hunter2222"}}
    turn = [["update", "tool_call", tool], ["say", "One file."], ["end", "end_turn"]]
    folder = Path(__file__).parents[1] / "activities"
    server = [sys.executable, str(folder / "mcp/mcp_server.py")]
    bot = [sys.executable, "-IS", str(folder / "acp/acp_agent.py"), str(tmp_path)]
    steps = """
        from stretto import Agent, compose

        ask = Agent("ask", model="openai:ask", tools=["mcp:tools/echo"])
        job = compose("job", ask, Agent("code", model="acp:bot", instructions="Look."))
    """
    settings = f"mcp.tools.command = {json.dumps(server)}\nacp.bot.command = {json.dumps(bot)}"
    write(
        {"steps.py": steps, "stretto.toml": settings, "script.json": json.dumps({"turns": [turn]})}
    )
    models.on("ask", Use("echo", {"text": "hello"}), "asked")
    assert (ran := cli("run", "job", "hi", "--id", id)).returncode == 0, ran.stderr

    shown = cli("show", id, "--call", "job/ask/echo").stdout
    assert '\narguments\n    {\n      "text": "hello"\n    }\n\nanswer\n    hello\n' in shown
    shown = cli("show", id, "--call", "job/code").stdout
    for part in ("acp:bot", "\nuser\n    asked\n", "\nanswer\n    One file.\n", '"dir": "."'):
        assert part in shown
    assert "hunter" not in shown
