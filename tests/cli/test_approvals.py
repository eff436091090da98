import asyncio
import json
import os
import pty
import shlex
import signal

import pytest

from stretto import Agent, File, Input, race, step
from stretto.testing import Gate, Say, Stall, Use

GATED = {
    "steps.py": """
        from stretto import step

        @step(approval=True)
        def publish(text: str) -> str:
            return f"published {text}"
    """,
    "agents/boss.md": "---\nmodel: openai:boss\ntools: [publish]\n---\nPublish.",
}


def test_a_piped_run_says_how_to_approve_and_another_process_does(
    cli, spawn, write, id, read_until
):
    process = spawn("run", "publish", "news", "--id", id, cwd=write(GATED))
    advice = read_until(process.stderr, "stretto approve").partition(": stretto ")[2]
    [request] = json.loads(cli("approvals", id, "--json").stdout)
    assert (request["path"], request["input"]) == ("publish", "news")
    assert shlex.split(advice) == ["approve", id, request["id"]]

    assert cli(*shlex.split(advice)).returncode == 0
    assert process.communicate()[0] == "published news\n"


def test_a_terminal_asks_and_shows_a_model_s_escapes_as_text(spawn, write, models):
    hostile = "\x1b]0;owned\x07\x9b2J[red]"
    uses = [Use("publish", {"text": text}) for text in (hostile, "b", "c")]
    models.on("boss", *uses, f"done {hostile}")
    ours, theirs = pty.openpty()
    process = spawn(
        *("run", "boss", "go"),
        cwd=write(GATED),
        start_new_session=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    os.close(theirs)
    screen = b""
    for count, answer in enumerate([b"what?\n", b"n too rude\n", b"a\n"], 1):
        while screen.count(b"Approve?") < count:
            screen += os.read(ours, 4096)
        os.write(ours, answer)
    while b"done \\x1b" not in screen:
        screen += os.read(ours, 4096)
    assert process.wait() == 0
    os.close(ours)

    assert b"\x1b]0;" not in screen
    assert "\x9b".encode() not in screen
    denied, *published = (request.tool_results[0] for request in models.requests[1:])
    assert "too rude" in denied
    assert published == ["published b", "published c"]


def test_enter_opens_a_prompt_for_a_message_and_other_lines_are_left_for_the_shell(
    spawn, write, models, id
):
    gate = Gate()
    models.on("boss", Say("first", until=gate), Use("publish", {"text": "a"}), "all done")
    ours, theirs = pty.openpty()
    process = spawn(
        *("run", "boss", "go", "--id", id),
        cwd=write(GATED),
        start_new_session=True,
        env={"TERM": "xterm"},
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    screen = b""

    def after(prompt, typed=b""):
        nonlocal screen
        while prompt not in screen:
            screen += os.read(ours, 4096)
        os.write(ours, typed)

    after(b"Press Enter", b"\n")
    after(b"Message (", "Publish é.\n".encode())
    after(b"Sent.")
    gate.open()
    after(b"Approve?", b"y\nls\n")
    after(f"run {id} completed".encode())
    assert process.wait() == 0
    assert os.read(theirs, 100) == b"ls\n"
    os.close(ours)
    os.close(theirs)
    said = [text for role, text in models.requests[-1].messages if role == "user"]
    assert said == ["go", "Publish é."]


def test_messages_start_below_an_open_question(spawn, write):
    ours, theirs = pty.openpty()
    process = spawn(
        *("run", "publish", "news"),
        cwd=write(GATED),
        start_new_session=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    os.close(theirs)
    screen = b""
    while b"Approve?" not in screen:
        screen += os.read(ours, 4096)
    process.send_signal(signal.SIGINT)
    while b"To carry on" not in screen:
        screen += os.read(ours, 4096)
    assert process.wait() == 1
    os.close(ours)
    assert b"optional reason: \r\nCancelling" in screen


async def test_a_denial_carries_its_reason(cli, client, failure, eventually):
    handle = await client.start(step(name="gated", approval=True)(lambda text: text), "x")
    [request] = await eventually(handle.approvals)
    assert cli("deny", handle.id, request.id, "--reason", "not today").returncode == 0
    assert "not today" in (await failure(handle.result())).error.message


@pytest.mark.slow
async def test_cancel_stops_a_candidate_by_its_name_and_then_the_run(spawn, client, models):
    async def cancel(*flags):
        process = spawn("cancel", handle.id, *flags)
        await models.wait_for(lambda: process.poll() is not None, timeout=60)
        return process.returncode, process.stderr.read()

    models.on("a", Stall()).on("b", Say("late", until=Gate()))
    handle = await client.start(race("quick", [Agent(n, model=f"openai:{n}") for n in "ab"]), "x")
    await models.wait_for(lambda: len(models.requests) == 2)

    status, said = await cancel("--race", "quik")
    assert status == 2
    assert 'Did you mean "quick"?' in said

    assert (await cancel("--race", "quick", "--candidate", "a"))[0] == 0
    await models.wait_for(lambda: models.calls("a")[0].disconnected)
    assert await handle.status() == "running"

    assert (await cancel())[0] == 0
    assert await handle.status() == "cancelled"


def test_a_terminal_takes_an_edit_and_asks_again_after_a_wrong_answer(spawn, write):
    stages = "  - publish\n  - ask: copies\n    output: {type: integer}\n"
    ours, theirs = pty.openpty()
    process = spawn(
        *("run", "post", "news"),
        cwd=write(GATED | {"workflows/post.md": f"---\nstages:\n{stages}---\n"}),
        start_new_session=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    os.close(theirs)
    screen = b""
    for prompt, count, answer in [
        (b"Approve?", 1, b"e {\n"),
        (b"Approve?", 2, b'e "olds"\n'),
        (b"Answer (", 1, b"many\n"),
        (b"Answer (", 2, b"12\n"),
        (b"\n12\r\n", 1, b""),
    ]:
        while screen.count(prompt) < count:
            screen += os.read(ours, 4096)
        os.write(ours, answer)
    assert process.wait() == 0
    os.close(ours)
    assert b'post/copies asks: "published olds"' in screen
    assert b"not valid JSON" in screen
    assert b"is not of type 'integer'" in screen


async def test_a_request_lists_its_files_and_takes_another_input(cli, client, eventually):
    gated = step(name="gated", approval=True)(lambda text: text)
    handle = await client.start(gated, Input("x", files=[File.from_text("pay.csv", "a,b")]))
    [request] = await eventually(handle.approvals)
    assert "pay.csv (3 bytes)" in cli("approvals", handle.id).stdout
    edited = await asyncio.to_thread(cli, "approve", handle.id, request.id, "--input", '"y"')
    assert edited.returncode == 0
    assert (await handle.result()).output == "y"
