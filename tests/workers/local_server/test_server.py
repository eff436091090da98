import asyncio
import fcntl
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from datetime import datetime, timedelta

import httpx
import psutil
import pytest
from temporalio import activity, workflow
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client
from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from stretto.core.data.errors import ServerError
from stretto.workers.home import private_home
from stretto.workers.local_server.access import tightest_access
from stretto.workers.local_server.binary import temporal_binary
from stretto.workers.local_server.command import DYNAMIC_CONFIG
from stretto.workers.local_server.server import ensure_server, server_status, stop_server

START = """
import pathlib, sys
from stretto.workers.local_server.server import ensure_server
print(ensure_server(pathlib.Path(sys.argv[1])).pid)
"""


def starter(home, **env):
    return subprocess.Popen(
        [sys.executable, "-P", "-c", START, home],
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def servers_in(home):
    """The sessions of the processes that work in `home`. Each server is one."""
    found = set()
    for process in psutil.process_iter(["cwd"]):
        if process.info["cwd"] == str(home):
            with suppress(ProcessLookupError):
                found.add(os.getsid(process.pid))
    return found


def temporal_of(info):
    return next(p for p in psutil.Process(info.pid).children() if "start-dev" in p.cmdline())


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "home"
    yield folder
    stop_server(folder)


@pytest.fixture(scope="module")
def contested(tmp_path_factory):
    """A home that three commands started at once, and what each printed, by pid."""
    folder = tmp_path_factory.mktemp("server") / "a home, with #odd %20 $letters?"
    env = {"OPENAI_API_KEY": "secret", "TEMPORAL_NAMESPACE": "another"}
    starters = [starter(folder, **env) for _ in range(3)]
    try:
        # This would never return if the server held one of their pipes.
        yield folder, {process.pid: process.communicate(timeout=90) for process in starters}
    finally:
        stop_server(folder)


@pytest.fixture
def running(contested):
    return server_status(contested[0])


@activity.defn
async def echo(number: int) -> int:
    return number


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, width: int) -> int:
        timeout = timedelta(seconds=60)
        calls = [
            workflow.execute_activity(echo, number, start_to_close_timeout=timeout)
            for number in range(width)
        ]
        return sum(await asyncio.gather(*calls))


def worker(client, echo=echo):
    return Worker(
        client,
        task_queue="server-test",
        workflows=[FanOut],
        activities=[echo],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_activities=500,
    )


def test_commands_that_start_at_once_share_one_server(contested, running):
    _, outputs = contested
    assert [out for out, _ in outputs.values()] == [f"{running.pid}\n"] * 3
    (notice,) = "".join(err for _, err in outputs.values()).splitlines()
    assert running.ui in notice


def test_ctrl_c_in_the_starting_terminal_cannot_reach_the_server(contested, running):
    _, outputs = contested
    assert os.getsid(running.pid) not in outputs  # each command led a session of its own


def test_a_running_server_is_reused_in_silence(contested, running, capsys):
    assert ensure_server(contested[0]) == running
    assert capsys.readouterr() == ("", "")


def test_the_database_is_in_the_home_whatever_its_name(contested):
    folder, _ = contested
    assert list(folder.parent.iterdir()) == [folder]
    assert (folder / "temporal/temporal.db-wal").exists()


def test_every_port_is_on_loopback(running):
    sockets = psutil.Process(running.pid).net_connections()
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_the_server_gets_no_keys_or_temporal_settings(running):
    for process in (psutil.Process(running.pid), temporal_of(running)):
        assert not {"OPENAI_API_KEY", "TEMPORAL_NAMESPACE"} & set(process.environ())


def test_the_web_ui_is_served(running):
    assert "<html" in httpx.get(running.ui, trust_env=False).text


@pytest.mark.slow
def test_every_tuned_key_is_one_that_temporal_knows():
    # The server ignores unknown keys without a word.
    program = temporal_binary().read_bytes()
    assert [key for key in DYNAMIC_CONFIG if key.encode() not in program] == []


