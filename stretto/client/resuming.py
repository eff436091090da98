"""What a resume keeps and changes, and starting it in place of the earlier run."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple, TypedDict

from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import WorkflowAlreadyStartedError

from stretto.client.archive.export_file import Export
from stretto.client.connection import Connection
from stretto.client.handle import Handle
from stretto.client.history.format_1 import has_old_keys, old_sources
from stretto.client.history.histories import Histories, LiveHistories, records, start_of
from stretto.client.history.journal import write_journal
from stretto.client.history.records import Started
from stretto.client.inspecting.forking import forked, inherited
from stretto.client.launcher import Starter
from stretto.client.rehearsing import NoWorker, by_step, rehearsed
from stretto.client.waiting import closed
from stretto.core.data.errors import DefinitionError, StepError, UsageError, listed, suggest
from stretto.core.data.limits import checked_budget, checked_span
from stretto.core.data.results import Result
from stretto.core.data.usage import Budget
from stretto.core.data.values import Value, essence, to_json
from stretto.core.steps.step import Step
from stretto.core.wire.calls import LogEntry
from stretto.core.wire.plans import PipelinePlan, Plan, parts, walk
from stretto.core.wire.reuse import Choices, PlannedStep, Rehearsal
from stretto.core.wire.runs import FORMAT, PRIOR, Conversation, RunRequest
from stretto.workers.private_queue import is_private


class ResumeOptions(TypedDict, total=False):
    """What is left out stays as the earlier run had it."""

    model: str | None
    """Replaces the model of every agent in the run."""
    budget: float | Budget | None
    """The new total, earlier runs included. A cap that it doesn't name stays."""
    within: str | float | timedelta | None
    """When the result is due, such as `"6h"`. Model calls use batch APIs while there is time."""
    context: dict[str, Any] | None
    """JSON values for `Context.values`. They are stored with the run, so hold no secrets."""
    redo: Sequence[str] | None
    """Steps that have acted and changed since, and are to act again."""
    keep: Sequence[str] | None
    """Steps that have acted and changed since, and whose recorded results are to stand."""


@dataclass(frozen=True)
class Changes:
    options: ResumeOptions
    from_stage: str | int | None = None
    rows: Value | None = None

    def __post_init__(self) -> None:
        for unknown in self.options.keys() - ResumeOptions.__annotations__.keys():
            known = ResumeOptions.__annotations__
            raise UsageError(f'there is no option "{unknown}".{suggest(unknown, known)}')

    @property
    def choices(self) -> Choices:
        redo = listed(self.options.get("redo") or (), "`redo`")
        keep = listed(self.options.get("keep") or (), "`keep`")
        for both in set(redo) & set(keep):
            raise UsageError(f'"{both}" can\'t be both redone and kept. Choose one.')
        steps: dict[str, Any] = dict.fromkeys(redo, "redo") | dict.fromkeys(keep, "keep")
        return Choices(steps=steps, new=list(steps))

    def made_to(self, request: RunRequest) -> RunRequest:
        budget, context = checked_budget(self.options.get("budget")), self.options.get("context")
        if budget and request.budget:  # raising one cap must not lift the other
            budget = request.budget.model_copy(update=budget.model_dump(exclude_none=True))
        new = {
            "budget": budget,
            "within": checked_span(self.options.get("within")),
            "values": context and to_json(context),
            "model": self.options.get("model"),
            "value": self.rows,
        }
        return request.model_copy(update={field: given for field, given in new.items() if given})


class Latest(NamedTuple):
    """The latest run under an id, and how it began."""

    run: WorkflowExecutionDescription
    start: Started

    @classmethod
    async def of(cls, connection: Connection, run: WorkflowExecutionDescription) -> Latest:
        return cls(run, await start_of(LiveHistories(connection.temporal), run.id, run.run_id))


