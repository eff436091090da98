"""Runs the workflows of an entrant on a worker in this process."""

import os
import uuid
from datetime import timedelta
from typing import Any

from protocol import JOBS, Job, take_orders
from temporalio.client import Client
from temporalio.worker import Worker


async def serve(
    workflows: list[Any], plugins: list[Any], *, eager: bool = False, **options: Any
) -> None:
    """`workflows` are in the order of `JOBS`."""
    client = await Client.connect(os.environ["BENCH_TEMPORAL"], plugins=plugins)
    queue = uuid.uuid4().hex
    eager = eager or bool(os.environ.get("BENCH_EAGER"))

    def job(workflow: Any) -> Job:
        return lambda text: client.execute_workflow(
            workflow.run,
            text,
            id=text,
            task_queue=queue,
            request_eager_start=eager,
            task_timeout=timedelta(minutes=1),
        )

    # With the SDK's 100 slots, the fan-out would measure only that default.
    options = {"max_concurrent_activities": 2000, **options}
    # A peer can take over 2 s to start 500 agents, which outside debug mode counts as a deadlock.
    options["debug_mode"] = bool(plugins)
    async with Worker(client, task_queue=queue, workflows=workflows, **options):
        await take_orders(dict(zip(JOBS, map(job, workflows), strict=True)))
