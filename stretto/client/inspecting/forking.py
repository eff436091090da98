"""A resume under a new id, which leaves the original as it is."""

import asyncio
import json
import time
import uuid
from typing import Any

from temporalio.exceptions import WorkflowAlreadyStartedError

from stretto.activities.runtime.leases import TERM, Lease
from stretto.activities.storage.blobs import Blobs, receipt_key
from stretto.client.connection import Connection
from stretto.client.handle import Handle
from stretto.client.history.histories import LiveHistories, start_of
from stretto.client.history.journal import whole, write_journal
from stretto.client.resuming import Resume
from stretto.core.data.errors import UsageError
from stretto.core.data.usage import NOTHING
from stretto.core.wire.calls import FORKED, origin_of
from stretto.core.wire.runs import PRIOR, Conversation


class Fork(Resume):
    async def start(self) -> Handle[Any]:
        request, launcher = await self._request(None), self.client.launcher
        blobs = self.client.connection.blobs
        own: dict[str, Any] = {"lineage": forked(self.last.lineage)}
        if so_far := request.conversation:  # it sees what came before, but is no turn itself
            journal = json.loads(await blobs.get(request.journal or ""))
            waited = journal.get("decisions", {}).get(PRIOR) or {"prior": so_far.prior}
            own["conversation"] = Conversation(prior=waited["prior"], named=False)
        try:
            return await launcher.launch(
                self.id, request.model_copy(update=own), self.step, self.task_queue
            )
        except WorkflowAlreadyStartedError:
            raise UsageError(f'run "{self.id}" exists. Resume it, or choose a new id.') from None

    async def _journal(self, run_ids: list[str], drafts: dict[str, bytes] | None) -> str:
        return await inherited(self.client.connection, self.was, run_ids)


def forked(lineage: str) -> str:
    """A lineage with receipts of its own, so that no fork gets or overwrites another's answer."""
    return origin_of(lineage) + FORKED + uuid.uuid4().hex


async def inherited(connection: Connection, id: str, run_ids: list[str]) -> str:
    """The journal of these runs, for another lineage: one that has spent nothing yet."""
    source, blobs = LiveHistories(connection.temporal), connection.blobs
    drafts: dict[str, bytes] = {}
    unfinished: set[str] = set()

    async def copied(blob: str) -> str:
        journal = await whole(blobs, drafts.get(blob) or await blobs.get(blob))
        unfinished.update(journal.acted.keys() - journal.calls.keys() - journal.effects.keys())
        children = {key: await copied(child) for key, child in journal.children.items()}
        fields = {"spent": NOTHING, "charged": {}, "wasted": {}, "children": children}
        copy = journal.model_copy(update=fields)
        return await blobs.put(copy.model_dump_json(exclude_defaults=True).encode())

    blob = await copied(await write_journal(source, blobs, id, run_ids, drafts))
    if not unfinished:
        return blob
    # A function may run on after its run has ended, and the fork won't see its receipt.
    lineage = (await start_of(source, id, run_ids[-1])).lineage
    if not all(await asyncio.gather(*(_ends(blobs, lineage, key) for key in unfinished))):
        raise UsageError(f'a function of run "{id}" is still running. Fork it once that has ended.')
    return await copied(await write_journal(source, blobs, id, run_ids, drafts))


async def _ends(blobs: Blobs, lineage: str, key: str) -> bool:
    """Waits long enough for the lease of a worker that has died to lapse."""
    lease, until = Lease(blobs, receipt_key(lineage, key), lambda: NOTHING), time.time() + TERM + 1
    while (alive := (await lease.holder()).alive) and time.time() < until:
        await asyncio.sleep(0.2)
    return not alive