async def test_an_id_can_be_run_again_at_once_and_found_by_its_attributes(running):
    client = await Client.connect(running.address)
    names = ["StrettoProject", "StrettoStep", "StrettoState"]
    attributes = TypedSearchAttributes(
        [SearchAttributePair(SearchAttributeKey.for_keyword(name), "x") for name in names]
    )
    async with worker(client):
        for _ in range(10):
            await client.execute_workflow(
                FanOut.run, 1, id="again", task_queue="server-test", search_attributes=attributes
            )
    query = " AND ".join(f"{name} = 'x'" for name in names)
    while (await client.count_workflows(query)).count < 10:
        await asyncio.sleep(0.02)


@pytest.mark.slow
async def test_500_activities_in_flight_fail_no_workflow_task(running):
    client = await Client.connect(running.address)
    async with worker(client):
        handle = await client.start_workflow(FanOut.run, 500, id="wide", task_queue="server-test")
        assert await handle.result() == sum(range(500))
    kinds = {event.event_type for event in (await handle.fetch_history()).events}
    assert EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED not in kinds


@pytest.mark.slow
async def test_the_very_first_run_survives_a_kill_and_is_kept_for_a_year(home):
    first = ensure_server(home)
    client = await Client.connect(first.address)
    handle = await client.start_workflow("any", id="first", task_queue="nobody")
    await handle.terminate()

    os.kill(first.pid, signal.SIGKILL)
    second = ensure_server(home)

    assert (second.address, second.ui) == (first.address, first.ui)
    assert second.pid != first.pid
    assert (await handle.describe()).status.name == "TERMINATED"
    config = httpx.get(f"{second.ui}/api/v1/namespaces/default", trust_env=False).json()["config"]
    assert config["workflowExecutionRetentionTtl"] == f"{365 * 86400}s"
    with closing(sqlite3.connect(home / "temporal/temporal.db")) as database:
        timers = database.execute("SELECT visibility_timestamp FROM timer_tasks").fetchall()
    days = [(datetime.fromisoformat(at[:19]) - datetime.now()).days for (at,) in timers]
    assert any(363 <= day <= 366 for day in days)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["gate", "temporal"])
async def test_the_gate_and_temporal_end_together(home, victim, eventually):
    first = ensure_server(home)
    os.kill(first.pid if victim == "gate" else temporal_of(first).pid, signal.SIGKILL)

    async def nothing_is_left():
        return not servers_in(home) and server_status(home) is None

    await eventually(nothing_is_left)
    assert ensure_server(home).address == first.address


def start_without_a_gate(home):
    """Starts a server as releases before the gate did."""
    before = ensure_server(home)
    stop_server(home)
    (home / "server.access").unlink()
    grpc, ui = (address.rpartition(":")[2] for address in (before.address, before.ui))
    flags = [f"--port={grpc}", f"--ui-port={ui}", "--db-filename=temporal/temporal.db"]
    with (home / "server.pid").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(
            [
                "sh",
                "-c",
                '"$@" >&2 & echo $!',
                "sh",
                temporal_binary(),
                "server",
                "start-dev",
                "--ip=127.0.0.1",
                *flags,
            ],
            stdout=lock,
            stderr=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],
            cwd=home,
            env={"HOME": str(home), "TEMPORAL_VERSION_CHECK_DISABLED": "1"},
            start_new_session=True,
        )
    record = json.loads((home / "server.json").read_text())
    # Those releases replace a server whose record has any other field.
    assert set(record) == {"address", "namespace", "ui", "pid"}
    record["pid"] = int((home / "server.pid").read_text())
    (home / "server.json").write_text(json.dumps(record))
    return server_status(home)


