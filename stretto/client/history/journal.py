"""Reads what earlier runs finished into the journal that a resumed run starts from."""

import asyncio

from stretto.activities.storage.blobs import Blobs
from stretto.client.history.histories import Histories, records
from stretto.client.history.records import CallEnded, ChildStarted, Closed, Record, Started
from stretto.core.data.errors import RunNotFound
from stretto.core.data.usage import NOTHING, Spend
from stretto.core.wire.calls import FREE_KINDS, Answer, LogEntry
from stretto.core.wire.runs import Journal

_AT_ONCE = 8


class JournalWriter:
    """Each run starts from the journal of those before it, so the latest one knows them all."""

    def __init__(self, source: Histories, blobs: Blobs) -> None:
        self._source = source
        self._blobs = blobs

    async def write(self, id: str, run_ids: list[str]) -> str:
        """The journal's blob. Whatever of these runs is still open is stopped first."""
        blob = None
        for run_id in run_ids:
            _, blob, _ = await self._add(id, run_id, blob)
        assert blob
        return blob

    async def _add(self, id: str, run_id: str, earlier: str | None) -> tuple[str, str, Spend]:
        """The workflow's key in its parent, its journal's blob, and what it added to the bill."""
        read = await self._closed(id, run_id)
        assert isinstance(read[0], Started)
        request = read[0].request
        journal = Journal(version=1)
        if start := request.journal or earlier:
            journal = Journal.model_validate_json(await self._blobs.get(start))
        spent = _take_in(journal, read)
        children = list({r.id: r for r in read if isinstance(r, ChildStarted)}.values())
        for first in range(0, len(children), _AT_ONCE):
            batch = children[first : first + _AT_ONCE]
            for added in await asyncio.gather(*map(self._add_child, batch)):
                if added:
                    journal.children[added[0]] = added[1]
                    spent += added[2]
        journal = journal.model_copy(update={"spent": journal.spent + spent})
        blob = await self._blobs.put(journal.model_dump_json(exclude_defaults=True).encode())
        return request.parent.key if request.parent else "", blob, spent

    async def _add_child(self, child: ChildStarted) -> tuple[str, str, Spend] | None:
        if child.run_id is None:  # it may have started without its parent hearing of it
            await self._source.stop(child.id, None)
            return None
        try:
            return await self._add(child.id, child.run_id, None)
        except RunNotFound:  # past the server's retention
            return None

    async def _closed(self, id: str, run_id: str) -> list[Record]:
        read = [record async for record in records(self._source, id, run_id)]
        if isinstance(read[-1], Closed):
            return read
        await self._source.stop(id, run_id)
        return [record async for record in records(self._source, id, run_id)]


def _take_in(journal: Journal, read: list[Record]) -> Spend:
    spent = NOTHING
    for record in read:
        match record:
            case CallEnded(kind, note, outcome) if kind not in FREE_KINDS:
                spent += outcome.spend
                if outcome.error is None:
                    journal.calls[note.key] = outcome
                elif outcome.spend != NOTHING:
                    journal.wasted[note.key] = journal.wasted.get(note.key, NOTHING) + outcome.spend
            case LogEntry(type="decision", data=decision):
                journal.decisions[decision["key"]] = decision["value"]
            case Answer():
                journal.answers.setdefault(record.id, record)
            case LogEntry(type="approval_resolved", data=answer):
                # A denial that a run has acted on is spent: a resume asks again.
                journal.answers.pop(answer["id"], None)
                if answer["approved"]:
                    journal.answers[answer["id"]] = Answer.model_validate(answer)
    return spent