@dataclass
class Resume:
    """Carries on the runs of `was`, the last of which is the latest, as a run of `id`."""

    client: Starter
    source: Histories
    was: str
    run_ids: list[str]
    id: str
    last: Started
    step: Step[Any, Any] | None
    changes: Changes
    task_queue: str | None = None

    @classmethod
    async def of(
        cls,
        client: Starter,
        latest: Latest | Export,
        id: str,
        step: Step[Any, Any] | None,
        changes: Changes,
    ) -> Resume:
        """Finds today's step, and who is to run it."""
        live, host, standing = LiveHistories(client.connection.temporal), client.plugin.host, None
        source: Histories = live
        if isinstance(latest, Export):
            source, was, run_ids = latest, latest.manifest.id, latest.manifest.run_ids
            last = await start_of(source, was, run_ids[-1])
        else:
            (run, last), was = latest, latest.run.id
            # A plain client's runs don't carry a journal, so those before them are read too.
            run_ids = [run.run_id] if last.request.journal else await live.runs_up_to(run)
            standing = None if is_private(run.task_queue) else run.task_queue
            if last.request.is_evaluation:
                raise UsageError(f'"{was}" is an evaluation. Use `resume`, or evaluate again.')
        earlier, task_queue = last.request, client.task_queue
        if earlier.parent:
            raise UsageError(f'"{was}" is part of a run. Resume that: {earlier.parent.root}')
        if step and step.name != earlier.name:
            raise UsageError(f'run "{was}" is of "{earlier.name}", not of "{step.name}".')
        if cls is Resume and earlier.value.form == "batch" and changes.rows is None:
            rows = {k: v for k, v in earlier.value.data.items() if k not in ("sample", "sampled")}
            changes = replace(changes, rows=earlier.value.model_copy(update={"data": rows}))
        if task_queue is None and earlier.ad_hoc is None:
            own = host.own_runs.get(id if source is not live else was)
            own = own if own and own.name == earlier.name else None
            step = step or host.catalog.steps.get(earlier.name) or own
        if task_queue is None and step is None:
            task_queue = standing
            if source is not live:  # a file's plan has no more rights than a submitted one
                host.catalog.admit(
                    earlier.plan or host.catalog.plan_for(earlier.name, earlier.ad_hoc)
                )
        return cls(client, source, was, run_ids, id, last, step, changes, task_queue)

    async def start(self) -> Handle[Any]:
        request = await self._request(None)
        try:
            return await self.client.launcher.launch(
                self.id, request, self.step, self.task_queue, again=True
            )
        except WorkflowAlreadyStartedError:  # someone else resumed it just now
            return Handle(self.client.connection, self.id, None, self.step)

    async def is_needless(self) -> bool:
        """Whether the run, which has completed, would only give the same result again."""
        earlier, changes = self.last.request, self.changes
        if changes.made_to(earlier) != earlier or changes.from_stage or changes.choices.steps:
            return False
        with suppress(NoWorker):
            if now := (await self._rehearse()).result:
                now = Result.model_validate(now)
                then = (await closed(self.client.connection, self.id, self.run_ids[-1])).result
                return now.error is None and essence(now) == essence(then)
        return False

    async def plan(self) -> list[PlannedStep]:
        found = await self._rehearse()
        error = found.result and Result.model_validate(found.result).error
        if error and error.kind in ("config", "missing_blob", "blob_store"):
            raise UsageError(f'run "{self.was}" can\'t be resumed: {error.step}: {error.message}')
        return by_step(found)

    async def _rehearse(self) -> Rehearsal:
        request = await self._request(drafts := dict[str, bytes]())
        return await rehearsed(self.client, self.task_queue, self.id, request, drafts)

    async def _request(self, drafts: dict[str, bytes] | None) -> RunRequest:
        source, id, run_id, earlier = self.source, self.was, self.run_ids[-1], self.last.request
        plan, redo = self.step.plan if self.step else earlier.plan, dict(earlier.redo)
        request, choices = self.changes.made_to(earlier), self.changes.choices
        try:
            if (stage := self.changes.from_stage) is not None:
                path = await _path_of(str(stage), source, id, run_id, earlier.name, plan)
                redo[path] = redo.get(path, 0) + 1
            await _check_names(choices, source, id, run_id, plan)
            alike = [
                run for run in self.run_ids[:-1] if await _same_job(source, id, run, self.last)
            ]
            journal = await self._journal([*alike, run_id], drafts)
            old_keys = await has_old_keys(source, id, run_id, earlier)
            sources = earlier.old_sources
            if old_keys and not earlier.old_keys:
                sources = await old_sources(source, id, self.run_ids)
        except StepError as error:
            raise UsageError(f'run "{id}" can\'t be resumed: {error}') from None
        return request.model_copy(
            update={
                "stretto": FORMAT,
                "old_keys": old_keys,
                "old_sources": sources,
                "plan": plan,
                "lineage": self.last.lineage,
                "journal": journal,
                "doubt": True,
                "continued": None,
                "redo": redo,
                "choices": choices,
            }
        )

    async def _journal(self, run_ids: list[str], drafts: dict[str, bytes] | None) -> str:
        blobs = self.client.connection.blobs
        return await write_journal(self.source, blobs, self.was, run_ids, drafts)


class Fork(Resume):
    """A resume under a new id."""

    async def start(self) -> Handle[Any]:
        request, launcher = await self._request(None), self.client.launcher
        blobs = self.client.connection.blobs
        lineage = await forked(
            self.client.plugin, self.was, self.last, has_keys=not self.task_queue
        )
        own: dict[str, Any] = {"lineage": lineage}
        if so_far := request.conversation:  # it sees what came before, but is no turn itself
            journal = json.loads(await blobs.get(request.journal or ""))
            if not (waited := journal.get("decisions", {}).get(PRIOR)) and so_far.waits:
                raise UsageError(f'"{self.was}" never got its turn. Resume it before you fork it.')
            prior = waited["prior"] if waited else so_far.prior
            own["conversation"] = Conversation(prior=prior, named=False)
        try:
            return await launcher.launch(
                self.id, request.model_copy(update=own), self.step, self.task_queue
            )
        except WorkflowAlreadyStartedError:
            raise UsageError(f'run "{self.id}" exists. Resume it, or choose a new id.') from None

    async def _journal(self, run_ids: list[str], drafts: dict[str, bytes] | None) -> str:
        return await inherited(self.client.connection, self.was, run_ids, self.last.lineage)


async def _check_names(
    choices: Choices, source: Histories, id: str, run_id: str, plan: Plan | None
) -> None:
    """A flow's steps, and tools that are given by name, are known only as they run."""
    steps = [step for step, _ in walk(plan)] if plan and choices.steps else []
    if not steps or any(
        s.kind in ("flow", "saved") or getattr(s, "named_tools", ()) for s in steps
    ):
        return
    known = {step.name for step in steps}
    known |= {
        part.name for step in steps for part in getattr(step, "nodes", getattr(step, "tools", ()))
    }
    async for record in records(source, id, run_id):
        if isinstance(record, LogEntry):
            known.add(record.path.rpartition("/")[2])
    for name in choices.steps:
        if "/" not in name and name.partition("#")[0] not in known:
            raise UsageError(f'run "{id}" has no step "{name}".{suggest(name, known - {""})}')


def same_job(a: RunRequest, b: RunRequest) -> bool:
    same = (a.name, a.value.key, a.ad_hoc) == (b.name, b.value.key, b.ad_hoc)
    return same and b.conversation in (None, a.conversation)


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
