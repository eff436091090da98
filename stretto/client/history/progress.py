"""What a run has done so far, with its children and the runs that it resumed. Changes nothing."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from stretto.activities.storage.blobs import Blobs
from stretto.client.connection import Connection
from stretto.client.history.family import walk
from stretto.client.history.histories import LiveHistories
from stretto.client.history.journal import whole
from stretto.client.history.records import CallEnded, ChildLost, Reset, Started
from stretto.core.data.errors import RunNotFound
from stretto.core.data.files import File
from stretto.core.data.usage import UNKNOWN, Usage
from stretto.core.wire.calls import FREE_KINDS, Outcome
from stretto.core.wire.runs import Journal


@dataclass(frozen=True)
class Progress:
    calls: int
    """The finished calls that a resume can reuse."""
    usage: Usage
    files: list[File]
    """Those that its calls made, oldest first."""


async def progress(connection: Connection, id: str, run_id: str | None) -> Progress:
    finished: set[str] = set()
    files: dict[tuple[str | None, str, str], File] = {}
    usage, before_reset = Usage(), []

    def take(key: str, outcome: Outcome) -> None:
        finished.add(key)
        if isinstance(outcome.value, dict):
            for file in map(File.model_validate, outcome.value.get("files", ())):
                if file.source:  # the others are inputs that a step handed on
                    files.setdefault((file.source, file.path, file.blob), file)

    async for record in walk(LiveHistories(connection.temporal), id, run_id):
        match record:
            case Started(request) if request.journal and not request.parent:
                async for journal, is_root in _journals(connection.blobs, request.journal, True):
                    usage += journal.spent.usage if is_root else Usage()
                    for key, outcome in journal.calls.items():
                        take(key, outcome)
            case CallEnded(kind, note, outcome) if kind not in FREE_KINDS:
                usage += outcome.spend.usage
                if outcome.error is None:
                    take(note.key, outcome)
            case ChildLost():
                usage += UNKNOWN
            case Reset() if record.id == id:
                with suppress(RunNotFound):
                    before_reset = [await progress(connection, id, record.run_id)]
    own = Progress(len(finished), usage, list(files.values()))
    # A reset drops calls from history, but they are paid for, and come back from their receipts.
    return max([own, *before_reset], key=lambda each: each.calls)


async def _journals(blobs: Blobs, blob: str, is_root: bool) -> AsyncIterator[tuple[Journal, bool]]:
    journal = await whole(blobs, await blobs.get(blob))
    yield journal, is_root
    for child in journal.children.values():
        async for each in _journals(blobs, child, False):
            yield each
