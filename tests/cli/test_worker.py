import asyncio
import json
import subprocess

import pytest
from temporalio.client import Client

from stretto.bundled import DEMO
from stretto.workers.local_server.binary import temporal_binary
from stretto.workers.local_server.server import server_status


@pytest.mark.slow
async def test_temporal_s_own_clients_run_the_review_on_a_worker(
    spawn, client, home, models, id, read_until, eventually
):
    models.on("*", "a review").on("*", "the edited post", instructions="final editor")
    worker = spawn("worker", "--project", DEMO, "--task-queue", id)
    read_until(worker.stderr, id)
    address = server_status(home).address

    execute = [temporal_binary(), "workflow", "execute", "--address", address, "-o", "json"]
    execute += ["--type", "blog-review-pipeline", "--task-queue", id, "--input", '"my post"']
    printed = json.loads(subprocess.check_output(execute))
    assert printed["result"]["output"] == "the edited post"

    plain = await Client.connect(address)
    result = await plain.execute_workflow("blog-review-pipeline", "my post", id=id, task_queue=id)
    assert (result["status"], result["output"]) == ("completed", "the edited post")
    assert len(models.requests) == 10

    async def both_listed():
        return [run.step for run in await client.runs(project=id)] == ["blog-review-pipeline"] * 2

    await eventually(both_listed)
    worker.terminate()
    assert worker.wait() == 0


@pytest.mark.slow
async def test_a_detached_run_waits_for_the_project_s_worker(cli, spawn, client, review, models):
    models.on("draft", "a draft").on("edit", "edited")
    detached = cli("run", "review", "hi", "--detach", "--model", "openai:edit")
    assert detached.returncode == 0
    assert f'No worker serves the queue "{review.name}"' in detached.stderr

    spawn("worker")
    result = await asyncio.wait_for(client.handle(detached.stdout.strip()).result(), 60)
    assert result.output == "edited"
    assert not models.calls("draft")


def test_server_status_names_the_server_of_this_home(cli, home, tmp_path):
    info = server_status(home)
    status = json.loads(cli("server", "status", "--json").stdout)
    assert (status["address"], status["ui"], status["pid"]) == (info.address, info.ui, info.pid)

    none = cli("server", "status", "--json", env={"STRETTO_HOME": str(tmp_path / "unused")})
    assert (none.returncode, json.loads(none.stdout)["pid"]) == (1, None)
