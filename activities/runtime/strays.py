"""Finds what a workflow's head starts have cost, for it to charge those that its history lacks."""

import contextlib

from pydantic import ValidationError
from temporalio import activity

from stretto.activities.runtime.call import Call
from stretto.activities.runtime.deliveries import Deliveries
from stretto.activities.runtime.leases import Lease
from stretto.activities.runtime.trails import read_trail
from stretto.activities.storage.blobs import receipt_key
from stretto.core.data.usage import NOTHING
from stretto.core.wire.calls import Outcome
from stretto.core.wire.runs import Carry


async def find_strays(request: Carry, call: Call) -> dict[str, Outcome]:
    """By the names that they are charged as. A model that still answers is stopped."""
    blobs, deliveries, found = call.services.blobs, call.services.get(Deliveries), {}
    if trail := deliveries.trails.get(run_id := activity.info().workflow_run_id or ""):
        await trail.write()
    for kind, note in await read_trail(blobs, call.note.lineage, request.run_id):
        if kind == "model":
            await deliveries.cut_off(note.name)
        lease = Lease(blobs, receipt := receipt_key(note.lineage, note.key), lambda: NOTHING)
        found[note.key] = Outcome(spend=(await lease.holder()).spend)  # if another worker has it
        with contextlib.suppress(ValidationError):
            outcome = Outcome.model_validate_json(await blobs.noted(receipt))
            if not outcome.error or outcome.is_of(run_id, note.attempt):
                found[note.charged_as(outcome)] = outcome.model_copy(update={"value": None})
    return found
