"""Stretto's own worker, tuned for many slow calls and short workflow tasks."""

import os
import socket
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.workflow import NondeterminismError

from stretto.core.wire.runs import TASK_TIMEOUT
from stretto.workers.early_results import ClosingRunner, give_results_early
from stretto.workers.plugin import StrettoPlugin
from stretto.workers.private_queue import is_private
from stretto.workers.workflow_threads import WorkflowThreads

GRACE = 25.0
"""Seconds for calls to end when their worker stops. Kubernetes sends SIGKILL after 30."""
IDENTITY = "stretto:"
"""Starts the identity of workers that take each step's name as a workflow type."""


def make_worker(client: Client, plugin: StrettoPlugin, task_queue: str, **options: Any) -> Worker:
    """`options` go to Temporal's `Worker`."""
    tuned: dict[str, Any] = {
        "identity": f"{IDENTITY}{os.getpid()}@{socket.gethostname()}",
        "build_id": "stretto",  # the default hashes every loaded module
        # The SDK applies a dynamic workflow's own list to every failure but this one.
        "workflow_failure_exception_types": [NondeterminismError],
        "workflow_task_executor": WorkflowThreads(
            client.data_converter, final=is_private(task_queue)
        ),
        "max_concurrent_activities": 2000,
        "max_eager_activity_reservations_per_workflow_task": 500,
        # A dead worker's runs wait this long before another may take them.
        "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1),
        "max_heartbeat_throttle_interval": timedelta(milliseconds=200),
    }
    if is_private(task_queue):
        tuned["unsandboxed_workflow_runner"] = ClosingRunner()
    worker = Worker(client, task_queue=task_queue, plugins=[plugin], **tuned | options)
    if worker._workflow_worker and not options.get("debug_mode"):
        # After its own 2 s the SDK interrupts the thread anywhere, also one that is only short
        # of CPU. `WorkflowThreads` tells a blocked flow sooner than that.
        worker._workflow_worker._deadlock_timeout_seconds = 2 * TASK_TIMEOUT
    if is_private(task_queue):
        give_results_early(worker)
    return worker
