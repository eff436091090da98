"""What a resume keeps and changes, and starting it in place of the earlier run."""

from dataclasses import dataclass
from typing import Any

from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import WorkflowAlreadyStartedError

from stretto.activities.storage.blobs import Blobs
from stretto.client.archive.export_file import Export
from stretto.client.connection import Connection
from stretto.client.handle import Handle
from stretto.client.history.histories import Histories, LiveHistories, records, start_of
from stretto.client.history.journal import write_journal
from stretto.client.history.records import Planned, Started
from stretto.client.launcher import Launcher
from stretto.core.data.errors import DefinitionError, StepError, UsageError, suggest
from stretto.core.data.usage import Budget
from stretto.core.data.values import Value
from stretto.core.steps.step import Step
from stretto.core.wire.calls import LogEntry
from stretto.core.wire.plans import PipelinePlan, Plan, parts
from stretto.core.wire.runs import FORMAT, RunRequest
from stretto.workers.plugin import StrettoPlugin
from stretto.workers.private_queue import is_private


async def carry_on(
    source: Histories,
    blobs: Blobs,
    id: str,
    run_ids: list[str],
    plan: Plan | None,
    from_stage: str | int | None,
) -> RunRequest:
    """The last of `run_ids` is the run to resume. The others count if they had the same job."""
    try:
        last = await start_of(source, id, run_ids[-1])
        request, redo = last.request, dict(last.request.redo)
        if request.parent:
            raise UsageError(f'"{id}" is part of a run. Resume that: {request.parent.root}')
        if from_stage is not None:
            path = await _path_of(str(from_stage), source, id, run_ids[-1], request.name, plan)
            redo[path] = redo.get(path, 0) + 1
        alike = [run for run in run_ids[:-1] if await _same_job(source, id, run, last)]
        journal = await write_journal(source, blobs, id, [*alike, run_ids[-1]])
    except StepError as error:
        raise UsageError(f'run "{id}" can\'t be resumed: {error}') from None
    fields = {"plan": plan, "lineage": last.lineage, "journal": journal, "redo": redo}
    old_keys = request.old_keys or await _began_in_format_1(source, id, run_ids[-1])
    return request.model_copy(
        update={**fields, "stretto": FORMAT, "old_keys": old_keys, "doubt": True}
    )


async def _began_in_format_1(source: Histories, id: str, run_id: str) -> bool:
    async for record in records(source, id, run_id):
        match record:
            case Started(request) | Planned(request) if request.plan or request.stretto == 1:
                return request.stretto == 1
    return False


def same_job(a: RunRequest, b: RunRequest) -> bool:
    return (a.name, a.value.key, a.ad_hoc) == (b.name, b.value.key, b.ad_hoc)


async def _same_job(source: Histories, id: str, run_id: str, last: Started) -> bool:
    try:
        return same_job((await start_of(source, id, run_id)).request, last.request)
    except DefinitionError:
        return False


async def _path_of(
    stage: str, source: Histories, id: str, run_id: str, root: str, plan: Plan | None
) -> str:
    """A pipeline's stage by number or name, or else any step that ran, by name or path."""
    stages: dict[str, int] = {}
    for number, each in enumerate(plan.stages if isinstance(plan, PipelinePlan) else (), 1):
        for name in (getattr(each, "name", None), *(part.name for part in parts(each))):
            stages.setdefault(name or str(number), number)
        stages[str(number)] = number
    paths: dict[str, str] = {}
    current, staged = 0, False
    async for record in records(source, id, run_id):
        match record:
            case LogEntry(type="stage_started", data=data) if record.path == root:
                current = data["index"] + 1
            case LogEntry(type="step_started", path=path):
                paths.setdefault(path, path)
                paths.setdefault(path.removeprefix(f"{root}/"), path)
                paths.setdefault(path.rpartition("/")[2], path)
                if path == root:
                    staged = record.data["kind"] == "pipeline"
                elif staged and plan is None and path.rpartition("/")[0] == root:
                    stages.setdefault(path.rpartition("/")[2], current)
                    stages[str(current)] = current
    if stage in stages:
        return f"{root}/#{stages[stage]}"
    if stage in paths:
        return paths[stage]
    raise UsageError(f'run "{id}" has no stage "{stage}".{suggest(stage, {*stages, *paths})}')


@dataclass(frozen=True)
class Changes:
    """What is not given stays as the earlier run had it."""

    from_stage: str | int | None = None
    model: str | None = None
    budget: Budget | None = None
    values: dict[str, Any] | None = None
    rows: Value | None = None

    def made_to(self, request: RunRequest) -> RunRequest:
        budget = self.budget
        if budget and request.budget:  # raising one cap must not lift the other
            budget = request.budget.model_copy(update=budget.model_dump(exclude_none=True))
        new = {
            "budget": budget,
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
