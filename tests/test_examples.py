"""Each example, started as its header says, against scripted models."""

import csv
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from httpx_sse import connect_sse

from stretto.testing import Fail, Say, Use

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parent


@pytest.fixture
def example(tmp_path):
    """Copies an example to the folder in which commands run."""
    return lambda name: shutil.copytree(
        TESTS.parent / "examples" / name, tmp_path, dirs_exist_ok=True
    )


@pytest.fixture
def env(home, models):
    return {**os.environ, **models.env, "STRETTO_HOME": str(home)}


@pytest.fixture
def python(tmp_path, env):
    def run(*arguments, status=0):
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=90
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def test_blog_review_pays_for_each_review_once(example, python, models, tmp_path, id):
    example("blog-review")
    (tmp_path / "post.md").write_text((tmp_path / "post.md").read_text() + id)
    for score, topic in enumerate(["accuracy", "clarity", "tone"], 1):
        models.on(
            "gpt-6.1-terra", {"score": score, "notes": [topic]}, instructions=f"post's {topic}"
        )
    models.on("claude-sonnet-5-6", Fail(401), "A better post.")

    assert "failed at blog-review/editor" in python("review.py", "post.md", status=1).stderr
    assert python("review.py", "post.md").stdout == "A better post.\n"
    assert len(models.calls("gpt-6.1-terra")) == 3
    assert models.calls()[-1].prompt.endswith("Notes:\n- accuracy\n- clarity\n- tone")


def test_ticket_triage_escalates_fails_over_and_keeps_its_budget(
    example, cli, models, tmp_path, id
):
    example("ticket-triage")
    sure = {"team": "billing", "urgent": False, "confidence": 0.9}
    models.on("gpt-6-luna", Say(sure, usage=(0, 200_000)))  # ten cents
    models.on("gpt-6-luna", {**sure, "confidence": 0.4}, prompt="T-4")
    models.on("claude-sonnet-5-6", Fail(529)).on("gpt-6.2-sol", {**sure, "team": "engineering"})
    command = shlex.split("run triage --each tickets.csv --key id --out triaged.jsonl")

    stopped = cli(*command, "--id", id, "--budget", "0.25", "--concurrency", "1")
    assert (stopped.returncode, len(models.calls())) == (1, 3), stopped.stderr
    assert "budget" in stopped.stderr
    done = cli("resume", id, "--budget", "1")
    assert done.returncode == 0, done.stderr

    rows = map(json.loads, (tmp_path / "triaged.jsonl").read_text().splitlines())
    teams = {row["key"]: row["output"]["team"] for row in rows}
    assert teams == {f"T-{n}": "engineering" if n == 4 else "billing" for n in range(1, 6)}
    calls = [len(models.calls(name)) for name in ("gpt-6-luna", "claude-sonnet-5-6", "gpt-6.2-sol")]
    assert calls == [5, 1, 1]


def test_model_choice_goes_from_a_sample_to_a_tuned_cascade(example, cli, models, tmp_path, id):
    example("model-choice")
    with (tmp_path / "labelled.csv").open() as file:
        teams = dict(csv.reader(file))

    def large(request):
        return {"team": teams.get(json.loads(request.prompt)["text"], "product"), "confidence": 1}

    def small(request):
        unsure = "invoice" in request.prompt
        return large(request) | ({"team": "billing", "confidence": 0.6} if unsure else {})

    models.on("gpt-6-luna", small).on("gpt-6.2-sol", large)
    said, calls = [], []
    for line in re.findall(r"^stretto (.*)", (tmp_path / "README.md").read_text(), re.MULTILINE):
        words = [id if word == "tickets" else word for word in shlex.split(line, comments=True)]
        said.append(done := cli(*words))
        calls.append(len(models.calls()) - sum(calls))
        assert done.returncode == 0, done.stderr

    assert calls == [8, 56, 2 * 24, 2 * 64]
    assert len((tmp_path / "sorted.csv").read_text().splitlines()) == 1 + 64
    assert "8.3 points below openai:gpt-6.2-sol, which is within chance" in said[2].stdout
    assert "Who on our team can see the invoices?" in (tmp_path / "report.html").read_text()
    assert "workflows/triage.md:5: sort: threshold: 1.0" in said[3].stdout


def test_regional_research_gathers_the_reports(example, python, models, tmp_path):
    def writes(path):
        def reply(request):
            writing = Use("write_file", {"path": path, "content": f"On {request.prompt}"})
            return "Done." if request.tool_results else writing

        return reply

    example("regional-research")
    models.on("gpt-6.1-terra", writes("report.md")).on("claude-sonnet-5-6", writes("summary.md"))
    python("research.py", "heat pumps")

    summary = (tmp_path / "reports/summary.md").read_text()
    for region in ("EU", "US", "Japan"):
        report = (tmp_path / "reports" / region / "report.md").read_text()
        assert report == f"On heat pumps in {region}"
        assert f"{region}/report.md" in summary
        assert report in summary