@pytest.mark.slow
async def test_an_earlier_releases_server_is_replaced_once_no_call_is_in_progress(
    home, capsys, eventually
):
    old = start_without_a_gate(home)
    assert old.access == "open"
    began, finish = asyncio.Event(), asyncio.Event()

    @activity.defn(name="echo")
    async def slow_echo(number: int) -> int:
        began.set()
        await finish.wait()
        return 7

    async def connected():
        with suppress(RuntimeError, httpx.HTTPError):
            httpx.get(old.ui, trust_env=False)
            return await Client.connect(old.address)

    client = await eventually(connected)
    waiting = await client.start_workflow("any", id="waiting", task_queue="nobody")
    async with worker(client, slow_echo):
        busy = await client.start_workflow(FanOut.run, 1, id="a/b", task_queue="server-test")
        await began.wait()

        async def listed():
            return (await client.count_workflows()).count == 2

        await eventually(listed)
        assert ensure_server(home) == old
        assert "open to every account" in capsys.readouterr().err
        finish.set()
        assert await busy.result() == 7

    new = ensure_server(home)

    assert (new.address, new.ui) == (old.address, old.ui)
    assert servers_in(home) == {os.getsid(new.pid)} and new.pid != old.pid
    assert new.access == tightest_access(home)
    assert await busy.result() == 7
    assert (await waiting.describe()).status.name == "RUNNING"


@pytest.mark.slow
def test_homes_run_side_by_side_and_give_up_a_port_that_was_taken(home, running):
    first = ensure_server(home)
    assert first.address != running.address
    assert stop_server(home)
    assert server_status(home) is None
    assert not stop_server(home)

    with socket.create_server(("127.0.0.1", int(first.address.split(":")[1]))):
        second = ensure_server(home)
    assert second.address != first.address
    assert second.ui == first.ui


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_start_leaves_a_home_that_works(home, how):
    process = starter(home)
    while not any(home.glob("*/temporal.db")):
        assert process.poll() is None
    os.killpg(process.pid, how)
    process.communicate()

    info = ensure_server(home)

    assert servers_in(home) == {os.getsid(info.pid)}


@pytest.mark.slow
def test_a_home_whose_record_was_damaged_ends_up_with_one_server(home):
    first = ensure_server(home)
    (home / "server.json").write_text("")
    second = ensure_server(home)
    assert second.pid != first.pid
    assert servers_in(home) == {os.getsid(second.pid)}


def test_a_reused_pid_is_neither_believed_nor_killed(home, models):
    home.mkdir()
    address = models.url.removeprefix("http://")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as bystander:
        record = {"address": address, "namespace": "default", "ui": "", "pid": bystander.pid}
        (home / "server.json").write_text(json.dumps(record))
        (home / "server.pid").write_text(f"{bystander.pid}\n")
        assert server_status(home) is None
        assert not stop_server(home)
        assert bystander.poll() is None


def test_asking_about_an_unused_home_creates_nothing(home):
    assert server_status(home) is None
    assert not stop_server(home)
    assert not home.exists()


def test_a_failed_start_shows_the_log_and_keeps_the_database(home):
    (home / "temporal").mkdir(parents=True)
    (home / "server.json").write_text('{"addr')
    (home / "temporal/temporal.db").write_text("not a database " * 100)
    with pytest.raises(ServerError, match=r"(?s)server\.log.*not a database.*STRETTO_HOME"):
        ensure_server(home)
    assert (home / "temporal/temporal.db").read_text() == "not a database " * 100
    assert server_status(home) is None


def test_a_home_is_closed_to_other_users(tmp_path):
    (tmp_path / "old").mkdir(mode=0o755)
    for name in ("old", "new/nested"):
        assert private_home(tmp_path / name).stat().st_mode & 0o777 == 0o700


def test_a_file_or_a_shared_folder_is_refused_as_a_home(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o1777)
    for name in ("file", "shared"):
        with pytest.raises(ServerError, match="Set STRETTO_HOME"):
            private_home(tmp_path / name)
    assert (tmp_path / "shared").stat().st_mode & 0o777 == 0o777


def test_a_failed_install_says_what_to_do(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name in ("PATH", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "file"))
    with pytest.raises(ServerError, match="put the `temporal` command on PATH"):
        temporal_binary()
