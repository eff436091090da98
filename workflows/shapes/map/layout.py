"""Run a step on each row of a list: here if they are few, or else in child workflows."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stretto.core.code import registry
from stretto.core.code.typed import restore
from stretto.core.data.errors import ErrorInfo, StepError
from stretto.core.data.failures import RunFailed, describe
from stretto.core.data.files import File
from stretto.core.data.origins import Origin, joined, part_of
from stretto.core.data.plain import Data, Json, as_text
from stretto.core.data.results import Result
from stretto.core.data.sampling import Sample, length_of
from stretto.core.data.values import Value, folder_names, to_json
from stretto.core.wire.plans import MapPlan, Plan
from stretto.core.wire.shards import (
    MAX_ROWS,
    SHARD_SLOTS,
    Batch,
    Job,
    Key,
    Names,
    Report,
    Shard,
    ShardRows,
    assign_rows,
    most_rows,
    shard_size,
)
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.map.rows import Rows, row_of, rows_are
from stretto.workflows.shapes.map.shards import Shards, work_on_shard

MAX_SHARED_FILES = 100
_ROWS_PER_TASK = 4000
_BLOB = re.compile(r"sha256:[0-9a-f]{64}")


class _Layout(Data):
    """What a resumed run needs in order to find each row's calls, even in a changed list."""

    salt: str
    seating: ShardRows = []
    journal: str | None = None
    """Has the calls from the time when the rows were too few for shards."""


async def map(plan: MapPlan, value: Value, scope: Scope) -> Result[Any]:
    if value.form == "shard":
        return await work_on_shard(plan, value, scope)
    async with scope.calls.batches.within(scope, plan.within, plan, value):
        return await _map(plan, value, scope)


async def _map(plan: MapPlan, value: Value, scope: Scope) -> Result[Any]:
    if value.form == "batch":
        return await _batch(plan, Batch.model_validate(value.data), scope)
    rows = value.data if isinstance(value.data, list) else restore(value.data, list)
    whole, common = await _named(plan, rows, value, scope)
    layout = _layout(plan, whole.jobs, scope)
    rows_are(scope, layout.salt, whole.jobs, here=not layout.seating, loose=False)
    if sample := plan.sample and await _sample(rows, plan.sample, scope):
        whole = whole.model_copy(update={"jobs": [whole.jobs[index] for index in sample.lengths]})
    if layout.seating:
        shards = Shards(plan, scope, common, layout.salt, layout.journal, keep=True)
        reports = await shards.run(list(_divided(whole, layout.seating)))
    else:
        work = Rows(plan, scope, common, layout.salt, whole, keep=True)
        reports = [await work.run(plan.concurrency)]
    if sample:
        _estimate(plan, sample, reports, scope)
    return _listed(plan, whole.jobs, reports, scope)


def over_batch(step: Plan, value: Value) -> MapPlan:
    """The plan of a run whose input is a file of rows."""
    concurrency, sample = value.data["concurrency"], value.data.get("sample")
    size = sample and len(sample["lengths"])
    return MapPlan(kind="map", name=step.name, step=step, concurrency=concurrency, sample=size)


async def _batch(plan: MapPlan, batch: Batch, scope: Scope) -> Result[Any]:
    shards = Shards(plan, scope, Value(), scope.ambient.salt, None, keep=False)
    reports = await shards.run(batch.sampled or batch.shards)
    rows = plan.sample or batch.rows
    if batch.sample:
        _estimate(plan, batch.sample, reports, scope)
    completed = sum(report.completed for report in reports)
    failed = sum(report.failed for report in reports)
    return _end(
        plan, {"rows": rows, "completed": completed, "failed": failed}, rows, reports, scope
    )


async def _sample(rows: list[Json], size: int, scope: Scope) -> Sample:
    lengths: list[int] = []
    for first in range(0, len(rows), _ROWS_PER_TASK):
        if first:
            await scope.calls.pause()
        lengths += [length_of(row) for row in rows[first : first + _ROWS_PER_TASK]]
    return Sample.of(lengths, size)


def _estimate(plan: MapPlan, sample: Sample, reports: list[Report], scope: Scope) -> None:
    measured = sorted(each for report in reports for each in report.measured)
    scope.result.estimate = sample.estimate(measured, plan.concurrency)


async def _named(
    plan: MapPlan, rows: list[Json], value: Value, scope: Scope
) -> tuple[Shard, Value]:
    """The rows with their keys and files, and what goes to all of them."""
    if len(rows) > MAX_ROWS:
        raise StepError(f"a map takes {MAX_ROWS:,} rows, not {len(rows):,}. Split them.", "limit")
    names, jobs, own = Names(), [], {}
    origins: dict[int, Origin] = {}
    by_blob: dict[str, list[File]] = {}
    for file in value.files:
        by_blob.setdefault(file.blob, []).append(file)
    claimed: set[str] = set()
    for index, row in enumerate(rows):
        if origin := part_of(value.origin, index):
            origins[index] = origin
        key, id = _name(plan, names, row, origin, index + 1)
        jobs.append((index, key, id, row))
        if by_blob and (blobs := _BLOB.findall(as_text(row))):
            claimed.update(blobs)
            own[index] = [by_blob[blob][0] for blob in dict.fromkeys(blobs) if blob in by_blob]
        if index % _ROWS_PER_TASK == _ROWS_PER_TASK - 1:
            await scope.calls.pause()
    shared = [file for file in value.files if file.blob not in claimed]
    if len(shared) > MAX_SHARED_FILES:
        raise StepError(
            f"each row would get all {len(shared):,} files that came with the list; "
            f'{MAX_SHARED_FILES} is the most. Put each file in its row, or set handoff="none".',
            "limit",
        )
    whole = Shard.model_construct(size=len(jobs), jobs=jobs, files=own, origins=origins)
    return whole, Value(text=value.text, files=shared)


