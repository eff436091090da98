"""The files that a run's calls made, also those that a resume reused."""

from collections.abc import AsyncIterator

from stretto.activities.storage.blobs import Blobs
from stretto.client.history.histories import Histories, records
from stretto.client.history.records import CallEnded, ChildStarted, Started
from stretto.core.data.errors import RunNotFound
from stretto.core.data.files import File
from stretto.core.wire.calls import Outcome
from stretto.core.wire.runs import Journal


async def artifacts(source: Histories, blobs: Blobs, id: str, run_id: str | None) -> list[File]:
    found: dict[tuple[str | None, str, str], File] = {}
    async for outcome in _outcomes(source, blobs, id, run_id, root=True):
        if isinstance(outcome.value, dict):
            for file in map(File.model_validate, outcome.value.get("files", ())):
                if file.source:  # the others are inputs that a step handed on
                    found.setdefault((file.source, file.path, file.blob), file)
    return list(found.values())


async def _outcomes(
    source: Histories, blobs: Blobs, id: str, run_id: str | None, *, root: bool
) -> AsyncIterator[Outcome]:
    try:
        async for record in records(source, id, run_id):
            match record:
                case Started(request) if root and request.journal:
                    async for outcome in _remembered(blobs, request.journal):
                        yield outcome
                case CallEnded(outcome=outcome):
                    yield outcome
                case ChildStarted(child, str(child_run)):
                    async for outcome in _outcomes(source, blobs, child, child_run, root=False):
                        yield outcome
    except RunNotFound:
        if root:  # a child may be past the server's retention
            raise


async def _remembered(blobs: Blobs, blob: str) -> AsyncIterator[Outcome]:
    journal = Journal.model_validate_json(await blobs.get(blob))
    for outcome in journal.calls.values():
        yield outcome
    for child in journal.children.values():
        async for outcome in _remembered(blobs, child):
            yield outcome
