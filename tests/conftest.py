"""A real Temporal server for each test process, and a scripted model server for each test."""

import asyncio
import os
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager

import pytest
from temporalio.worker import Replayer

from stretto import RunFailed, StrettoPlugin, connect
from stretto.testing import Models
from stretto.workers.local_server.server import ensure_server, stop_server
from stretto.workers.worker import make_worker


@pytest.fixture(scope="session", autouse=True)
def no_outside_settings():
    for name in list(os.environ):
        if name.startswith(("TEMPORAL_", "OPENAI_", "ANTHROPIC_", "OTEL_")) or name in (
            "STRETTO_BLOBS",
            "STRETTO_ENCRYPTION_KEY",
        ):
            del os.environ[name]
    os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
    os.environ["STRETTO_ALLOW_OPEN"] = "1"  # matters only on a system without namespaces


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    os.environ["STRETTO_HOME"] = str(folder)
    ensure_server(folder)
    yield folder
    stop_server(folder)


@pytest.fixture
def models():
    with Models() as server:
        yield server


@pytest.fixture
async def client(home, models):
    async with connect(home=home, settings=models.settings) as opened:
        yield opened


@pytest.fixture
def id():
    """A run id that no other test has."""
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def standing_worker(client, models):
    """`async with standing_worker(steps) as queue:`. Options go to Temporal's worker."""

    @asynccontextmanager
    async def serve(steps=(), queue=None, settings=None, **options):
        queue = queue or f"queue-{uuid.uuid4().hex[:12]}"
        plugin = StrettoPlugin(
            steps, settings=settings or models.settings, blobs=client.connection.blobs, dynamic=True
        )
        async with make_worker(client.temporal, plugin, queue, **options):
            yield queue

    return serve


@pytest.fixture
def spawn(home, models, tmp_path):
    """`spawn("run", "x")` starts the command in `tmp_path`. Leftovers are killed afterwards."""
    started = []

    def start(*arguments, cwd=tmp_path, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stretto", *map(str, arguments)],
            cwd=cwd,
            env={**os.environ, **models.env, "STRETTO_HOME": str(home), **(env or {})},
            text=True,
            **pipes | options,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def cli(spawn):
    """`cli("run", "x")` runs the command to its end."""

    def run(*arguments, input="", **options):
        process = spawn(*arguments, **options)
        stdout, stderr = process.communicate(input, timeout=90)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    return run


@pytest.fixture
def failure():
    """`await failure(client.run(...))` gives the partial result of a run that must fail."""

    async def result_of(run):
        with pytest.raises(RunFailed) as raised:
            await run
        return raised.value.result

    return result_of


@pytest.fixture
def history(client):
    """`await history(id)` gives the latest run's events, once they have replayed cleanly."""

    async def replayed(id):
        found = await client.temporal.get_workflow_handle(id).fetch_history()
        plugin = StrettoPlugin(
            client.plugin.host.catalog.steps, blobs=client.connection.blobs, dynamic=True
        )
        await Replayer(workflows=[], plugins=[plugin]).replay_workflow(found)
        return found.events

    return replayed


@pytest.fixture
def eventually():
    """`await eventually(handle.approvals)` gives the first true answer of an async function."""

    async def wait(ask):
        async with asyncio.timeout(30):
            while not (answer := await ask()):
                await asyncio.sleep(0.02)
        return answer

    return wait
