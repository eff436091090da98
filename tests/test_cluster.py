"""Workers as processes: stopping them, killing them, and the stores and settings they share."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stretto import Agent, DefinitionError, File, RunFailed, ServerError, StepError, connect, step
from stretto.testing import Gate, Say, Stall, Use
from stretto.workers.local_server.server import server_status

TESTS = Path(__file__).parent
PROJECT = TESTS / "chaos" / "project"


@step
def echo(text: str) -> str:
    return text


user = Agent("user", model="openai:user", tools=[echo])


@pytest.fixture
def worker(spawn, id):
    def start(*options):
        process = spawn("worker", "--project", PROJECT, "--task-queue", id, *options)
        assert "Serving" in process.stderr.readline()
        return process

    return start


@pytest.fixture
async def remote(home, id):
    async with connect(home=home, task_queue=id) as client:
        yield client


@pytest.mark.slow
async def test_a_stopping_worker_finishes_its_calls_and_takes_no_more(worker, remote, models):
    gate = Gate()
    models.on("a", Say("(((", until=gate))
    first = worker()
    handle = await remote.start("a", "early")
    await models.wait_for(lambda: models.requests)
    first.terminate()
    assert "stopping" in first.stderr.readline()
    first.send_signal(signal.SIGSTOP)  # so that a poll may still be open
    await remote.start("a", "late")
    first.send_signal(signal.SIGCONT)
    gate.open()
    assert await asyncio.to_thread(first.wait, 20) == 0
    assert [(call.prompt, call.finished) for call in models.requests] == [("early", True)]
    worker()
    assert (await handle.result()).text == "((("
    assert [call.prompt for call in models.requests].count("early") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("grace", "signals"), [(0.2, 1), (600, 2)])
async def test_the_grace_or_a_second_signal_hands_calls_on(worker, remote, models, grace, signals):
    models.on("a", Stall(), "second")
    first = worker("--grace", grace)
    handle = await remote.start("a", "x")
    await models.wait_for(lambda: models.requests)
    first.send_signal(signal.SIGINT)
    assert "stopping" in first.stderr.readline()
    if signals == 2:
        first.terminate()
    assert await asyncio.to_thread(first.wait, 20) == 0
    assert "Traceback" not in first.stderr.read()
    worker()
    assert (await handle.result()).text == "second"


async def test_a_shared_folder_passes_on_its_permissions(home, models, tmp_path):
    models.on("user", Use("echo", {"text": "x"}), "done", Use("echo", {"text": "x"}), "done")
    shared, own = tmp_path / "shared store", tmp_path / "own"
    shared.mkdir()
    shared.chmod(0o770)
    for location in (shared.as_uri(), own):
        async with connect(home=home, settings=models.settings, blobs=location) as client:
            await client.run(user, "go")
    assert {path.stat().st_mode & 0o777 for path in shared.rglob("*")} == {0o770, 0o660}
    assert {path.stat().st_mode & 0o777 for path in own.rglob("*")} == {0o700, 0o600}


async def test_an_answer_outlasts_an_outage_of_the_store(home, models, tmp_path, caplog):
    store, gate = tmp_path / "store", Gate()
    models.on("user", [Use("echo", {"text": "x"}), Say(until=gate)], "done")
    async with connect(home=home, settings=models.settings, blobs=store) as client:
        handle = await client.start(user, "go")
        await models.wait_for(lambda: models.requests)
        store.rename(tmp_path / "away")
        store.symlink_to(store)  # every use of it now fails
        gate.open()
        await models.wait_for(lambda: "can't be used" in caplog.text)
        store.unlink()
        assert (await handle.result()).text == "done"
    assert len(models.requests) == 2


async def test_an_outage_that_outlasts_the_workers_patience_fails_the_run(home, models, tmp_path):
    store, gate = tmp_path / "store", Gate()
    models.on("user", [Use("echo", {"text": "x"}), Say(until=gate)])
    async with connect(home=home, settings=models.settings, blobs=store) as client:
        handle = await client.start(user, "go")
        await models.wait_for(lambda: models.requests)
        client.connection.blobs.patience = 0.1
        store.rename(tmp_path / "away")
        store.symlink_to(store)
        gate.open()
        with pytest.raises(RunFailed, match=f"blob store at {store} can't be used") as failure:
            await handle.result()
    assert failure.value.error.kind == "blob_store"


async def test_a_store_that_is_a_file_is_refused_before_any_call(home, models, tmp_path):
    (tmp_path / "file").touch()
    async with connect(home=home) as sound:
        stored = await sound.connection.blobs.put_file(File.from_text("a.txt", "still readable"))
    async with connect(home=home, settings=models.settings, blobs=tmp_path / "file") as client:
        with pytest.raises(StepError, match="STRETTO_BLOBS"):
            await client.run(user, "go")
    assert stored.read_text() == "still readable"


@pytest.mark.parametrize(
    "url", ["s3://id:hunter2@bucket/x", "s3://id:a/hunter2@bucket", "az://box/x?sig=hunter2"]
)
async def test_credentials_in_a_stores_url_are_refused_unrepeated(home, url):
    with pytest.raises(DefinitionError, match="credentials") as refusal:
        async with connect(home=home, blobs=url):
            pass
    assert "hunter2" not in str(refusal.value)


async def test_an_unknown_namespace_is_named(home, models, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", server_status(home).address)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nowhere")
    async with connect(settings=models.settings) as client:
        with pytest.raises(ServerError, match=r'"nowhere".*TEMPORAL_NAMESPACE'):
            await client.run(user, "go")


@pytest.mark.slow
def test_the_commands_export_replay_and_delete(cli, models, id, tmp_path):
    models.on("*", "said")
    assert cli("run", "flow", "x", "--id", id, "--project", PROJECT).returncode == 0
    file = cli("export", id).stdout.strip()
    assert cli("delete", id).stdout.startswith("Deleted 1 run")
    nowhere = {"STRETTO_HOME": str(tmp_path / "unused")}
    assert cli("replay", file, "--project", PROJECT, env=nowhere).returncode == 0
    assert not (tmp_path / "unused").exists()
    edited = (PROJECT / "steps.py").read_text().replace("b.run(text)", "c.run(text)")
    (tmp_path / "steps.py").write_text(edited)
    diverged = cli("replay", file)
    assert diverged.returncode == 1
    assert "diverges at flow/fan/b" in diverged.stderr
    assert cli("resume", file, "--project", PROJECT).stdout == "said\n"
    assert len(models.requests) == 4
    assert "not an age" in cli("prune", "--older-than", "30").stderr
    assert cli("prune", "--older-than", "30d").stdout.startswith("Deleted 0 runs")


def chaos(options):
    command = [sys.executable, "-P", "-m", "chaos", *options.split()]
    env = os.environ | {"PYTHONPATH": str(TESTS)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_every_shape_comes_through_kills_and_faults():
    report = chaos(
        "--runs 66 --seconds 20 --workers 2 --worker-kills 3 --server-kills 1 "
        "--task-failures 0.05 --instant 5"
    )
    assert (report["worker_kills"], report["server_kills"]) == (3, 1)
    assert len(report["faults"]) > 4
    assert report["runs_in_apps"] == 22
    assert min(report["effects"], report["approvals"], report["failed_tasks"]) > 0


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_each_call_is_paid_once_while_the_server_is_down_for_15_seconds():
    report = chaos(
        "--runs 22 --seconds 3 --latency 3 --fault-rate 0 "
        "--workers 1 --apps 0 --task-failures 0 --worker-kills 0 --server-kills 1 --outage 15"
    )
    assert report["finished_in_outages"] > 0
    assert report["repeated"] == report["repeated_at_a_kill"] == []


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_runs_of_a_killed_worker_go_on_with_the_other():
    report = chaos(
        "--runs 33 --seconds 4 --latency 2 --fault-rate 0 "
        "--workers 2 --apps 0 --task-failures 0 --worker-kills 1 --blind 0 --no-restart "
        "--server-kills 0 --instant 5"
    )
    assert report["calls_taken_over"] > 0
    assert report["resumed_after"] == {}
