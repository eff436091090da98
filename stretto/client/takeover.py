"""Starts a run in place of an earlier one, with today's step and on the right queue."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import WorkflowAlreadyStartedError

from stretto.client.archive.export_file import Export
from stretto.client.connection import Connection
from stretto.client.handle import Handle
from stretto.client.history.histories import Histories, LiveHistories, start_of
from stretto.client.launcher import Launcher
from stretto.client.resuming import carry_on
from stretto.core.data.errors import UsageError
from stretto.core.data.usage import Budget
from stretto.core.data.values import Value
from stretto.core.steps.step import Step
from stretto.core.wire.runs import RunRequest
from stretto.workers.plugin import StrettoPlugin
from stretto.workers.private_queue import is_private


@dataclass(frozen=True)
class Changes:
    """What is not given stays as the earlier run had it."""

    from_stage: str | int | None = None
    model: str | None = None
    budget: Budget | None = None
    values: dict[str, Any] | None = None
    rows: Value | None = None

    def made_to(self, request: RunRequest) -> RunRequest:
        new = {
            "budget": self.budget,
            "values": self.values,
            "model": self.model,
            "value": self.rows,
        }
        return request.model_copy(update={field: given for field, given in new.items() if given})


class Takeover:
    def __init__(
        self,
        connection: Connection,
        plugin: StrettoPlugin,
        launcher: Launcher,
        task_queue: str | None,
    ) -> None:
        self._connection = connection
        self._host = plugin.host
        self._launcher = launcher
        self._task_queue = task_queue
        self._source = LiveHistories(connection.temporal)

    async def of_run(
        self, latest: WorkflowExecutionDescription, step: Step[Any, Any] | None, changes: Changes
    ) -> Handle[Any]:
        id, source = latest.id, self._source
        earlier = (await start_of(source, id, latest.run_id)).request
        # A plain client's runs don't carry a journal, so those before them are read too.
        run_ids = [latest.run_id] if earlier.journal else await source.runs_up_to(latest)
        standing = None if is_private(latest.task_queue) else latest.task_queue
        return await self._start(source, id, run_ids, id, step, standing, changes)

    async def of_export(
        self, export: Export, id: str, step: Step[Any, Any] | None, changes: Changes
    ) -> Handle[Any]:
        was, run_ids = export.manifest.id, export.manifest.run_ids
        return await self._start(export, was, run_ids, id, step, None, changes)

    async def _start(
        self,
        source: Histories,
        was: str,
        run_ids: list[str],
        id: str,
        step: Step[Any, Any] | None,
        standing: str | None,
        changes: Changes,
    ) -> Handle[Any]:
        """Starts `id` from the runs of `was`, whose step a worker of `standing` may know."""
        earlier = (await start_of(source, was, run_ids[-1])).request
        if step and step.name != earlier.name:
            raise UsageError(f'run "{was}" is of "{earlier.name}", not of "{step.name}".')
        task_queue, catalog = self._task_queue, self._host.catalog
        if task_queue is None and earlier.ad_hoc is None:
            own = self._host.own_runs.get(id)
            own = own if own and own.name == earlier.name else None
            step = step or catalog.steps.get(earlier.name) or own
        if task_queue is None and step is None:
            task_queue = standing
            if source is not self._source:  # a file's plan has no more rights than a submitted one
                catalog.admit(earlier.plan or catalog.plan_for(earlier.name, earlier.ad_hoc))
        plan = step.plan if step else earlier.plan
        blobs = self._connection.blobs
        request = await carry_on(source, blobs, was, run_ids, plan, changes.from_stage)
        try:
            return await self._launcher.launch(
                id, changes.made_to(request), step, task_queue, again=True
            )
        except WorkflowAlreadyStartedError:  # someone else resumed it just now
            return Handle(self._connection, id, None, step)
