"""How far a run has got, with its children and the runs that it resumed. Changes nothing."""

from dataclasses import dataclass

from stretto.client.connection import Connection
from stretto.client.history.histories import LiveHistories, records
from stretto.client.history.records import CallEnded, ChildStarted, Started
from stretto.core.data.errors import RunNotFound
from stretto.core.data.usage import UNKNOWN, Usage
from stretto.core.wire.calls import FREE_KINDS
from stretto.core.wire.runs import Journal


@dataclass(frozen=True)
class Progress:
    calls: int
    """The finished calls that a resume can reuse."""
    usage: Usage


async def progress(connection: Connection, id: str, run_id: str | None) -> Progress:
    source = LiveHistories(connection.temporal)
    finished: set[tuple[str, str]] = set()

    async def recall(blob: str, owner: str) -> Usage:
        journal = Journal.model_validate_json(await connection.blobs.get(blob))
        finished.update((owner, key) for key in journal.calls)
        for key, child in journal.children.items():
            await recall(child, f"{owner}/{key}")
        return journal.spent.usage

    async def read(id: str, run_id: str | None, owner: str) -> Usage:
        usage = Usage()
        async for record in records(source, id, run_id):
            match record:
                case Started(request) if request.parent:
                    owner += f"/{request.parent.key}"
                case Started(request) if request.journal:
                    usage += await recall(request.journal, owner)
                case CallEnded(kind, note, outcome) if kind not in FREE_KINDS:
                    usage += outcome.spend.usage
                    if outcome.error is None:
                        finished.add((owner, note.key))
                case ChildStarted(child, str(child_run)):
                    try:
                        usage += await read(child, child_run, owner)
                    except RunNotFound:  # past the server's retention
                        usage += UNKNOWN
        return usage

    usage = await read(id, run_id, "")
    return Progress(len(finished), usage)
