"""`stretto worker`."""

from typing import Annotated

from cyclopts import Parameter

from stretto.cli.connecting import load_steps, open_client
from stretto.cli.options import ProjectFolder
from stretto.cli.output import counted, note
from stretto.workers.serve import serve
from stretto.workers.worker import GRACE


async def worker(
    *,
    task_queue: Annotated[str | None, Parameter(metavar="QUEUE")] = None,
    grace: Annotated[float, Parameter(metavar="SECONDS")] = GRACE,
    metrics: Annotated[str | None, Parameter(metavar="HOST:PORT")] = None,
    project: ProjectFolder = None,
) -> None:
    """Serve the project until stopped. Each step's name is a Temporal workflow type.

    Args:
        task_queue: The queue to serve. Default: the project's `name`, or its folder's.
        grace: How long calls in flight may go on after Ctrl-C or SIGTERM.
        metrics: Serve Prometheus metrics at this address.
    """
    loaded = load_steps(project)
    async with (
        open_client(loaded, named=project, metrics=metrics) as client,
        client.launcher.ownership.serving(task_queue) as queue,
    ):
        client.plugin.services.turn_waits = lambda name: client.conversation(name).keep_taking_up()
        address = client.temporal.service_client.config.target_host
        ready = f'Serving {counted(len(loaded.steps), "step")} on the queue "{queue}" at {address}.'
        await serve(
            client.temporal, client.plugin, queue, grace=grace, on_ready=lambda: note(ready)
        )
