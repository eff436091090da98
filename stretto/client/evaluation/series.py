"""All evaluations of a step are one batch. Each variant and sample is one more resume of it."""

import asyncio
import json
import re
import shlex
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypedDict

from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import WorkflowAlreadyStartedError

from stretto.activities.today import Today
from stretto.batch.progress import Progress
from stretto.batch.storing import as_input
from stretto.client.approvals import OnApproval
from stretto.client.evaluation.cases import Given, given_cases, recorded_cases
from stretto.client.evaluation.effects import effects_in
from stretto.client.handle import Handle
from stretto.client.history.following import follow_rows
from stretto.client.history.histories import LiveHistories, start_of
from stretto.client.history.journal import write_journal
from stretto.client.ids import checked_id, id_taken
from stretto.client.launcher import Starter
from stretto.client.liveness import has_worker
from stretto.client.rehearsing import by_step, rehearsed
from stretto.client.resuming import Changes
from stretto.core.data.errors import RunNotFound, UsageError, listed, suggest
from stretto.core.data.failures import RunFailed
from stretto.core.data.plain import Json, digest
from stretto.core.data.usage import Budget
from stretto.core.steps.step import Step, planned
from stretto.core.wire.calls import FORKED, origin_of
from stretto.core.wire.plans import CONCURRENCY, MAX_CONCURRENCY, Plan, TrialPlan, walk
from stretto.core.wire.reuse import Choices, PlannedStep, Rehearsal
from stretto.core.wire.runs import FORMAT, RunRequest
from stretto.core.wire.shards import Batch, Shard, assign_rows, shard_size
from stretto.core.wire.trials import Case, Trial, TrialResult

Attend = Callable[[Handle[Any], str, Progress], Awaitable[object]]
"""Stays with one pass over the cases until it ends, and raises `RunFailed` as `result()` does."""


class SeriesOptions(TypedDict, total=False):
    expect: str | None
    """The column with the right answer, which the step never sees."""
    field: str | None
    runs: Sequence[str] | None
    """Recorded runs of the step, by id, to take as the cases."""
    fresh: bool
    """Draw new answers, which later evaluations then reuse."""
    allow: Sequence[str] | None
    """Steps that may act where they have no recorded result."""
    budget: float | Budget | None
    context: dict[str, Any] | None
    concurrency: int | None
    id: str | None
    """Keeps these evaluations apart from the step's others. They then share no calls."""
    on_approval: OnApproval | None


class Rehearsed(Exception):
    """Ends a dry run where it would begin to spend. Its arguments are the `PlannedStep`s."""


