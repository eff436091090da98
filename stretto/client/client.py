"""The client: start, run and resume."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Unpack, cast, overload

import temporalio.client
from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.exceptions import WorkflowAlreadyStartedError

from stretto.client.approvals import OnApproval
from stretto.client.archive.deleting import GRACE, Deleted, delete_run, prune
from stretto.client.archive.export_file import Manifest
from stretto.client.archive.exports import export_run, unpacked
from stretto.client.connection import Connection
from stretto.client.conversations import Conversation, Conversations, History, seeded
from stretto.client.handle import Handle
from stretto.client.history.histories import LiveHistories
from stretto.client.ids import checked_id, chosen_id, id_taken, new_id
from stretto.client.inspecting.diffs import Diff, diff_of
from stretto.client.launcher import Launcher
from stretto.client.listing import RunInfo, list_runs
from stretto.client.liveness import has_worker
from stretto.client.replay import Replay, replay_run
from stretto.client.resuming import Changes, Fork, Latest, Resume, ResumeOptions, same_job
from stretto.core.code.hints import reach
from stretto.core.code.typed import restore
from stretto.core.data.errors import StepError, UsageError
from stretto.core.data.limits import check_size
from stretto.core.data.results import Result, Status
from stretto.core.data.values import Input, Value, to_json
from stretto.core.steps.step import Step
from stretto.core.wire.reuse import PlannedStep
from stretto.core.wire.runs import FORMAT, Conversation as SoFar, RunRequest
from stretto.workers.plugin import StrettoPlugin

if TYPE_CHECKING:
    from stretto.client.evaluation.cases import Given
    from stretto.client.evaluation.scoring import Evaluation
    from stretto.client.evaluation.series import SeriesOptions
    from stretto.client.evaluation.tuning import Tuning


class RunOptions(ResumeOptions, total=False):
    id: str | None
    """Starting an id again attaches to its run if that is alive, and otherwise resumes it."""
    conversation: str | None
    """Make this the next turn of the conversation of that name."""
    history: History | None
    """Earlier messages, as `{"role": "user" or "assistant", "text": ...}`, that its agents see."""


class Client:
    """Made by `connect()`."""

    def __init__(
        self, connection: Connection, plugin: StrettoPlugin, task_queue: str | None
    ) -> None:
        self.connection = connection = replace(connection, services=plugin.services)
        self.plugin = plugin
        self.task_queue = task_queue
        self._source = LiveHistories(connection.temporal)
        self.launcher = Launcher(connection, plugin)
        self._conversations = Conversations(self)

    @property
    def temporal(self) -> temporalio.client.Client:
        return self.connection.temporal

    @overload
    async def run[In, Out](
        self,
        step: Step[In, Out],
        input: In | Input = ...,
        /,
        *,
        on_approval: OnApproval | None = None,
        **options: Unpack[RunOptions],
    ) -> Result[Out]: ...
    @overload
    async def run(
        self,
        step: str,
        input: Any = ...,
        /,
        *,
        on_approval: OnApproval | None = None,
        **options: Unpack[RunOptions],
    ) -> Result[Any]: ...
    async def run(
        self, step: Any, input: Any = None, /, *, on_approval: Any = None, **options: Any
    ) -> Result[Any]:
        """Run a step, or the one of that name, to its end. Raises `RunFailed`."""
        handle: Handle[Any] = await self.start(step, input, **options)
        return await handle.result(on_approval=on_approval)

    @overload
    async def start[In, Out](
        self, step: Step[In, Out], input: In | Input = ..., /, **options: Unpack[RunOptions]
    ) -> Handle[Out]: ...
    @overload
    async def start(
        self, step: str, input: Any = ..., /, **options: Unpack[RunOptions]
    ) -> Handle[Any]: ...
    async def start(
        self,
        step: Any,
        input: Any = None,
        /,
        *,
        id: str | None = None,
        conversation: str | None = None,
        history: History | None = None,
        **options: Any,
    ) -> Handle[Any]:
        """Start a run and return at once."""
        name = step if isinstance(step, str) else step.name
        if isinstance(step, str):
            step = None if self.task_queue else self.plugin.host.catalog[name]
        changes = Changes(cast(ResumeOptions, options))
        request = changes.made_to(await self._request(name, step, input, options.get("context")))
        seed = await seeded(self.connection.blobs, history) if history else None
        if conversation is not None:
            if id is not None:
                raise UsageError("a conversation numbers its own runs. Leave out `id`.")
            return await self.conversation(conversation)._send(request, step, seed)
        if seed:
            request = request.model_copy(update={"conversation": SoFar(prior=seed, named=False)})
        id = chosen_id(id, name)
        try:
            return await self.launcher.launch(id, request, step, self.task_queue)
        except WorkflowAlreadyStartedError:
            pass
        run = await self._source.describe(id)
        await self.launcher.ownership.check_id(run, self.task_queue)
        if not same_job((latest := await Latest.of(self.connection, run)).start.request, request):
            raise id_taken(id)
        if await self._goes_on(run):
            return Handle(self.connection, id, run.run_id, step)
        rows = request.value if request.value.form == "batch" else None  # they may have changed
        return await self._carry_on(latest, step, replace(changes, rows=rows))

    async def resume(
        self,
        id: str,
        step: Step[Any, Any] | None = None,
        *,
        from_stage: str | int | None = None,
        on_approval: OnApproval | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Result[Any]:
        """Carry on a run with today's definitions, reusing each call that they leave unchanged.

        `from_stage`, a number from 1 or a name, runs afresh from there. If a step has changed since
        it acted, the run fails as `changed` until `redo` or `keep` names that step. An
        evaluation is finished with all its variants, and the output is what it found.
        """
        if (latest := await self._latest(id)).start.request.is_evaluation:
            given = {**options, "from_stage": from_stage, "on_approval": on_approval}
            return Result(id=id, output=await self._finish(latest, step, given))
        handle = await self._resume(latest, step, Changes(options, from_stage))
        return await handle.result(on_approval=on_approval)

    async def start_resume(
        self,
        id: str,
        step: Step[Any, Any] | None = None,
        *,
        from_stage: str | int | None = None,
        rows: Value | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Handle[Any]:
        """Like `resume`, but returns at once. A run that is alive is left alone.

        `rows` is for `stretto run --each`: the batch as its file has it now.
        """
        return await self._resume(await self._latest(id), step, Changes(options, from_stage, rows))

    async def plan_resume(
        self,
        id: str,
        step: Step[Any, Any] | None = None,
        *,
        from_stage: str | int | None = None,
        rows: Value | None = None,
        **options: Unpack[ResumeOptions],
    ) -> list[PlannedStep]:
        """What `resume` would do with each step. It spends nothing, and leaves the run as it is."""
        latest = await Latest.of(self.connection, await self._source.describe(id))
        if latest.start.request.is_evaluation:
            given = {**options, "from_stage": from_stage}
            return list(await self._finish(latest, step, given, dry_run=True))
        changes = Changes(options, from_stage, rows)
        return await (await Resume.of(self, latest, id, step, changes)).plan()

    async def fork(
        self,
        id: str,
        new_id: str | None = None,
        step: Step[Any, Any] | None = None,
        *,
        from_stage: str | int | None = None,
        on_approval: OnApproval | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Result[Any]:
        """Like `resume`, but as a new run. The original stays as it is, and may be deleted.

        The fork's usage and its budget count only what it pays for itself.
        """
        handle = await self.start_fork(id, new_id, step, from_stage=from_stage, **options)
        return await handle.result(on_approval=on_approval)

    async def start_fork(
        self,
        id: str,
        new_id: str | None = None,
        step: Step[Any, Any] | None = None,
        *,
        from_stage: str | int | None = None,
        rows: Value | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Handle[Any]:
        """Like `fork`, but returns at once."""
        name, latest = chosen_id(new_id, id), await self._latest(id)
        if await self._goes_on(latest.run):  # both would go on to make the same effects
            raise UsageError(f'run "{id}" is still running. Wait, or: stretto cancel {id}')
        fork = await Fork.of(self, latest, name, step, Changes(options, from_stage, rows))
        return await fork.start()

    async def evaluate(
        self,
        step: Step[Any, Any] | str,
        cases: Given | None = None,
        *,
        judge: Step[Any, Any] | Callable[..., object] | str | None = None,
        models: Sequence[str] | None = None,
        repeat: int = 1,
        **options: Unpack[SeriesOptions],
    ) -> Evaluation:
        """Score the step, or each of `models` in it, on a file or a list of cases, or on `runs`.

        It pays for no call that an earlier evaluation of the step, or a recorded run, has made.
        """
        from stretto.client.evaluation import scoring, series

        batch = series.Series(self, self._named(step), cases, options)
        return await scoring.evaluate(batch, self._named(judge), models, repeat)

    async def tune(
        self,
        step: Step[Any, Any] | str,
        cases: Given | None = None,
        *,
        agreement: float = 0.95,
        confidence: float = 0.95,
        **options: Unpack[SeriesOptions],
    ) -> Tuning:
        """The cheapest thresholds that keep a cascade in `agreement` with its last stage.

        It needs no labels. `expect` names a column of them, to hide it from the cascade.
        """
        from stretto.client.evaluation import series, tuning

        batch = series.Series(self, self._named(step), cases, options)
        return await tuning.tune(batch, agreement, confidence)

    def _named(self, step: Any) -> Any:
        return self.plugin.host.catalog[step] if isinstance(step, str) else step

    async def diff(self, a: str, b: str) -> Diff:
        """The latest runs under two ids, step by step. It spends nothing and needs no worker."""
        return await diff_of(self.connection, a, b)

    def handle(self, id: str) -> Handle[Any]:
        """The latest run under this id, whoever started it."""
        return Handle(self.connection, id)

    def conversation(self, name: str) -> Conversation:
        """The conversation of that name, which `conversation=` adds turns to."""
        return self._conversations[checked_id(name)]

    async def runs(
        self,
        *,
        status: Status | None = None,
        step: str | None = None,
        project: str | os.PathLike[str] | None = None,
        limit: int = 20,
    ) -> list[RunInfo]:
        """The latest run of each id, open ones first and then the newest, without their children.

        `project` is a folder, a folder's name or a task queue. A new run takes a moment to show.
        """
        return await list_runs(self.connection, status, step, project, limit)

    async def export(self, id: str, path: str | os.PathLike[str]) -> Manifest:
        """Write the run, its earlier tries, its children and its blobs to one file."""
        return await export_run(self.connection, id, path)

    async def resume_export(
        self,
        path: str | os.PathLike[str],
        step: Step[Any, Any] | None = None,
        *,
        id: str | None = None,
        from_stage: str | int | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Handle[Any]:
        """Like `start_resume`, for an exported run. `id` gives it another on this server.

        If the server has this very run, that is resumed, with any blobs that the file restores.
        """
        async with unpacked(self.connection, path, id and checked_id(id)) as (export, id, known):
            if known:
                return await self.start_resume(id, step, from_stage=from_stage, **options)
            resume = await Resume.of(self, export, id, step, Changes(options, from_stage))
            return await resume.start()

    async def plan_resume_export(
        self,
        path: str | os.PathLike[str],
        step: Step[Any, Any] | None = None,
        *,
        from_stage: str | int | None = None,
        **options: Unpack[ResumeOptions],
    ) -> list[PlannedStep]:
        """Like `plan_resume`, for an exported run. Its blobs are put in the store."""
        async with unpacked(self.connection, path, new_id("export")) as (export, _, _known):
            changes = Changes(options, from_stage)
            return await (await Resume.of(self, export, export.manifest.id, step, changes)).plan()

    async def replay(self, id: str) -> Replay:
        """Where today's code leaves the course that the latest run took. Calls no model."""
        run_id, steps = (await self._source.describe(id)).run_id, self.plugin.host.catalog.steps
        return await replay_run(self._source, self.connection.blobs, id, run_id, steps)

    async def delete(self, id: str, *, grace: timedelta = GRACE) -> Deleted:
        """Remove every run under an id that has ended, its children, and blobs only they need.

        A blob that was written within `grace` stays, since a new run may be about to name it.
        """
        return await delete_run(self.connection, id, grace)

    async def prune(
        self, older_than: timedelta, *, grace: timedelta = GRACE, dry_run: bool = False
    ) -> Deleted:
        """Delete the namespace's runs that ended that long ago, and all blobs that none needs."""
        return await prune(self.connection, older_than, grace, dry_run=dry_run)

    async def aclose(self) -> None:
        await self._conversations.aclose()
        await self.launcher.aclose()

    async def _request(
        self, name: str, step: Step[Any, Any] | None, input: Any, context: Any
    ) -> RunRequest:
        value = await self.connection.blobs.put_value(input)
        check_size(f'the input of "{name}"', value.data, value.text, context and to_json(context))
        shaped = step and step.plan.kind in ("pipeline", "graph") and value.form != "batch"
        if step and shaped and not value.text:
            kind = Any if step.input_type is Input else step.input_type
            try:
                if not (reach(kind).code and step._is_validated_first()):  # validators run once
                    restore(value.data, kind, origin=value.origin)
            except StepError as error:
                raise UsageError(f'step "{name}": {error}') from None
        return RunRequest(
            stretto=FORMAT,
            name=name,
            value=value,
            plan=step.plan if step else None,
        )

    async def _latest(self, id: str) -> Latest:
        await self.launcher.ownership.check_resume(run := await self._source.describe(id))
        return await Latest.of(self.connection, run)

    async def _finish(self, latest: Latest, *arguments: Any, **how: Any) -> Any:
        from stretto.client.evaluation.finishing import finish

        return await finish(self, latest.run.id, latest.start.request, *arguments, **how)

    async def _resume(
        self, latest: Latest, step: Step[Any, Any] | None, changes: Changes
    ) -> Handle[Any]:
        run, asked = latest.run, (changes.from_stage, *changes.options.values())
        if not await self._goes_on(run):
            handle = await self._carry_on(latest, step, changes)
            handle.resumed = handle.run_id == run.run_id
            return handle
        if any(given not in (None, "", [], (), {}) for given in asked):
            cancel = f"stretto cancel {run.id}"
            raise UsageError(f'run "{run.id}" is still running. Cancel it first: {cancel}')
        return Handle(self.connection, run.id, run.run_id, step)

    async def _carry_on(
        self, latest: Latest, step: Step[Any, Any] | None, changes: Changes
    ) -> Handle[Any]:
        resume, run = await Resume.of(self, latest, latest.run.id, step, changes), latest.run
        if run.status == WorkflowExecutionStatus.COMPLETED and await resume.is_needless():
            typed = None if resume.last.request.value.form == "batch" else resume.step
            return Handle(self.connection, run.id, run.run_id, typed)
        handle, so_far = await resume.start(), resume.last.request.conversation
        if so_far and so_far.waits:  # it may be for a turn whose process is gone too
            self.conversation(run.id.rpartition("/")[0] or run.id).keep_taking_up(resume.step)
        return handle

    async def _goes_on(self, run: WorkflowExecutionDescription) -> bool:
        running = run.status == WorkflowExecutionStatus.RUNNING
        return running and await has_worker(self.connection, run)
