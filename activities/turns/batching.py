"""The work of the activities that take turns through batches. `BatchWork` names its kinds."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from stretto.activities.models.api import ModelRequest
from stretto.activities.models.batches.apis import APIS
from stretto.activities.models.batches.requests import Gathered, read
from stretto.activities.models.batches.store import BatchStore, Part, Record, homes_of
from stretto.activities.models.batches.submission import Submission
from stretto.activities.models.failures import Failure
from stretto.activities.models.prices import has_price
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.services import Services
from stretto.activities.turns.turn import take_turn
from stretto.core.data.errors import StepError
from stretto.core.data.plain import digest
from stretto.core.data.usage import Spend, Usage
from stretto.core.wire.batches import CANCELLING, BatchWork
from stretto.core.wire.calls import CallNote, Outcome
from stretto.core.wire.payloads import pack, unpack

_PART_BYTES = 8 * 2**20
_LAST_LOOK = 5.0
"""Seconds that a run which is ending waits for a cancelled batch. A resume collects the rest."""
_LONGEST = 25 * 3600
"""Both providers end a batch within a day."""
_NO_REQUEST = ModelRequest("", "", "", [], [], None, None, None)


async def perform(request: RawValue, note: RawValue, services: Services) -> RawValue:
    work, call = unpack(BatchWork, request), Call(unpack(CallNote, note), services)
    call.values = work.values

    async def beat() -> None:
        while True:
            await asyncio.sleep(3)
            activity.heartbeat()

    heart = asyncio.create_task(beat())
    try:
        return pack(await _ACTIONS[work.action](work, call, BatchStore(call)))
    finally:
        heart.cancel()


async def _gather(work: BatchWork, call: Call, store: BatchStore) -> Outcome:
    """For each call, its part. Empty if it is to be made at once, and None if all like it are."""
    names: list[str | None] = []
    filling: dict[tuple[str, str], tuple[str, Part, int]] = {}
    for number, (turn, note) in enumerate(work.calls):
        await asyncio.sleep(0)
        try:
            await take_turn(turn, Call(note, call.services))
            names.append("")
        except Gathered as request:
            if not request.line or await store.answer(request.id):
                names.append("" if request.line else None)
                continue
            fresh = f"{work.due.name}/{call.note.key}-{number}"
            kind = request.model, request.api
            name, part, size = filling.pop(kind, (fresh, Part(model=kind[0], api=kind[1]), 0))
            part.lines[request.id] = request.line
            names.append(name)
            if (size := size + len(request.line)) < _PART_BYTES:
                filling[kind] = name, part, size
            else:
                await store.put(name, part)
        except StepError:  # the call itself will say so
            names.append("")
    for name, part, _ in filling.values():
        await store.put(name, part)
    return Outcome(value=names)


async def _plan(work: BatchWork, call: Call, store: BatchStore) -> Outcome:
    """The records to follow. A request that is in an open one, of any run, goes into no other."""
    due, records = work.due, await store.open_records()
    homes, late = homes_of(records), time.time() >= due.cancel_at
    followed = {name for name, record in records.items() if late and record.due == due.name}
    filling: dict[tuple[str, str], str] = {}
    new: dict[str, Record] = {}
    for source in work.parts:
        if (part := await store.get(Part, source)) is None:
            continue
        kind, (most, room) = (part.model, part.api), APIS[part.api][1].most
        async for id, answer in store.answers(part.lines):
            if answer is None and id in homes:
                followed.add(homes[id])
            elif answer is None and not late:
                record, size = new.get(filling.get(kind, "")), len(part.lines[id].encode()) + 1
                if not record or len(record.ids) >= most or record.size + size > room:
                    filling[kind] = f"records/{digest(call.note.key, id)}"
                    record = new[filling[kind]] = Record(due=due.name, model=kind[0], api=kind[1])
                record.ids.append(id)
                record.size += size
                record.parts += [source] * (source not in record.parts[-1:])
    for name, record in new.items():
        await store.put(name, record)
    return Outcome(value=sorted({*followed, *new}))


async def _follow(work: BatchWork, call: Call, store: BatchStore) -> Outcome:
    """Whether what the batch left unanswered is worth another. Fails, to be retried, until then."""
    due, info = work.due, activity.info()
    began = info.scheduled_time.timestamp()
    submission, record = Submission(work.record, call, due.poll), None
    with suppress(Exception):  # such as a blob store that is down, which the next look may find up
        # A submission that is cut short could leave a batch that can't be told from another's.
        record = await asyncio.shield(submission.advance(time.time() >= due.cancel_at, due.name))
        if record is None or record.state == "closed":
            return Outcome(value=record and record.again)
    if (now := time.time()) > began + _LONGEST or submission.locked_out:
        return Outcome()
    wait = min(max((now - began) / 4, 0.25), due.poll)
    raise ApplicationError(
        f"waiting for the batch {(record and record.id) or work.record}",
        next_retry_delay=timedelta(seconds=min(wait, max(abs(due.cancel_at - now), 0.25))),
        category=ApplicationErrorCategory.BENIGN,
    )


async def _end(work: BatchWork, call: Call, store: BatchStore) -> Outcome:
    """Whether all have ended. It counts nothing, so it is safe to cancel."""
    ending = (Submission(name, call).end(CANCELLING) for name in await store.open_records())
    return Outcome(value=all(await asyncio.gather(*ending)))


async def _settle(work: BatchWork, call: Call, store: BatchStore) -> Outcome:
    """Its spend is that of the answers that were paid for, and that no call has taken."""
    due, info, ended = work.due, activity.info(), [False]
    me, records = f"{info.workflow_run_id}/{info.activity_id}", await store.records()
    own = {name: each for name, each in records.items() if due.name in ("", each.due)}
    with suppress(TimeoutError):
        async with asyncio.timeout(max(due.poll, 3 * _LAST_LOOK)):
            ended = await asyncio.gather(*(Submission(n, call).end(_LAST_LOOK) for n in own))
    # What an open one will have finished is not known yet.
    spend = Spend(usage=Usage(estimated=not all(ended)))
    models = {id: record.model for record in own.values() for id in record.ids}
    async for id, answer in store.answers(models):
        if answer and not answer.taken and answer.counted_by in ("", me):
            await has_price(models[id], call.services.settings)
            with suppress(Failure):
                answer.counted_by = ""
                read(models[id], answer, _NO_REQUEST, call)
                spend, answer.counted_by = spend + call.meter(), me
                await store.put_answer(id, answer)
    await store.sync()
    for folder in {due.name, *(record.due for record in own.values())} - {""}:
        for name in await store.names(folder):
            await store.remove(name)
    return Outcome(spend=spend)


_ACTIONS = {"gather": _gather, "plan": _plan, "follow": _follow, "settle": _settle, "end": _end}
