"""Puts a file's rows into blobs, a shard in each, so that no workflow holds them all."""

import json
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, NamedTuple

import pydantic_core

from stretto.activities.storage.blobs import Blobs
from stretto.batch.columns import Columns
from stretto.batch.reading import read_rows, unit_of
from stretto.core.data.errors import StepError, UsageError
from stretto.core.data.files import File
from stretto.core.data.origins import Origin
from stretto.core.data.plain import digest
from stretto.core.data.sampling import Sample, length_of
from stretto.core.data.values import Value
from stretto.core.wire.plans import Plan
from stretto.core.wire.shards import (
    Batch,
    Job,
    Names,
    Shard,
    ShardRows,
    assign_rows,
    shard_size,
)


class Overlap(NamedTuple):
    kept: int
    """How many of an earlier batch's rows are still there, unchanged."""
    same: dict[str, int]
    """Today's index, by key, of those whose key is unchanged too."""


async def store_rows(
    blobs: Blobs,
    path: Path,
    key: str | None,
    columns: Columns,
    step: Plan | None,
    concurrency: int,
    earlier: Batch | None,
) -> Batch:
    """Reads the whole file before it stores any row. Raises `UsageError` for a fault in it."""
    with tempfile.TemporaryFile() as spool:
        places, origins = await _spooled(blobs, path, key, columns, spool)
        if not places:
            raise UsageError(f"{path} has no rows. A table needs them below its header.")
        seating: ShardRows = json.loads(await blobs.get(earlier.seating)) if earlier else []
        size = shard_size(step, len(places), spool.tell(), concurrency)
        seating, shards = assign_rows(seating, places, size), []
        for ids in seating:
            jobs = [_line_at(spool, at) for at in sorted(places[id] for id in ids if id in places)]
            content = b'{"size":%d,"jobs":[%b]}' % (len(jobs), b",".join(jobs))
            if known := dict(origins[id] for id in ids if id in origins):
                content = b'%b,"origins":%b}' % (content[:-1], pydantic_core.to_json(known))
            shards.append(Shard(size=len(jobs), blob=await blobs.put(content)))
    stored = await blobs.put(pydantic_core.to_json(seating))
    return Batch(concurrency=concurrency, shards=shards, seating=stored, key=key)


async def with_sample(blobs: Blobs, batch: Batch, size: int) -> Batch:
    """Each row stays in its own shard, where a resume for the rest finds its calls."""
    lengths = {job[0]: length_of(job[3]) async for job in stored_jobs(blobs, batch)}
    sample, shards = Sample.of([lengths[index] for index in range(batch.rows)], size), []
    for shard in batch.shards:
        stored = json.loads(await blobs.get(shard.blob or ""))
        jobs = [job for job in stored["jobs"] if job[0] in sample.lengths]
        content = pydantic_core.to_json(stored | {"size": len(jobs), "jobs": jobs})
        shards.append(Shard(size=len(jobs), blob=await blobs.put(content) if jobs else None))
    return batch.model_copy(update={"sample": sample, "sampled": shards})


def as_input(batch: Batch) -> Value:
    """With an identity that mended and added rows leave as it is, so that the run can resume."""
    return Value(data=batch.model_dump(exclude_defaults=True), form="batch", identity="rows")


async def stored_jobs(blobs: Blobs, batch: Batch) -> AsyncIterator[Job]:
    for shard in batch.shards:
        assert shard.blob
        for job in Shard.model_validate_json(await blobs.get(shard.blob)).jobs:
            yield job


async def compare(blobs: Blobs, earlier: Batch, batch: Batch) -> Overlap:
    before = {id: (str(key), digest(row)) async for _, key, id, row in stored_jobs(blobs, earlier)}
    kept, same = 0, {}
    async for index, key, id, row in stored_jobs(blobs, batch):
        if id in before and before[id][1] == digest(row):
            kept += 1
            if before[id][0] == str(key):
                same[str(key)] = index
    return Overlap(kept, same)


async def _spooled(
    blobs: Blobs, path: Path, key: str | None, columns: Columns, spool: IO[bytes]
) -> tuple[dict[str, int], dict[str, tuple[int, Origin]]]:
    """By each row's id: where its job is in the spool and, of a `File`, its index and origin."""
    names, places, origins = Names(unit_of(path)), {}, {}
    try:
        for index, (line, given, row) in enumerate(read_rows(path, key, columns)):
            unkeyed = key is None and given is None
            named = (index + 1, names.unkeyed(row)) if unkeyed else names.keyed(given, line)
            if isinstance(row, File):
                value = await blobs.put_value(row)
                row, origins[named[1]] = value.data, (index, value.origin)
            places[named[1]] = spool.tell()
            spool.write(pydantic_core.to_json([index, *named, row], inf_nan_mode="strings") + b"\n")
    except StepError as error:
        raise UsageError(f"{path}, {error}") from None
    return places, origins


def _line_at(spool: IO[bytes], place: int) -> bytes:
    spool.seek(place)
    return spool.readline()
