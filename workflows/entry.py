"""The workflow types: a run from its request to its close."""

import asyncio
import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from stretto.core.data.errors import DefinitionError, cancelled
from stretto.core.data.failures import RunFailed, describe
from stretto.core.data.results import Result
from stretto.core.wire.failure import PlainFailure
from stretto.core.wire.payloads import FOREIGN, INLINE, LARGE, SMALL, content, pack, unpack
from stretto.core.wire.plans import Plan, changed
from stretto.core.wire.reuse import Change, changed_error
from stretto.core.wire.runs import (
    CLOSING,
    FORMAT,
    PLAN_ACTIVITY,
    REHEARSAL,
    RUN_WORKFLOW,
    STEP,
    Ambient,
    Closing,
    RunRequest,
)
from stretto.core.wire.search import searchable
from stretto.workflows.runtime.abandoned_batches import count_abandoned
from stretto.workflows.runtime.budgets.tallies import Allowance, amounts
from stretto.workflows.runtime.calls import Calls
from stretto.workflows.runtime.conversation import end_turn, take_turn
from stretto.workflows.runtime.host import host
from stretto.workflows.runtime.messaging import parent_id
from stretto.workflows.runtime.open_work import until_done
from stretto.workflows.runtime.resume.reuse import Reuse
from stretto.workflows.runtime.run import Run
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.map.layout import over_batch
from stretto.workflows.shapes.table import SHAPES

# Not sandboxed: users' modules would have to pass through anyway. Any exception, non-determinism
# included, fails the run rather than blocking it, because resume is the recovery.
_OPTIONS: dict[str, Any] = {"sandboxed": False, "failure_exception_types": [Exception]}


@workflow.defn(name=RUN_WORKFLOW, **_OPTIONS)
class RunWorkflow:
    @workflow.run
    async def run(self, argument: RawValue) -> RawValue:
        return await _run([argument])


@workflow.defn(dynamic=True, **_OPTIONS)
class NamedWorkflow:
    """Makes each step's name a workflow type."""

    @workflow.run
    async def run(self, arguments: Sequence[RawValue]) -> RawValue:
        return await _run(arguments)


