"""A step in a child workflow, which gets its parent's cancellation, deadline and budget."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, ChildWorkflowError

from stretto.core.data.errors import StepError
from stretto.core.data.failures import RunFailed
from stretto.core.data.plain import digest
from stretto.core.data.results import Result
from stretto.core.data.usage import Account
from stretto.core.data.values import Value
from stretto.core.wire.failure import failed_run
from stretto.core.wire.payloads import pack, unpack
from stretto.core.wire.plans import Plan, SavedPlan
from stretto.core.wire.reuse import Change
from stretto.core.wire.runs import CLOSING, RUN_WORKFLOW, TASK_TIMEOUT, Closing, Parent, RunRequest
from stretto.core.wire.search import BY_PROJECT, searchable
from stretto.workflows.runtime.scope import Scope

MAX_DEPTH = 8


async def in_child(
    scope: Scope,
    plan: Plan,
    value: Value,
    label: str | None = None,
    *,
    key: str | None = None,
    background: bool = False,
    elsewhere: str | None = None,
    delegated: bool = True,
    journal: str | None = None,
    like: dict[str, Any] | None = None,
    on_start: Callable[[str], None] | None = None,
) -> Result[Any]:
    """Like `scope(plan, value)`. `key` names the child across resumes, if its input doesn't.

    On the task queue `elsewhere`, the worker runs its own step of that name. A child that is not
    `delegated` work adds no depth. `journal` stands in if it has none. `on_start` gets its id.
    `like` replaces fields of its request.
    """
    run, label, ambient = scope.run, label or plan.name, scope.ambient
    path = scope.below(label)
    depth = ambient.depth + delegated
    if depth > MAX_DEPTH:
        raise StepError(
            f"delegation is {MAX_DEPTH} deep: {path.replace('/', ' -> ')}. "
            "Look for steps that hand the same work to each other.",
            "depth",
        )
    key = key or run.key("child", ambient.salt, path.removeprefix(ambient.stem), value.key)
    place = ambient.place.below(label)
    key, passed_over = await scope.reuse.before_child(place, key)
    if carried := scope.reuse.rollover.carried(scope.passing(key)):
        scope.tally.add(Account.model_validate({"total": carried["spent"], "made": 1}))
        if (result := Result.model_validate(carried["result"])).error:
            raise RunFailed(result)
        return result
    own = digest(key, run.lineage) if ambient.trial else key  # recorded runs may share keys
    id = f"{run.id}/{label[:100]}-{own[:10]}"
    async with scope.reuse.rollover.admitted(), scope.calls.batches.child(scope, id):
        await scope.calls.check_history()
        journal = run.journal.children.get(key, journal)
        if not journal:  # one that has run before may need nothing new
            await run.budgets.afford(scope.tally)
        if run.open_work.closing:
            raise asyncio.CancelledError
        request = RunRequest(
            stretto=run.format,
            name=plan.name,
            value=value,
            plan=None if elsewhere else plan,
            values=run.request.values,
            lineage=run.lineage,
            old_keys=run.request.old_keys,
            old_sources=run.request.old_sources,
            journal=journal,
            doubt=run.may_repeat,
            redo=run.request.redo,
            choices=scope.reuse.choices,
            passed_over=passed_over,
            parent=Parent(
                root=run.id,
                key=key,
                path=scope.path,
                span=scope.span,
                label=label,
                ambient=ambient.model_copy(update={"salt": key, "depth": depth}),
                always=run.approvals.always,
                messages=run.inbox.for_child(path, plan),
                **run.budgets.lend(id, scope.tally),
            ),
        )
        if like:
            request = request.model_copy(update=like | {"journal": journal})
        if scope.reuse.rehearsal:
            return await scope.reuse.rehearsal.child(path, request, here=not elsewhere)
        child = _Child(scope, plan, request, id, elsewhere, background, on_start)
        run.details.started(id, path, plan, None)
        result, changes = await run.open_work.follow(
            child.result(), child.stop, background=background
        )
    if changes:
        await scope.reuse.stop(*changes)
    if result.error:
        raise RunFailed(result)
    return result


async def saved(plan: SavedPlan, value: Value, scope: Scope) -> Result[Any]:
    """Run the step that another worker defines under this name."""
    result = await in_child(scope, plan, value, elsewhere=plan.task_queue)
    draft = scope.result
    draft.stages, draft.winner, draft.attempts = result.stages, result.winner, result.attempts
    return result


class _Child:
    def __init__(
        self,
        scope: Scope,
        plan: Plan,
        request: RunRequest,
        id: str,
        queue: str | None,
        background: bool,
        on_start: Callable[[str], None] | None,
    ) -> None:
        self._scope, self._request, self._id, self._queue = scope, request, id, queue
        self._plan, self._background, self._on_start = plan, background, on_start
        self._stopped = False
        self._cancel: Callable[[], object] = lambda: None

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._cancel()

    async def result(self) -> tuple[Result[Any], list[Change]]:
        run = self._scope.run
        run.children[self._id] = self._scope.tally
        closing, began = Closing(), self._scope.tally.clock
        try:
            result, closing = await self._end()
        finally:
            self._scope.tally.add(closing.account)
            self._scope.tally.waited_until(began + closing.elapsed)
            run.budgets.ended(self._id, closing)
            del run.children[self._id]
            run.inbox.children.pop(self._id, None)
            run.details.ended(self._id)
        return result, closing.changes

    async def _end(self) -> tuple[Result[Any], Closing]:
        named = not self._queue and workflow.info().workflow_type != RUN_WORKFLOW
        run, policies, reuse = self._scope.run, workflow.ParentClosePolicy, WorkflowIDReusePolicy
        # A child that is replaced must not cancel the calls of its own children.
        with_parent = policies.TERMINATE if run.request.parent else policies.REQUEST_CANCEL
        project = workflow.info().typed_search_attributes.get(BY_PROJECT)
        self._scope.run.log.flush()  # so that the child's events come after them
        handle = await workflow.start_child_workflow(
            self._request.name if named else RUN_WORKFLOW,
            pack(self._request),
            id=self._id,
            task_queue=self._queue,
            result_type=RawValue,
            task_timeout=timedelta(seconds=TASK_TIMEOUT),
            search_attributes=searchable(project, self._request.name) if project else None,
            static_summary=self._request.name,
            parent_close_policy=policies.ABANDON if self._background else with_parent,
            # A reset leaves the old child open. Its calls outlive it, for the new one to join.
            id_reuse_policy=reuse.TERMINATE_IF_RUNNING if run.may_repeat else reuse.ALLOW_DUPLICATE,
        )
        self._cancel = handle.cancel
        self._scope.run.budgets.started(self._id)
        run.inbox.started(self._id, self._request.parent, self._plan)
        if self._on_start:
            self._on_start(self._id)
        if self._stopped:
            await asyncio.sleep(0)  # a handle that hasn't begun to run would drop the request
            handle.cancel()
        try:
            raw: RawValue = await handle
        except ChildWorkflowError as error:
            if failed := failed_run(error):
                result, closing = failed
                return result, Closing.model_validate(closing)
            raise StepError(
                f"its child workflow {self._id} was stopped: {error.cause}",
                "error" if isinstance(error.cause, ApplicationError) else "cancelled",
            ) from None
        return unpack(Result, raw), Closing.model_validate_json(raw.payload.metadata[CLOSING])
