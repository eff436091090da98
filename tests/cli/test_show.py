import json
import os
import pty
import re
import termios

import pytest

from stretto import Agent, pipeline, race, step
from stretto.testing import Fail, Gate, Say, Stall

a, b, c = (Agent(name, model="openai:gpt-5-mini", instructions=f"I am {name}.") for name in "abc")


@step(approval=True)
def publish(text: str) -> str:
    return text


async def test_show_has_each_steps_cost_and_marks_what_a_resume_reused(
    client, models, failure, cli, id
):
    models.on("*", Say("one", usage=(4000, 1000)), instructions="I am a.")
    models.on("*", Fail(401), Say("two", usage=(8000, 2000)), instructions="I am b.")
    job = pipeline("job").step(a).step(b)
    await failure(client.run(job, "x", id=id))
    assert f"stretto resume {id}" in cli("show", id).stdout
    result = await client.resume(id, job)
    shown = json.loads(cli("show", id, "--json").stdout)
    assert result.model_dump(mode="json").items() <= shown.items()
    steps = [(s["path"], s["resumed"], s["usage"]["input_tokens"]) for s in shown["steps"]]
    assert steps == [("job", False, 12000), ("job/a", True, 4000), ("job/b", False, 8000)]
    assert re.search(r"✓ a .* 5,000 +\$0\.0030 +resumed", cli("show", id).stdout)


async def test_show_counts_a_losers_cost(client, models, cli, eventually, id):
    gate = Gate()
    models.on("*", Say("hi \x1b[2J", until=gate), instructions="I am a.")
    models.on("*", Stall("slow"), instructions="I am b.")
    handle = await client.start(pipeline("job").step(race("r", [a, b])).step(publish), "x", id=id)
    async for event in handle.events():
        if event.type == "text_delta":
            gate.open()
        if event.type == "call_finished" and event.status == "cancelled":
            break
    [approval] = await eventually(handle.approvals)
    await handle.cancel()
    async for event in handle.events():
        last = event
    steps = {s["path"]: s for s in json.loads(cli("show", id, "--json").stdout)["steps"]}
    assert approval.path in steps
    assert steps["job/r/b"]["status"] == "cancelled"
    assert steps["job/r/b"]["usage"]["estimated"]
    assert steps["job/r"]["usage"] == last.result.usage.model_dump()


STEPS = """
from stretto import Agent, pipeline, step

@step(approval=True)
def publish(text: str) -> str:
    return text

writer = Agent("writer", model="openai:gpt-5-mini")
post = pipeline("post").step(writer).step(publish)
crowd = writer.map(concurrency=30)
"""


def test_a_waiting_run_whose_process_died_says_so(write, spawn, cli, models, read_until, id):
    write({"steps.py": STEPS})
    models.on("*", "draft \x1b[2J")
    process = spawn("run", "post", "x", "--id", id)
    read_until(process.stderr, "needs an approval")
    shown = json.loads(cli("show", id, "--json").stdout)
    assert (shown["status"], shown["no_worker"]) == ("waiting", False)
    assert ([s["name"] for s in shown["stages"]], shown["usage"]["output_tokens"]) == (
        ["writer"],
        5,
    )
    process.kill()
    process.wait()
    text = cli("show", id).stdout
    assert "waiting, no worker" in text
    assert f"stretto approve {id} {shown['approvals'][0]['id']}" in text
    assert "\x1b" not in text


async def test_watch_prints_events_and_carries_on_from_a_cursor(client, models, cli, failure, id):
    models.on("*", "line one\nline \x1b[2Jtwo", instructions="I am a.")
    models.on("*", Fail(401), instructions="I am b.")
    await failure(client.run(pipeline("job").step(a).step(b), "x", id=id))
    whole = cli("watch", id, "--json")
    lines = whole.stdout.splitlines()
    assert (whole.returncode, json.loads(lines[-1])["type"]) == (1, "run_finished")
    rest = cli("watch", id, "--json", "--cursor", json.loads(lines[4])["cursor"])
    assert rest.stdout.splitlines() == lines[5:]
    text = cli("watch", id).stdout
    assert "job/a │ line one\n" in text
    assert "job/a │ line \\x1b[2Jtwo\n" in text


def test_an_unknown_run_is_bad_usage(cli):
    shown = cli("show", "no-such-run")
    assert (shown.returncode, shown.stdout) == (2, "")
    assert 'there is no run "no-such-run"' in shown.stderr


@pytest.mark.timeout(60)
def test_the_live_tree_fits_the_terminal_and_shows_text_as_text(write, spawn, models, id):
    write({"steps.py": STEPS, "rows.json": json.dumps([f"row {n}" for n in range(30)])})
    models.on("*", Stall("[red]so\x1b[2J far"))
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (12, 90))
    size = {"TERM": "xterm", "NO_COLOR": "1", "LINES": "12", "COLUMNS": "90"}
    spawn("run", "writer-map", "--input-file", "rows.json", "--id", id, stderr=theirs, env=size)
    os.close(theirs)
    screen = b""
    while not re.search(rb"(?s)\[red\]so.*running.*writer-map", screen):
        screen += os.read(ours, 65536)
    os.close(ours)
    assert b"\x1b[2J" not in screen
    assert b"[red]so\\x1b[2J far" in screen
    assert max(frame.count(b"\n") for frame in screen.split(b"writer-map")) < 12