def test_coding_race_is_won_by_the_patch_that_passes(example, python, env, tmp_path):
    example("coding-race")
    repo, programs, checked = tmp_path / "repo", tmp_path / "bin", tmp_path / "codex-acp/checked"
    turns = {
        "claude-agent-acp": [["shell", "echo 41 > answer"], ["say", "Done."]],
        "codex-acp": [["wait", checked.name], ["shell", "echo 42 > answer"], ["say", "Done."]],
    }
    programs.mkdir()
    for name, turn in turns.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "script.json").write_text(json.dumps({"turns": [turn]}))
        agent = [sys.executable, "-IS", TESTS / "activities/acp/acp_agent.py", tmp_path / name]
        (programs / name).write_text(f"#!/bin/sh\nexec {shlex.join(map(str, agent))}\n")
        (programs / name).chmod(0o755)
    env["PATH"] = f"{programs}{os.pathsep}{env['PATH']}"
    repo.mkdir()
    (repo / "answer").write_text("0\n")
    setup = "git init -q && git add . && git -c user.name=t -c user.email=t@t.test commit -qm start"
    subprocess.run(setup, shell=True, cwd=repo, check=True)

    check = f"touch {shlex.quote(str(checked))}; grep -q 42 answer"
    said = python("race.py", "repo", "Find the answer", check).stdout
    assert "codex: won" in said
    assert "claude: won" not in said
    assert (repo / "answer").read_text() == "0\n"
    subprocess.run(["git", "apply", tmp_path / "changes.patch"], cwd=repo, check=True)
    assert (repo / "answer").read_text() == "42\n"


@pytest.fixture
def chat(example, env, tmp_path):
    """`chat.restart()` kills the server, and starts another."""
    example("chat")
    servers = []

    def restart(again=True):
        for server in servers:
            server.kill()
            server.wait()
        command = [sys.executable, "-m", "uvicorn", "app:app", "--fd", str(listener.fileno())]
        if again:
            servers.append(
                subprocess.Popen(command, cwd=tmp_path, env=env, pass_fds=[listener.fileno()])
            )

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, headers = f"http://127.0.0.1:{listener.getsockname()[1]}", {"Connection": "close"}
        with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
            client.restart = restart
            restart()
            yield client
        restart(again=False)


def test_chat_streams_asks_and_waits_for_approval_through_restarts(chat, models, id):
    def follow(run, until, **headers):
        events = []
        with connect_sse(chat, "GET", f"/events/{run}", headers=headers) as stream:
            for event in stream.iter_sse():
                events.append(event)
                if event.event == until:
                    return events
        raise AssertionError(f"no {until} in {events}")

    def say(text):
        return chat.post(f"/chats/{id}", json={"text": text}).json()["run"]

    order, question = {"order": "A-2"}, Use("ask", {"input": "Which order?"})
    replies = Use("look_up", order), Use("refund", order), Say("It is refunded.", chunks=3)
    models.on("gpt-6.1-terra", question, *replies, "You're welcome.")

    run = say("I want a refund")
    assert follow(run, "approval_requested")[-1].json()["input"] == "Which order?"
    chat.restart()
    assert say("A-2") == run
    while not (waiting := chat.get(f"/chats/{id}").json()["waiting"][run]):
        pass
    thanks = say("Thanks")
    assert (waiting[0]["input"], len(models.calls()), thanks) == (order, 3, f"{id}/2")

    chat.restart()
    assert chat.get(f"/chats/{id}").json()["waiting"] == {run: waiting, thanks: []}
    request = follow(run, "approval_requested")[-1]
    assert chat.post(f"/approvals/{run}", json={"id": "x", "approved": True}).status_code == 400
    yes = {"id": waiting[0]["id"], "approved": True}
    assert chat.post(f"/approvals/{run}", json=yes).status_code == 204
    rest = follow(run, "run_finished", **{"Last-Event-ID": request.id})
    assert "approval_requested" not in [event.event for event in rest]
    assert "".join(e.json()["text"] for e in rest if e.event == "text_delta") == "It is refunded."
    assert models.calls()[3].tool_results[0].startswith("refunded A-2")

    follow(thanks, "run_finished")
    shown = [text for _, text in chat.get(f"/chats/{id}").json()["messages"]]
    assert shown == ["I want a refund", "It is refunded.", "Thanks", "You're welcome."]
    assert len(models.calls()) == 5 and chat.get("/events/unknown").status_code == 404
