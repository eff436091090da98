"""Records the runs that CI replays and resumes: `python tests/recorded/record.py`.

It writes only the files that are missing. A released file stays, as later releases must read it.
Those beside this file are of format 1.
"""

import asyncio
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from temporalio.client import Client

from stretto import RunFailed, StrettoPlugin, connect
from stretto.core.wire.runs import FORMAT
from stretto.project import load_project
from stretto.testing import Fail, Models
from stretto.workers.local_server.server import ensure_server, stop_server
from stretto.workers.worker import make_worker

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from chaos.answers import PROJECT, SHAPES, answer  # noqa: E402

NAME = "recorded"
"""Stands in for the process ids, host names and queues that a history would otherwise hold."""


async def record(home, models):
    steps = load_project(PROJECT).steps
    temporal = await Client.connect(ensure_server(home).address, identity=NAME)
    async with connect(temporal=temporal, blobs=home / "store", task_queue=NAME) as client:
        blobs = client.connection.blobs
        plugin = StrettoPlugin(steps, settings=models.settings, blobs=blobs, dynamic=True)

        async def keep(shape, name, tries=1):
            if not (path := HERE / f"format-{FORMAT}" / f"{name}.stretto").exists():
                path.parent.mkdir(exist_ok=True)
                for _ in range(tries):
                    with suppress(RunFailed):
                        result = await client.run(shape, "x", id=name)
                        assert result.text in SHAPES[shape]("x")
                await client.export(name, path)
                path.chmod(0o644)
                print(path.name)

        # Without a cache there is no sticky queue, whose name has the host's in it.
        async with make_worker(
            client.temporal, plugin, NAME, identity=NAME, max_cached_workflows=0
        ):
            models.on("*", answer).on("down", Fail(529))
            for shape in SHAPES:
                await keep(shape, shape)
            for shape in ("tools", "pipeline"):  # with their functions as local activities
                await keep(shape, f"local-{shape}")
            models.on("c", Fail(401))
            await keep("pipeline", "unfinished-pipeline", tries=2)
            models.on(lambda request: request.tool_results, Fail(401))
            await keep("delegation", "unfinished-delegation")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Models() as scripted:
        try:
            asyncio.run(record(Path(folder), scripted))
        finally:
            stop_server(Path(folder))
