"""An edit may abandon an earlier run's batch. A budget must know its cost before it spends more."""

import asyncio

from stretto.core.data.errors import StepError
from stretto.core.data.plain import digest
from stretto.core.wire.plans import MapPlan, Plan, walk
from stretto.workflows.runtime.batches.submitter import EVERY, perform
from stretto.workflows.runtime.host import host
from stretto.workflows.runtime.open_work import until_done
from stretto.workflows.runtime.scope import Scope

_WANTED = "batches"
"""The decision with the stamp of a run that wants every answer which is not counted yet."""


async def count_abandoned(outside: Scope, plan: Plan) -> None:
    """Before a root's first step. Without an edit, its calls will take and count those answers."""
    run, request = outside.run, outside.run.request
    if request.parent or request.continued or host().rehearsal:
        return
    given = None if request.value.form == "batch" else request.value.key
    if not run.journal.batched:
        if request.within or any(isinstance(s, MapPlan) and s.within for s, _ in walk(plan)):
            run.log.decide(_WANTED, digest(outside.reuse.stamp_to_record(outside, plan), given))
        return
    stamp = digest(outside.reuse.choices.stamp, given)
    if run.journal.decisions.get(_WANTED) == stamp:
        return
    run.log.decide(_WANTED, None)
    if not (request.budget or plan.budget):
        return
    ending = asyncio.create_task(perform(run, EVERY, "end"))
    try:
        await until_done(ending)
    finally:
        ending.cancel()
    if not ending.result().value:
        raise StepError(
            "its budget can't be kept until an earlier run's batch is counted, and that hasn't "
            "ended, or needs another key. Resume later, with the key that submitted it."
        )
    await until_done(run.open_work.start(outside.calls.batches.sweep()))
    run.log.decide(_WANTED, stamp)
