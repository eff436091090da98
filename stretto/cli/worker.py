"""`stretto worker`."""

import asyncio
import signal
from typing import Annotated

from cyclopts import Parameter

from stretto.cli.connecting import load, open_client, standing_queue
from stretto.cli.options import ProjectFolder
from stretto.cli.output import counted, note
from stretto.core.errors import UsageError


async def worker(
    *,
    task_queue: str | None = None,
    metrics: Annotated[str | None, Parameter(metavar="HOST:PORT")] = None,
    project: ProjectFolder = None,
) -> None:
    """Serve the project until stopped. Each step's name is a Temporal workflow type.

    Args:
        task_queue: The queue to serve. Default: the name of the project's folder.
        metrics: Serve Prometheus metrics at this address.
    """
    from stretto.workers.worker import make_worker

    loaded, queue = load(project), task_queue or standing_queue(project)
    if not loaded.steps:
        raise UsageError(
            f"{loaded.settings.folder} has no steps to serve. Name the project with --project."
        )
    stop = asyncio.Event()
    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, stop.set)
    async with (
        open_client(loaded, metrics=metrics) as client,
        make_worker(client.temporal, client.plugin, queue),
    ):
        address = client.temporal.service_client.config.target_host
        note(f'Serving {counted(len(loaded.steps), "step")} on the queue "{queue}" at {address}.')
        await stop.wait()
