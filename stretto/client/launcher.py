"""Starts a run's workflow, on a standing worker's queue or on this process's own worker."""

import asyncio
import contextvars
import gc
import logging
import shlex
import time
from contextlib import AsyncExitStack
from datetime import timedelta
from typing import Any, Protocol

from temporalio.common import WorkflowIDReusePolicy
from temporalio.worker import Worker

from stretto.client.connection import Connection
from stretto.client.handle import Handle
from stretto.client.liveness import pollers
from stretto.client.projects import Ownership
from stretto.client.waiting import OwnRun
from stretto.core.steps.step import Step
from stretto.core.wire.payloads import LARGE, pack
from stretto.core.wire.runs import OWNER, PROJECT, RUN_WORKFLOW, STEP, TASK_TIMEOUT, RunRequest
from stretto.core.wire.search import has_search_attributes, searchable
from stretto.workers.home import private_home
from stretto.workers.in_order import recorded
from stretto.workers.plugin import StrettoPlugin
from stretto.workers.private_queue import private_queue
from stretto.workers.storage import enrol
from stretto.workers.worker import GRACE, IDENTITY, make_worker

_PYTHONS_OWN_THRESHOLD = 2000
"""At this, looking for garbage takes up to a third of a worker's CPU time."""

log = logging.getLogger("stretto")


class Launcher:
    def __init__(self, connection: Connection, plugin: StrettoPlugin) -> None:
        self._connection = connection
        self._plugin = plugin
        self.ownership = Ownership(connection, plugin.services.settings)
        self._stack = AsyncExitStack()
        self._own_queue: str | None = None
        self._indexed: bool | None = None
        self._takes_names: dict[str, bool] = {}

    async def launch(
        self,
        id: str,
        request: RunRequest,
        step: Step[Any, Any] | None,
        task_queue: str | None,
        *,
        again: bool = False,
    ) -> Handle[Any]:
        """Raises `WorkflowAlreadyStartedError` if the id is taken or, with `again`, running."""
        blobs, temporal = self._connection.blobs, self._connection.temporal
        if self._indexed is None:
            asked = has_search_attributes(temporal), enrol(blobs, temporal)
            self._indexed, _ = await asyncio.gather(*asked)
        own_runs = self._plugin.host.own_runs
        memo: dict[str, object] = {STEP: request.name}
        if owner := await self.ownership.of_new_run(id, task_queue, again):
            memo[OWNER] = owner.model_dump(exclude_none=True)
        if task_queue is None:
            own_runs.setdefault(id, step)  # the id may turn out to be another step's
            memo[PROJECT] = (owner or self.ownership.owner).folder
        if request.lineage:
            request = request.model_copy(update={"written_for": id})
        named = task_queue is None or await self._knows_names(task_queue)
        policies, project = WorkflowIDReusePolicy, task_queue or self.ownership.owner.queue
        started = await temporal.start_workflow(
            request.name if named else RUN_WORKFLOW,
            pack(request, inline=LARGE),
            id=id,
            task_queue=task_queue or self._own_worker(),
            id_reuse_policy=policies.ALLOW_DUPLICATE if again else policies.REJECT_DUPLICATE,
            task_timeout=timedelta(seconds=TASK_TIMEOUT),
            memo=memo,
            search_attributes=searchable(project, request.name) if self._indexed else None,
            static_summary=None if named else request.name,
            static_details=None if task_queue else _served_by_one_process(id),
            request_eager_start=task_queue is None,
        )
        own, run_id = None, started.result_run_id or ""
        if task_queue is None:
            own_runs[id], own = step, OwnRun(request.lineage or run_id, step)
        typed = None if request.value.form == "batch" else step  # a batch's output is its counts
        return Handle(self._connection, id, run_id, typed, lambda: own_runs.pop(id, None), own)

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def _knows_names(self, task_queue: str) -> bool:
        if task_queue not in self._takes_names:
            if not (workers := await pollers(self._connection, task_queue)):
                return False
            self._takes_names[task_queue] = all(name.startswith(IDENTITY) for name in workers)
        return self._takes_names[task_queue]

    def _own_worker(self) -> str:
        """Started on first use: a client that only looks at runs needs none."""
        if self._own_queue is None:
            queue = self._stack.enter_context(private_queue(private_home(self._connection.home)))
            worker = make_worker(self._connection.temporal, self._plugin, queue)
            if (young := gc.get_threshold()[0]) == _PYTHONS_OWN_THRESHOLD:
                gc.set_threshold(50_000)
                self._stack.callback(gc.set_threshold, young)
            # In a clean context, so that steps don't inherit the caller's variables.
            serving = asyncio.create_task(worker.run(), context=contextvars.Context())
            self._stack.push_async_callback(_stop, worker, serving, self._plugin.services.acting)
            self._own_queue = queue
        return self._own_queue


class Starter(Protocol):
    connection: Connection
    plugin: StrettoPlugin
    launcher: Launcher
    task_queue: str | None


def _served_by_one_process(id: str) -> str:
    """For the web UI, which can show this with no worker."""
    return (
        "Only the process that started this run serves its task queue. Once that has ended, "
        "nothing acts on a reset, a signal, a cancel or a copy.\n\n"
        f"To carry on, also after a reset:\n\n    stretto resume {shlex.quote(id)}\n\n"
        f"To close it:\n\n    stretto cancel {shlex.quote(id)}"
    )


async def _stop(worker: Worker, serving: asyncio.Task[None], acting: set[object]) -> None:
    await recorded(lambda close: close.queue == worker.task_queue)
    await worker.shutdown()
    await serving
    if acting:  # an exit would kill them half-way, and a resume would have to call them again
        log.warning("waiting up to %g s for functions that still run: %d", GRACE, len(acting))
    until = time.monotonic() + GRACE
    while acting and time.monotonic() < until:
        await asyncio.sleep(0.02)
