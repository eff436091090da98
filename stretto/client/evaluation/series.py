"""All evaluations of a step are one batch. Each variant and sample is one more resume of it."""

import asyncio
import json
import shlex
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import WorkflowAlreadyStartedError

from stretto.activities.today import Today
from stretto.batch.progress import Progress
from stretto.batch.storing import as_input, stored_jobs
from stretto.client.approvals import OnApproval
from stretto.client.evaluation.cases import Given, Group, given_cases, recorded_cases
from stretto.client.evaluation.effects import Effects, effects_in
from stretto.client.handle import Handle
from stretto.client.history.following import follow_rows
from stretto.client.history.histories import LiveHistories, start_of
from stretto.client.history.journal import write_journal
from stretto.client.ids import checked_id, id_taken
from stretto.client.liveness import has_worker
from stretto.client.rehearsing import by_step, rehearse_there
from stretto.client.resuming import Starter
from stretto.core.data.errors import RunNotFound, UsageError, listed, suggest
from stretto.core.data.failures import RunFailed
from stretto.core.data.limits import checked_budget
from stretto.core.data.plain import Json, digest
from stretto.core.data.usage import Budget
from stretto.core.data.values import to_json
from stretto.core.steps.step import Step, planned
from stretto.core.wire.calls import FORKED, origin_of
from stretto.core.wire.plans import CONCURRENCY, MAX_CONCURRENCY, Plan, TrialPlan, walk
from stretto.core.wire.reuse import Choices
from stretto.core.wire.runs import FORMAT, RunRequest
from stretto.core.wire.shards import Batch, Shard, assign_rows, shard_size
from stretto.core.wire.trials import Case, Trial, TrialResult

Attend = Callable[[Handle[Any], str, Progress], Awaitable[object]]
"""Stays with one pass over the cases until it ends, and raises `RunFailed` as `result()` does."""


class SeriesOptions(TypedDict, total=False):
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


@dataclass
class Series:
    """`resumed` is the request at which this very evaluation stopped."""

    client: Starter
    step: Step[Any, Any]
    options: SeriesOptions
    attend: Attend | None = None
    resumed: RunRequest | None = None

    def __post_init__(self) -> None:
        for unknown in self.options.keys() - (known := SeriesOptions.__annotations__).keys():
            raise UsageError(f'there is no option "{unknown}".{suggest(unknown, known)}')
        owner, name = self.client.launcher.ownership.owner, self.step.name[:150]
        project = digest(owner.name or owner.program or owner.folder)[:6]
        self.id = checked_id(self.options.get("id") or f"eval-{name}-{project}")
        self._name, self._lineage = f"eval:{name}", uuid.uuid4().hex
        self._source = LiveHistories(self.client.connection.temporal)
        self._allow = listed(self.options.get("allow") or (), "`allow`")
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

    def trial(self, step: Plan, label: str, terms: Json, **fields: Any) -> TrialPlan:
        fields |= {"step": step, "fresh": self._fresh, "terms": terms}
        return planned(TrialPlan, "trial", self._name, description=label, **fields)

    async def cases(
        self, given: Given | None, expect: str | None = None, kind: Any = Any
    ) -> list[Group]:
        connection, runs = self.client.connection, self.options.get("runs")
        if not self.resumed:
            if (given is None) == (runs is None):
                raise UsageError("give the cases either with --cases FILE or with --runs.")
            if given is None:
                return await recorded_cases(connection, listed(runs, "`runs`"), self.step.name)
            return await given_cases(connection, given, self.step, expect, kind)
        batch, blobs = Batch.model_validate(self.resumed.value.data), connection.blobs
        jobs = [
            (job, shard.like)
            for shard in batch.shards
            async for job in stored_jobs(blobs, batch.model_copy(update={"shards": [shard]}))
        ]
        return [Group({job[2]: Case(**job[3])}, like) for job, like in sorted(jobs)]

    async def run(self, trials: list[TrialPlan], groups: list[Group]) -> list[list[TrialResult]]:
        """Each trial's sample of each case."""
        for trial in trials:
            await self._refuse_effects(trial, groups)
        return [await self._pass(trial, groups, trial is trials[0]) for trial in trials]

    async def _pass(self, trial: TrialPlan, groups: list[Group], first: bool) -> list[TrialResult]:
        request, client = await self._request(trial, groups, None), self.client
        if first and request.journal and not self.resumed:  # each evaluation has its own budget
            journal = json.loads(await client.connection.blobs.get(request.journal)) | {"spent": {}}
            blob = await client.connection.blobs.put(json.dumps(journal).encode())
            request = request.model_copy(update={"journal": blob})
        try:
            handle = await client.launcher.launch(
                self.id, request, Step(trial), client.task_queue, again=True
            )
        except WorkflowAlreadyStartedError:
            raise self._busy() from None
        size, rows = sum(len(group.cases) for group in groups), dict[int, Json]()
        progress = Progress(size, size)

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
        return [TrialResult.model_validate(rows[index]) for index in range(size)]

    async def _refuse_effects(self, trial: TrialPlan, groups: list[Group]) -> None:
        """A dry run says which steps would not just give their recorded results."""
        from stretto.workers.rehearsal import rehearse

        connection, plugin = self.client.connection, self.client.plugin
        leave, effects = Trial(allow=self._allow), Effects()
        async with plugin.serving():
            for plan, model in ((trial.step, trial.variant), (trial.judge, None)):
                effects |= (
                    await effects_in(plan, model, plugin.services, self._lineage) if plan else {}
                )
            if all(map(leave.allows, effects)):
                return
            drafts: dict[str, bytes] = {}
            request = await self._request(trial, groups, drafts)
            found = await (
                rehearse_there(connection, queue, self.id, request, drafts)
                if (queue := self.client.task_queue)
                else rehearse(connection.temporal, plugin.services, self.id, request, drafts)
            )
        steps = by_step(found) if found else []
        due = {s.path.rpartition("/")[2].partition("#")[0] for s in steps if s.action != "reuse"}
        if paths := [p for p, by in effects.items() if due & {*by} and not leave.allows(p)]:
            raise self._unasked(paths, "Nothing was spent.")

    async def _request(
        self, trial: TrialPlan, groups: list[Group], drafts: dict[str, bytes] | None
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
        jobs, likes = dict[str, Json](), {}
        for cases, like in groups:
            for id, case in cases.items():
                jobs[id] = [len(jobs), len(jobs) + 1, id, case.model_dump(exclude_defaults=True)]
                likes[id] = like
            seating = assign_rows(seating, cases, len(cases)) if like else seating
        size = shard_size(trial, len(jobs), len(json.dumps(jobs)), self._slots)
        shards = []
        for number, ids in enumerate(seating := assign_rows(seating, jobs, size)):
            own = sorted(jobs[id] for id in ids if id in jobs)
            blob = await blobs.put(json.dumps({"size": len(own), "jobs": own}).encode())
            like = likes[own[0][2]] if own else {}
            if like:  # runs with equal inputs have equal keys, and must share no receipts
                lineage = origin_of(like["lineage"]) + FORKED + digest(so_far["lineage"], number)
                like = like | {"lineage": lineage}
            shards.append(Shard(size=len(own), blob=blob, like=like))
        stored = await blobs.put(json.dumps(seating).encode())
        return RunRequest(
            stretto=FORMAT,
            name=self._name,
            plan=trial,
            choices=Choices(new=self._allow, stamp=self._stamp),
            value=as_input(Batch(concurrency=self._slots, shards=shards, seating=stored)),
            budget=checked_budget(self.options.get("budget")),
            values=to_json(self.options.get("context") or {}),
            **so_far,
        )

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