@dataclass
class Series:
    """`resumed` is the request at which this very evaluation stopped."""

    client: Starter
    step: Step[Any, Any]
    given: Given | None
    options: SeriesOptions
    attend: Attend | None = None
    resumed: RunRequest | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        for unknown in self.options.keys() - (known := SeriesOptions.__annotations__).keys():
            raise UsageError(f'there is no option "{unknown}".{suggest(unknown, known)}')
        owner, name = self.client.launcher.ownership.owner, self.step.name[:150]
        project = digest(owner.name or owner.program or owner.folder)[:6]
        self.id = checked_id(self.options.get("id") or f"eval-{name}-{project}")
        self._name, self._lineage = f"eval:{name}", uuid.uuid4().hex
        self._source = LiveHistories(self.client.connection.temporal)
        self._allow = listed(self.options.get("allow") or (), "`allow`")
        self._passes: list[str] = []
        self._fresh = uuid.uuid4().hex * bool(self.options.get("fresh"))
        today = self.client.plugin.services.get(Today)
        code = [each.code for each, _ in walk(self.step.plan) if hasattr(each, "code")]
        depends = [today.subject(self._lineage, f"code:{name}", "").depends for name in code]
        self._stamp = digest(self.step.plan.outline, depends)
        if self.resumed and isinstance(plan := self.resumed.plan, TrialPlan):
            self._fresh, earlier = plan.fresh, self.resumed.choices
            self._allow += earlier.new if earlier.stamp == self._stamp else []  # not after an edit
        self._slots = CONCURRENCY if (given := self.options.get("concurrency")) is None else given
        if not 1 <= self._slots <= MAX_CONCURRENCY:
            raise UsageError(f"the concurrency is {given}. Choose 1 to {MAX_CONCURRENCY:,}.")
        new = Changes(
            {"budget": self.options.get("budget"), "context": self.options.get("context")}
        )
        self._base = new.made_to(self.resumed or RunRequest(stretto=FORMAT, name=self._name))

    def trial(self, step: Plan, label: str, terms: Json, **fields: Any) -> TrialPlan:
        kept = {name: self.options.get(name) for name in ("expect", "field", "concurrency")}
        fields |= {"step": step, "fresh": self._fresh, "terms": terms | {"options": kept}}
        return planned(TrialPlan, "trial", self._name, description=label, **fields)

    async def cases(self, kind: Any = Any) -> list[Case]:
        connection, runs, given = self.client.connection, self.options.get("runs"), self.given
        if self.resumed:
            cases: dict[int, Case] = {}
            for shard in Batch.model_validate(self.resumed.value.data).shards:
                jobs = json.loads(await connection.blobs.get(shard.blob or ""))["jobs"]
                cases |= {index: Case(**case, like=shard.like) for index, _, _, case in jobs}
            return [cases[index] for index in sorted(cases)]
        if (given is None) == (runs is None):
            raise UsageError("give the cases either with --cases FILE or with --runs.")
        if given is None:
            return await recorded_cases(connection, listed(runs, "`runs`"), self.step.name)
        return await given_cases(connection, given, self.step, self.options.get("expect"), kind)

    async def run(self, trials: list[TrialPlan], cases: list[Case]) -> list[list[TrialResult]]:
        """Each trial's sample of each case."""
        if self.dry_run:
            steps = [step for trial in trials for step in await self._rehearse(trial, cases)]
            raise Rehearsed(*by_step(Rehearsal(steps=steps)))
        for trial in trials:
            await self._refuse_effects(trial, cases)
        return [await self._pass(trial, cases) for trial in trials]

    async def _pass(self, trial: TrialPlan, cases: list[Case]) -> list[TrialResult]:
        trial = trial.model_copy(update={"before": [*self._passes]})
        request, client = await self._request(trial, cases, None), self.client
        if request.journal and not (self._passes or self.resumed):  # each has its own budget
            journal = json.loads(await client.connection.blobs.get(request.journal)) | {"spent": {}}
            blob = await client.connection.blobs.put(json.dumps(journal).encode())
            request = request.model_copy(update={"journal": blob})
        try:
            handle = await client.launcher.launch(
                self.id, request, Step(trial), client.task_queue, again=True
            )
        except WorkflowAlreadyStartedError:
            raise self._busy() from None
        self._passes.append(handle.run_id or "")
        rows, progress = dict[int, Json](), Progress(len(cases), len(cases))

        def on_row(row: dict[str, Json]) -> None:
            rows[row["index"]] = row["output"]
            progress.add(row, new=True)

        following = asyncio.create_task(
            follow_rows(self._source, self.id, handle.run_id, self._name, on_row)
        )
        try:
            if self.attend:
                await self.attend(handle, trial.description, progress)
            else:
                await handle.result(on_approval=self.options.get("on_approval"))
            await following
        except RunFailed as failure:
            if failure.error.kind == "changed":
                raise self._unasked([failure.error.step], "What has finished is kept.") from None
            raise
        finally:
            following.cancel()
        return [TrialResult.model_validate(rows[index]) for index in range(len(cases))]

    async def _refuse_effects(self, trial: TrialPlan, cases: list[Case]) -> None:
        """A dry run says which steps would not just give their recorded results."""
        client, leave = self.client, Trial(allow=self._allow)
        async with client.plugin.serving():
            effects = await effects_in(trial, client.plugin.services, self._lineage)
        if not (effects := [path for path in effects if not leave.allows(path)]):
            return
        due = tuple(f"{s.path}/" for s in await self._rehearse(trial, cases) if s.action != "reuse")
        # An agent or a flow that is due may ask for any effect inside it.
        if paths := [path for path in effects if f"{path}/".startswith(due)]:
            raise self._unasked(paths, "Nothing was spent.")

    async def _rehearse(self, trial: TrialPlan, cases: list[Case]) -> list[PlannedStep]:
        """By the paths that the steps have in a run of their own."""
        client, steps = self.client, []
        for above in sorted({case.path for case in cases}):
            some, drafts = [case for case in cases if case.path == above], dict[str, bytes]()
            request = await self._request(trial, some, drafts)
            found = await rehearsed(client, client.task_queue, self.id, request, drafts)
            for step in found.steps:  # one that has not begun is named from the batch down
                path = re.sub(f"^(({re.escape(self._name)}/)+|{re.escape(above)}/)", "", step.path)
                reason = f"{trial.description}: {step.reason}"
                steps.append(PlannedStep(path=path, action=step.action, reason=reason))
        return steps

    async def _request(
        self, trial: TrialPlan, cases: list[Case], drafts: dict[str, bytes] | None
    ) -> RunRequest:
        client, blobs, seating = self.client, self.client.connection.blobs, []
        so_far: dict[str, Any] = {"lineage": self._lineage}
        try:
            latest = await self._source.describe(self.id)
        except RunNotFound:
            pass
        else:
            await client.launcher.ownership.check_id(latest, client.task_queue)
            last = await start_of(self._source, self.id, latest.run_id)
            if last.request.name != self._name:
                raise id_taken(self.id)
            running = latest.status == WorkflowExecutionStatus.RUNNING
            if running and await has_worker(client.connection, latest):
                raise self._busy()
            journal = await write_journal(self._source, blobs, self.id, [latest.run_id], drafts)
            so_far = {"lineage": last.lineage, "journal": journal, "doubt": True}
            seating = json.loads(await blobs.get(last.request.value.data["seating"]))
        jobs = {
            case.id: (index, index + 1, case.id, case.model_dump(exclude_defaults=True))
            for index, case in enumerate(cases)
        }
        for like, alike in groupby(cases, lambda case: case.like):
            if like:  # they get a shard of their own, which starts from the recorded journal
                seating = assign_rows(seating, [case.id for case in alike], len(cases))
        size = shard_size(trial, len(jobs), len(json.dumps(jobs)), self._slots)
        shards = []
        for number, ids in enumerate(seating := assign_rows(seating, jobs, size)):
            own = sorted(jobs[id] for id in ids if id in jobs)
            blob = await blobs.put(json.dumps({"size": len(own), "jobs": own}).encode())
            like = cases[own[0][0]].like if own else {}
            if like:  # runs with equal inputs have equal keys, and must share no receipts
                lineage = origin_of(like["lineage"]) + FORKED + digest(so_far["lineage"], number)
                values = like.get("values", {}) | self._base.values
                like = like | {"lineage": lineage, "values": values}
            shards.append(Shard(size=len(own), blob=blob, like=like))
        stored = await blobs.put(json.dumps(seating).encode())
        value = as_input(Batch(concurrency=self._slots, shards=shards, seating=stored))
        so_far["choices"] = Choices(new=self._allow, stamp=self._stamp)
        return self._base.model_copy(update=so_far | {"plan": trial, "value": value})

    def _busy(self) -> UsageError:
        return UsageError(
            f'another evaluation of "{self.step.name}" is running. Wait for it, or stop it: '
            f"stretto cancel {self.id}"
        )

    def _unasked(self, paths: list[str], kept: str) -> UsageError:
        names, flag = ", ".join(f'"{path}"' for path in paths), "redo" if self.resumed else "allow"
        flags = " ".join(f"--{flag} {shlex.quote(path)}" for path in paths)
        return UsageError(
            f"{names} may act on the world, with no recorded result to give instead. {kept}\n"
            f"  To let it act, add: {flags}\n  If it changes nothing, mark it: read_only=True"
        )
