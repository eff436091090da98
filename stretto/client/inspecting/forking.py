"""What a fork takes from its original, which stays as it is."""

import asyncio
import shlex
import time
import uuid

from stretto.activities.models.batches.store import BatchStore
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.leases import TERM, Lease
from stretto.activities.storage.blobs import Blobs, receipt_key
from stretto.client.connection import Connection
from stretto.client.history.histories import LiveHistories
from stretto.client.history.journal import whole, write_journal
from stretto.client.history.records import Started
from stretto.client.inspecting.contents import REQUESTS, kept_requests
from stretto.core.data.errors import UsageError
from stretto.core.data.plain import Json
from stretto.core.data.usage import NOTHING
from stretto.core.wire.calls import FORKED, CallNote, origin_of
from stretto.workers.plugin import StrettoPlugin


async def forked(plugin: StrettoPlugin, id: str, last: Started, *, has_keys: bool) -> str:
    """A lineage with receipts of its own, so that no fork gets or overwrites another's answer.

    It starts with the answers of the original's batches that no call has taken.
    """
    lineage = origin_of(last.lineage) + FORKED + uuid.uuid4().hex
    notes = (CallNote(run=id, lineage=each, key="", path="") for each in (last.lineage, lineage))
    original, fork = (Call(note, plugin.services) for note in notes)
    old, new, original.values = BatchStore(original), BatchStore(fork), last.request.values
    for name, record in (await old.open_records()).items():
        if record.id or record.sent_at:
            from stretto.activities.models.batches.submission import Submission

            async with plugin.serving():  # a batch that has ended is collected
                now = has_keys and record.id and await Submission(name, original).advance(False)
            if not now or now.state == "open":
                raise UsageError(
                    f'run "{id}" has a batch at the provider, whose answers a fork would pay for '
                    f"again. Finish the run first: stretto resume {shlex.quote(id)}"
                    + "\n  Or fork it once that batch has ended."
                    * bool(now)
                )
    names = [name.removeprefix("answers/") for name in await old.names("answers")]
    async for name, answer in old.answers(names):
        if answer and not answer.taken:  # it is on the original's bill
            await new.put_answer(name, answer.model_copy(update={"counted_by": id}))
    await new.sync()
    return lineage


async def inherited(connection: Connection, id: str, run_ids: list[str], lineage: str) -> str:
    """The journal of these runs, for another lineage: one that has spent nothing yet."""
    source, blobs = LiveHistories(connection.temporal), connection.blobs
    drafts: dict[str, bytes] = {}
    unfinished: set[str] = set()
    requests = {REQUESTS: await kept_requests(connection, id)}

    async def copied(blob: str, decisions: dict[str, Json]) -> str:
        journal = await whole(blobs, drafts.get(blob) or await blobs.get(blob))
        unfinished.update(journal.acted.keys() - journal.calls.keys() - journal.effects.keys())
        children = {key: await copied(child, {}) for key, child in journal.children.items()}
        fields = {"spent": NOTHING, "charged": {}, "wasted": {}, "children": children}
        copy = journal.model_copy(update={**fields, "decisions": journal.decisions | decisions})
        return await blobs.put(copy.model_dump_json(exclude_defaults=True).encode())

    blob = await copied(await write_journal(source, blobs, id, run_ids, drafts), requests)
    if not unfinished:
        return blob
    # A function may run on after its run has ended, and the fork won't see its receipt.
    if not all(await asyncio.gather(*(_ends(blobs, lineage, key) for key in unfinished))):
        raise UsageError(f'a function of run "{id}" is still running. Fork it once that has ended.')
    return await copied(await write_journal(source, blobs, id, run_ids, drafts), requests)


async def _ends(blobs: Blobs, lineage: str, key: str) -> bool:
    """Waits long enough for the lease of a worker that has died to lapse."""
    lease, until = Lease(blobs, receipt_key(lineage, key), lambda: NOTHING), time.time() + TERM + 1
    while (alive := (await lease.holder()).alive) and time.time() < until:
        await asyncio.sleep(0.2)
    return not alive