@workflow.defn(name=REHEARSAL, **_OPTIONS)
class RehearsalWorkflow:
    @workflow.run
    async def run(self, id: str, request: RawValue) -> RawValue:
        found: RawValue = await workflow.execute_activity(
            REHEARSAL,
            args=[id, request],
            result_type=RawValue,
            start_to_close_timeout=timedelta(minutes=10),
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
        return found


async def _run(arguments: Sequence[RawValue]) -> RawValue:
    info = workflow.info()
    try:
        if len(arguments) > 1:
            raise DefinitionError("a run takes one argument. Put several values in an object.")
        request = RunRequest.read(info.workflow_type, content(arguments[0]) if arguments else b"")
        request = request.under(info.workflow_id)
        if request.parent and info.parent is None:
            raise DefinitionError("only a child workflow has a `parent`. Leave that field out.")
    except Exception as error:
        raise _failure(_refusal(error, info.workflow_type), Closing(), LARGE) from None
    run = Run(request)
    calls = Calls(run)
    outside = Scope(
        "", Ambient(), run.tally, run=run, calls=calls, reuse=Reuse(run, calls), shapes=SHAPES
    )
    reuse = outside.reuse
    if reuse.rehearsal:
        await reuse.rehearse(reuse.rehearsal, asyncio.create_task(_result(outside)))
        await asyncio.get_running_loop().create_future()  # its replay ends when nothing moves
    result = await _to_its_end(outside)
    if reuse.changes:  # whatever the steps made of being stopped
        result.status, result.error = "failed", changed_error(run.id, reuse.changes)
    if result.status == "failed" and request.parent is None:
        run.open_work.abandon_background()
    closing = asyncio.create_task(_close(run, calls, result, reuse.changes))
    # A late request to cancel must not cut short the wait for calls that are finishing.
    with contextlib.suppress(asyncio.CancelledError):
        await until_done(closing)
    return await closing


async def _to_its_end(outside: Scope) -> Result[Any]:
    """The steps run in a task of their own, so that a fresh history can begin while they wait."""
    results, fresh = [], outside.reuse.rollover.next

    async def work() -> None:
        results.append(await _result(outside))  # a cancel that is pending would lose a return value

    outside.reuse.main = main = asyncio.create_task(work())
    while not main.done():
        if fresh.done() and workflow.cancellation_reason() is None:
            workflow.continue_as_new(pack(fresh.result(), inline=LARGE))
        try:
            await until_done(main, *([] if fresh.done() else [fresh]))
        except asyncio.CancelledError:
            main.cancel()
    return results[0] if results else _refusal(cancelled(), outside.run.request.name)


async def _result(outside: Scope) -> Result[Any]:
    run = outside.run
    request, parent = run.request, run.request.parent
    if parent:
        outside = replace(outside, path=parent.path, ambient=parent.ambient, key=parent.span)
        outside = outside.but(place=parent.ambient.place.model_copy(update={"actor": None}))
    scope = None
    try:
        await outside.reuse.load()
        if run.journal.batched:
            outside = outside.but(batched=True)
        run.listen(outside.calls.free_call)
        plan = await _plan(run)
        outside.reuse.rollover.begin(plan)
        if request.model:
            plan = changed(plan, model=request.model)
            outside = outside if run.old_keys else outside.but(run_model=request.model)
        if request.value.form == "batch":
            plan = over_batch(plan, request.value)
        budget = request.budget
        if parent is None and run.format == 1:  # there, the run's budget replaced the step's
            budget, plan = budget or plan.budget, changed(plan, budget=None)
        if parent is None:
            run.tally.caps, run.tally.owner = amounts(budget), "the run"
        if run.format > 1:
            run.inbox.open(plan)
        if budget and budget.usd is not None:
            await outside.require_prices(plan)
        if prior := await take_turn(run, outside.calls):
            outside = outside.but(prior=prior)
        await outside.reuse.begin(outside, plan, parent.label if parent else plan.name)
        await count_abandoned(outside, plan)
        async with outside.calls.batches.within(outside, request.within, plan, request.value):
            scope = outside.enter(plan, request.value, parent.label if parent else None)
            if parent is None:
                scope.tally.earlier = run.tally.spent
            return await scope.perform(plan, request.value)
    except RunFailed as failure:
        return failure.result
    except asyncio.CancelledError:
        return scope.result if scope else _refusal(cancelled(), request.name)
    except Exception as error:
        return _refusal(error, outside.below(request.name))


async def _plan(run: Run) -> Plan:
    request = run.request
    if request.plan is not None:
        if not (workflow.info().parent or request.continued or workflow.unsafe.is_replaying()):
            host().admit(request.plan)
        return request.plan
    # Recorded, so that a worker with newer definitions still replays this run.
    lookup = RunRequest(stretto=FORMAT, name=request.name, ad_hoc=request.ad_hoc)
    try:
        found = await workflow.execute_local_activity(
            PLAN_ACTIVITY,
            pack(lookup),
            result_type=RawValue,
            start_to_close_timeout=timedelta(minutes=1),
            retry_policy=RetryPolicy(maximum_attempts=3),
        )
    except (ActivityError, ApplicationError) as error:
        if workflow.cancellation_reason() is not None:
            raise asyncio.CancelledError from None
        raise DefinitionError(getattr(error.cause or error, "message", str(error))) from None
    recorded = unpack(RunRequest, found)
    run.format = min(run.format, recorded.stretto)  # a plain client's input names none
    if recorded.indexed:
        _index(request.name)
    assert recorded.plan
    return recorded.plan


def _index(step: str) -> None:
    """Sets the search attributes that a plain client has left out."""
    info = workflow.info()
    missing = [
        pair.key.value_set(pair.value)
        for pair in searchable(info.task_queue, step)
        if not info.typed_search_attributes.get(pair.key)
    ]
    if missing:
        workflow.upsert_search_attributes(missing)


async def _close(run: Run, calls: Calls, result: Result[Any], changes: list[Change]) -> RawValue:
    closing = run.budgets.close()
    await run.open_work.tie_up()
    await calls.charge_strays()
    await calls.batches.sweep()
    if result.status == "completed" and not run.request.parent:
        result.unread = run.inbox.close()
    await end_turn(run, calls, result)
    closing["transcript"], closing["changes"] = run.transcript, changes
    if isinstance(run.tally, Allowance):
        closing["account"], closing["elapsed"] = run.tally.report(), run.tally.elapsed
    else:
        result.id, result.usage = run.id, run.tally.spent.usage
        result.saved_by_resume_usd = round(run.tally.account.reused_usd, 11)
    if result.status == "cancelled" and workflow.cancellation_reason() is not None:
        # Temporal keeps no details of a cancelled workflow, so they go ahead of the close.
        if run.request.parent:
            await run.messaging.tell(parent_id(), "spent", closing["account"].model_dump())
        else:
            run.log.add("run_cancelled", "", "", result.model_dump(mode="json"))
        run.log.flush()
        run.close(result)
        raise asyncio.CancelledError
    run.close(result)
    if result.error is None and _wants_bare(run) and (bare := _bare(result)):
        run.log.flush()
        return bare
    inline = SMALL if run.request.parent else LARGE
    left = Closing(marks=run.log.take(), **closing)
    if result.error:
        raise _failure(result, left, inline, resumable=workflow.info().parent is None)
    packed = pack(result, inline=inline, whole=run.request.parent is None)
    packed.payload.metadata[CLOSING] = content(pack(left))
    return packed


def _wants_bare(run: Run) -> bool:
    """In format 1, only a plain client's run did."""
    is_root = workflow.info().parent is None
    return is_root and (run.format > 1 or workflow.memo_value(STEP, None) is None)


def _bare(result: Result[Any]) -> RawValue | None:
    """Temporal's CLI and HTTP API show a payload as base64 if it has metadata of ours."""
    packed = pack(result, whole=True)
    del packed.payload.metadata[INLINE]
    return packed if packed.payload.ByteSize() <= FOREIGN else None


def _refusal(error: Exception, path: str) -> Result[Any]:
    info = describe(error, path)
    status = "cancelled" if info.kind == "cancelled" else "failed"
    return Result.model_validate(
        {"id": workflow.info().workflow_id, "status": status, "error": info}
    )


def _failure(
    result: Result[Any], closing: Closing, inline: int, *, resumable: bool = False
) -> ApplicationError:
    assert result.error
    message = f"{result.error.step}: {result.error.message}"[:2000]
    if resumable and result.error.kind != "changed":  # which names its own ways on
        message += f"\nTo carry on: {shlex.join(['stretto', 'resume', result.id])}"
    return PlainFailure(
        message,
        pack(result, inline=inline, whole=True),
        pack(closing, inline=inline),
        type=result.error.kind,
        non_retryable=True,
    )