def _name(plan: MapPlan, names: Names, row: Json, origin: Origin, number: int) -> tuple[Key, str]:
    if plan.key is None:
        return number, names.unkeyed(row)
    value = Value.of_row(row, origin)
    if isinstance(plan.key, str):
        row, origin = (value.data, value.origin) if isinstance(value.data, dict) else (row, origin)
        return names.keyed(names.field(row, plan.key, number, origin), number)
    try:
        given = registry.find(plan.key.code).bind(value)()
    except Exception as error:
        cause = describe(error, "").message
        raise StepError(f"`key` fails for row {number}: {cause}", "invalid_input") from None
    if inspect.iscoroutine(given):
        given.close()
        raise StepError("`key` must be a plain function, not an async one.", "config")
    return names.keyed(to_json(given), number)


def _layout(plan: MapPlan, jobs: list[Job], scope: Scope) -> _Layout:
    """That of an earlier run with this input, or else of the map that stood in this place."""
    run = scope.run
    place = replace(scope, key=run.key("map", scope.ambient.salt, scope.path))
    earlier = scope.recall("layout") or replace(scope, key=place.recall("was")).recall("layout")
    layout = _Layout.model_validate(earlier or {"salt": place.key})
    few = run.rows + len(jobs) <= most_rows(plan.step)
    if jobs and (layout.seating or not few or min(len(jobs), plan.concurrency) > SHARD_SLOTS):
        weight = sum(len(as_text(job[3])) for job in jobs[::100]) * min(100, len(jobs))
        size = shard_size(plan.step, len(jobs), weight, plan.concurrency)
        layout = _Layout(
            salt=layout.salt,
            seating=assign_rows(layout.seating, (job[2] for job in jobs), size),
            journal=run.request.journal if earlier and not layout.seating else layout.journal,
        )
    place.decide(scope.key, "was")
    scope.decide(layout.model_dump(exclude_defaults=True), "layout")
    return layout


def _divided(whole: Shard, seating: ShardRows) -> Iterator[Shard]:
    by_id = {job[2]: job for job in whole.jobs}
    for ids in seating:
        jobs = sorted(by_id[id] for id in ids if id in by_id)
        files = {job[0]: whole.files[job[0]] for job in jobs if job[0] in whole.files}
        origins = {job[0]: whole.origins[job[0]] for job in jobs if job[0] in whole.origins}
        yield Shard.model_construct(size=len(jobs), jobs=jobs, files=files, origins=origins)


def _listed(plan: MapPlan, jobs: list[Job], reports: list[Report], scope: Scope) -> Result[Any]:
    ended = {index: (output, error) for report in reports for index, output, error in report.rows}
    places = {job[0]: place for place, job in enumerate(jobs)}  # a sample leaves gaps
    reports = [
        report.model_copy(update={"origins": {places[n]: of for n, of in report.origins.items()}})
        for report in reports
    ]
    if plan.on_error != "collect" and sum(report.completed for report in reports) == len(jobs):
        return _end(plan, [ended[job[0]][0] for job in jobs], len(jobs), reports, scope)
    stopped = ErrorInfo(kind="cancelled", message="another row failed.", step=scope.path)
    unfinished = row_of("", None, _halt(reports) or stopped) | {"status": "cancelled"}
    rows = [
        row_of(key, *ended[index]) if index in ended else unfinished | {"key": key}
        for index, key, _, _ in jobs
    ]
    return _end(plan, rows, len(jobs), reports, scope)


def _end(
    plan: MapPlan, output: Json, rows: int, reports: list[Report], scope: Scope
) -> Result[Any]:
    made = sorted((each for report in reports for each in report.files), key=lambda each: each[0])
    folders = folder_names(str(key) for _, key, _ in made)
    files = [file.at(f"{folders[str(key)]}/{file.path}") for _, key, file in made]
    origins = [each for report in reports for each in report.origins.items()]
    if plan.on_error == "collect":
        origins = [(index, {"in": {"output": origin}}) for index, origin in origins]
    result = Result.of(output, files, joined(sorted(origins), rows))
    error = _halt(reports)
    failures = [report.first_failure for report in reports if report.first_failure]
    if failures and not error and plan.on_error != "collect":
        _, key, first = min(failures, key=lambda failure: failure[0])
        failed = sum(report.failed for report in reports)
        message = f"{failed:,} of {rows:,} rows failed. Row {key}: {first.message}"
        error = first.model_copy(update={"message": message})
    if error is None:
        return result
    scope.result.output, scope.result.files = output, files
    raise RunFailed(Result(error=error))


def _halt(reports: list[Report]) -> ErrorInfo | None:
    return next((report.halt for report in reports if report.halt), None)
