"""Takes a run out of one server as a file, and carries it on from there on another."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from stretto.activities.storage.blobs import receipts_folder
from stretto.client.archive.export_file import RECEIPT, Export, Listed, Manifest, reading, writing
from stretto.client.connection import Connection
from stretto.client.history.family import family
from stretto.client.history.histories import Histories, LiveHistories, start_of
from stretto.client.history.reach import Reach
from stretto.client.history.records import Started
from stretto.core.data.errors import RunNotFound, StepError, UsageError


async def export_run(connection: Connection, id: str, path: str | os.PathLike[str]) -> Manifest:
    source, blobs = LiveHistories(connection.temporal), connection.blobs
    run_ids = await source.runs_up_to(await source.describe(id))
    started = await _root_of(source, id, run_ids[-1], "exported")
    reach = Reach(blobs, source.converter)
    workflows, receipts = [], {}
    with writing(Path(path), blobs.sealing) as draft:
        async for workflow in family(source, id, run_ids):
            await reach.add_workflow(workflow)
            history = await draft.add(workflow.encoded)
            workflows.append(Listed(id=workflow.id, run_id=workflow.run_id, history=history))
        # They answer for the calls that finished on a worker which died before it could say so.
        folder = receipts_folder(started.lineage)
        for key in await blobs.patiently(blobs.store.list, folder):
            call = key.removeprefix(f"{folder}/")
            if re.match(RECEIPT, call) and (receipt := await blobs.noted(key)):
                reach.add(receipt)
                receipts[call] = await draft.add(receipt)
        manifest = Manifest(
            format="stretto-export",
            version=1,
            id=id,
            run_ids=[each.run_id for each in workflows if each.id == id],
            workflows=workflows,
            blobs=[await draft.add(content) async for _, content in reach.blobs()],
            receipts=receipts,
            missing=sorted(reach.missing),
        )
        await draft.finish(manifest)
    return manifest


@asynccontextmanager
async def unpacked(
    connection: Connection, path: str | os.PathLike[str], id: str | None
) -> AsyncIterator[tuple[Export, str, bool]]:
    """The file, with its blobs in the store; its id here; and whether the server has that run."""
    live = LiveHistories(connection.temporal)
    with reading(path, live.converter) as export:
        manifest = export.manifest
        started = await _root_of(export, manifest.id, manifest.run_ids[-1], "resumed")
        id, lineage = id or manifest.id, started.lineage
        await _unpack(export, lineage, connection)
        try:
            here = (await start_of(live, id, None)).lineage
        except RunNotFound:
            here = None
        if here not in (None, lineage):
            raise UsageError(f'this server has another run "{id}". Give {path} a new id.')
        yield export, id, here is not None


async def _root_of(source: Histories, id: str, run_id: str, done: str) -> Started:
    """Refuses a child workflow, which means nothing without its run."""
    try:
        started = await start_of(source, id, run_id)
    except StepError as error:
        raise UsageError(f'run "{id}" can\'t be {done}: {error}') from None
    if parent := started.request.parent:
        raise UsageError(f'"{id}" is part of the run "{parent.root}", which can be {done} whole.')
    return started


async def _unpack(export: Export, lineage: str, connection: Connection) -> None:
    blobs = connection.blobs
    for name in export.manifest.blobs:
        await blobs.put(export.content(name))
    for call, name in export.manifest.receipts.items():
        key = f"{receipts_folder(lineage)}/{call}"
        if not await blobs.noted(key):
            await blobs.note(key, export.content(name))
