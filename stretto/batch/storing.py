"""Puts a file's rows into blobs, a shard in each, so that no workflow holds them all."""

import json
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import pydantic_core

from stretto.activities.storage.blobs import Blobs
from stretto.batch.columns import Columns
from stretto.batch.reading import read_rows
from stretto.core.data.errors import StepError, UsageError
from stretto.core.data.plain import digest
from stretto.core.data.values import Value
from stretto.core.wire.plans import Plan
from stretto.core.wire.shards import (
    MAX_ROWS,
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
    """Reads the whole file before it stores anything. Raises `UsageError` for a fault in it."""
    with tempfile.TemporaryFile() as spool:
        places = dict(_spooled(path, key, columns, spool))
        if not places:
            raise UsageError(f"{path} has no rows. Put one on each line, below a CSV's header.")
        seating: ShardRows = json.loads(await blobs.get(earlier.seating)) if earlier else []
        size = shard_size(step, len(places), spool.tell(), concurrency)
        seating, shards = assign_rows(seating, places, size), []
        for ids in seating:
            jobs = [_line_at(spool, at) for at in sorted(places[id] for id in ids if id in places)]
            content = b'{"size":%d,"jobs":[%b]}' % (len(jobs), b",".join(jobs))
            shards.append(Shard(size=len(jobs), blob=await blobs.put(content)))
    stored = await blobs.put(pydantic_core.to_json(seating))
    return Batch(concurrency=concurrency, shards=shards, seating=stored, key=key)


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


def _spooled(
    path: Path, key: str | None, columns: Columns, spool: IO[bytes]
) -> Iterator[tuple[str, int]]:
    """Each row's id, and where its job is in the spool."""
    names = Names("line")
    try:
        for index, (line, given, row) in enumerate(read_rows(path, key, columns)):
            if index == MAX_ROWS:
                raise UsageError(f"{path} has over {MAX_ROWS:,} rows. Split it at line {line}.")
            named = (index + 1, names.unkeyed(row)) if key is None else names.keyed(given, line)
            yield named[1], spool.tell()
            spool.write(pydantic_core.to_json([index, *named, row], inf_nan_mode="strings") + b"\n")
    except StepError as error:
        raise UsageError(f"{path}, {error}") from None


def _line_at(spool: IO[bytes], place: int) -> bytes:
    spool.seek(place)
    return spool.readline()
