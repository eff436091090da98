"""An evaluation's cases, from a file, a list or recorded runs."""

import asyncio
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from stretto.batch.cells import BY_VALUE, Column, plain_type
from stretto.batch.columns import Columns, bare
from stretto.batch.reading import read_rows, unit_of
from stretto.client.connection import Connection
from stretto.client.history.following import follow_rows
from stretto.client.history.format_1 import has_old_keys
from stretto.client.history.histories import LiveHistories, end_of, start_of
from stretto.client.history.journal import write_journal
from stretto.core.data.errors import UsageError, listed, suggest
from stretto.core.data.plain import Json, digest
from stretto.core.data.values import Value, to_json
from stretto.core.steps.step import Step
from stretto.core.wire.runs import Journal
from stretto.core.wire.shards import MAX_ROWS, Batch, Names, Shard
from stretto.core.wire.trials import Case

Given = str | os.PathLike[str] | Iterable[Any]
MAX_RUNS, _AT_ONCE = 500, 8


async def given_cases(
    connection: Connection, given: Given, step: Step[Any, Any], expect: str | None, hint: Any
) -> list[Case]:
    """`hint` is the type of what is expected. Raises `UsageError`."""
    columns, names, cases = Columns(step.input_type, {expect: hint} if expect else {}), Names(), []
    if expect and any(bare(expect) == bare(keys[0]) for keys in columns.needed):
        raise UsageError(f'"{step.name}" needs "{expect}" as input, so that can\'t be expected.')
    rows, column = list(_rows(given, expect, columns)), Column(kind := plain_type(hint))
    if not 0 < len(rows) <= MAX_ROWS:
        raise UsageError(f"there are {len(rows):,} cases. Give 1 to {MAX_ROWS:,}.")
    for _, expected, _ in rows:
        column.see(expected)
    for name, expected, row in rows:
        if expect:
            if expected == "" or (expected is None and hint is kind is not Any):
                raise UsageError(f'{name} has nothing in "{expect}". Fill it in, or drop the case.')
            if kind in BY_VALUE and expected is not None:
                try:
                    expected = column.read(expected, decimal_point=columns.decimal_point)
                except ValueError as error:
                    raise UsageError(f'{name}, column "{expect}": {error}.') from None
            hidden = (bare(expect), bare(columns.name(expect)))
            if not (row := {k: cell for k, cell in row.items() if bare(str(k)) not in hidden}):
                raise UsageError(f'{name} has only "{expect}". Add a column with the input.')
        if step.input_type in (str, int, float) and isinstance(row, dict) and len(row) == 1:
            row = columns.read(next(iter(row.values())), name)
        value = await connection.blobs.put_value(row)
        id = names.unkeyed(value.key)
        cases.append(Case(id=id, name=name, input=value, expected=to_json(expected), salt=id))
    return cases


def _rows(given: Given, expect: str | None, columns: Columns) -> Iterator[tuple[str, Json, Any]]:
    if isinstance(given, str | os.PathLike):
        unit = unit_of(path := Path(given))
        for number, cell, row in read_rows(path, expect, columns):
            name = cell if unit == "file" and not expect else f"{unit} {number}"
            yield name, expect and cell, row
        return
    rows = [given] if isinstance(given, dict) else listed(given, "`cases`")
    for number, row in enumerate(rows, 1):
        cells = row if isinstance(row, dict) else {}
        if expect and expect not in cells:
            hint = suggest(expect, cells) or " Make it a dict."
            raise UsageError(f'case {number} has no "{expect}".{hint}')
        yield f"case {number}", expect and cells[expect], row


async def recorded_cases(connection: Connection, ids: Sequence[str], step: str) -> list[Case]:
    """What a run gave is what is expected. Each completed row of a batch is a case."""
    if not 0 < len(ids) <= MAX_RUNS:
        raise UsageError(f'there are {len(ids)} runs of "{step}" to take. Name 1 to {MAX_RUNS}.')
    ids, cases = list(dict.fromkeys(ids)), []
    for first in range(0, len(ids), _AT_ONCE):
        reads = (_cases_of(connection, id, step) for id in ids[first : first + _AT_ONCE])
        for found in await asyncio.gather(*reads, return_exceptions=True):
            if isinstance(found, BaseException):  # of the first run in their order that has a fault
                raise found
            cases += found
    if not cases:
        raise UsageError("no row of these runs has completed. Resume them, or name others.")
    return cases


async def _cases_of(connection: Connection, id: str, step: str) -> list[Case]:
    source, blobs, cases = LiveHistories(connection.temporal), connection.blobs, []
    run_id = (await source.describe(id)).run_id
    started, ended = await start_of(source, id, run_id), await end_of(source, id, run_id)
    request, is_batch = started.request, started.request.value.form == "batch"
    if request.name != step or request.parent:
        raise UsageError(f'run "{id}" is not a run of "{step}". Leave it out.')
    if ended is None or (ended.result.error and not is_batch):
        raise UsageError(f'run "{id}" has not completed. Resume it, or leave it out.')
    journal = await write_journal(source, blobs, id, [run_id], None)
    like = request.model_dump(include={"values", "redo"}, exclude_defaults=True)
    like["lineage"] = started.lineage
    like["old_keys"] = await has_old_keys(source, id, run_id, request)
    if not is_batch:
        prior, output = request.conversation and request.conversation.prior, ended.result.output
        own: Json = {"id": digest(run_id), "like": like | {"journal": journal}}
        return [Case(name=id, input=request.value, expected=output, prior=prior, **own)]
    rows: list[Json] = []
    await follow_rows(source, id, run_id, step, rows.append)
    outputs = {row["index"]: row["output"] for row in rows if not row["error"]}
    children = Journal.model_validate_json(await blobs.get(journal)).children
    for number, shard in enumerate(Batch.model_validate(request.value.data).shards):
        shard = Shard.model_validate_json(await blobs.get(shard.blob or ""))
        cases += [
            Case(
                id=digest(run_id, row),
                name=f"{id}, row {key}",
                input=Value.of_row(data, shard.origins.get(index)),
                expected=outputs[index],
                salt=digest("", row),
                path=step,
                like=like | {"journal": children.get(digest("shard", "", number))},
            )
            for index, key, row, data in shard.jobs
            if index in outputs
        ]
    return cases
