import json
import subprocess
import sys
from pathlib import Path

import pytest

from stretto.testing import Stall, Use

pytestmark = pytest.mark.slow


def asking(request):
    if request.tool_results:
        return f"to {request.tool_results[0]}"
    return Use("ask", {"input": "Which card?"}) if request.prompt == "refund" else "hello"


def test_text_answers_an_open_question_also_after_a_restart(write, cli, models, id):
    write({"agents/support.md": "---\nmodel: openai:m\ntools: [ask]\n---\nHelp."})
    models.on("m", asking)
    left = cli("chat", "support", "--conversation", id, input="hi\n\nrefund\n")
    assert (left.stdout, left.returncode) == ("hello\n", 2) and "still waits" in left.stderr
    back = cli("chat", "support", "--conversation", id, input="visa\r\nthanks")
    assert (back.stdout, back.returncode) == ("to visa\nhello\n", 0)
    assert "Which card?" in back.stderr and len(models.requests) == 4

    assert f"delete --conversation {id}" in cli("delete", f"{id}/1").stderr
    erased = cli("delete", "--conversation", id, "--json")
    assert json.loads(erased.stdout)["runs"] == [f"{id}/2", f"{id}/3"]
    assert cli("delete").returncode == 2


@pytest.mark.parametrize("killed", [[], ["--app"]], ids=["worker", "application"])
def test_every_message_is_answered_once_and_in_order_through_a_kill(killed):
    script = Path(__file__).parents[2] / "benchmarks" / "conversations.py"
    small = ["--conversations", "2", "--turns", "6", "--kills", "1", *killed]
    command = [sys.executable, script, "kills", *small]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_a_standing_worker_takes_over_the_turn_that_its_own_waits_for(
    write, spawn, client, models, id
):
    write({"agents/support.md": "---\nmodel: openai:m\n---\nHelp."})
    models.on("m", Stall(), "first", "second")
    private = spawn("run", "support", "one", "--conversation", id)
    await models.wait_for(lambda: models.requests, timeout=60)
    spawn("worker", "--task-queue", id)
    sender = spawn("run", "support", "two", "--conversation", id, "--task-queue", id, "--detach")
    await models.wait_for(lambda: sender.poll() is not None, timeout=60)
    assert (sender.returncode, len(models.requests)) == (0, 1)
    private.kill()
    await models.wait_for(lambda: len(models.requests) == 3, timeout=90)
    assert (await client.handle(f"{id}/2").result()).text == "second"
    assert [text for _, text in models.requests[-1].messages] == ["one", "first", "two"]
