"""Turns an earlier run into the request for one that carries on from it."""

from stretto.activities.storage.blobs import Blobs
from stretto.client.history.histories import Histories, records, start_of
from stretto.client.history.journal import JournalWriter
from stretto.client.history.records import Planned, Started
from stretto.core.data.errors import DefinitionError, StepError, UsageError, suggest
from stretto.core.wire.calls import LogEntry
from stretto.core.wire.plans import PipelinePlan, Plan, parts
from stretto.core.wire.runs import FORMAT, RunRequest


async def carry_on(
    source: Histories,
    blobs: Blobs,
    id: str,
    run_ids: list[str],
    plan: Plan | None,
    from_stage: str | int | None,
) -> RunRequest:
    """The last of `run_ids` is the run to resume. The others count if they had the same job."""
    try:
        last = await start_of(source, id, run_ids[-1])
        request, redo = last.request, dict(last.request.redo)
        if request.parent:
            raise UsageError(f'"{id}" is part of a run. Resume that: {request.parent.root}')
        if from_stage is not None:
            path = await _path_of(str(from_stage), source, id, run_ids[-1], request.name, plan)
            redo[path] = redo.get(path, 0) + 1
        alike = [run for run in run_ids[:-1] if await _same_job(source, id, run, last)]
        journal = await JournalWriter(source, blobs).write(id, [*alike, run_ids[-1]])
    except StepError as error:
        raise UsageError(f'run "{id}" can\'t be resumed: {error}') from None
    fields = {"plan": plan, "lineage": last.lineage, "journal": journal, "redo": redo}
    old_keys = request.old_keys or await _began_in_format_1(source, id, run_ids[-1])
    return request.model_copy(
        update={**fields, "stretto": FORMAT, "old_keys": old_keys, "doubt": True}
    )


async def _began_in_format_1(source: Histories, id: str, run_id: str) -> bool:
    async for record in records(source, id, run_id):
        match record:
            case Started(request) | Planned(request) if request.plan or request.stretto == 1:
                return request.stretto == 1
    return False


def same_job(a: RunRequest, b: RunRequest) -> bool:
    return (a.name, a.value.key, a.ad_hoc) == (b.name, b.value.key, b.ad_hoc)


async def _same_job(source: Histories, id: str, run_id: str, last: Started) -> bool:
    try:
        return same_job((await start_of(source, id, run_id)).request, last.request)
    except DefinitionError:
        return False


async def _path_of(
    stage: str, source: Histories, id: str, run_id: str, root: str, plan: Plan | None
) -> str:
    """A pipeline's stage by number or name, or else any step that ran, by name or path."""
    stages: dict[str, int] = {}
    for number, each in enumerate(plan.stages if isinstance(plan, PipelinePlan) else (), 1):
        for name in (getattr(each, "name", None), *(part.name for part in parts(each))):
            stages.setdefault(name or str(number), number)
        stages[str(number)] = number
    paths: dict[str, str] = {}
    current, staged = 0, False
    async for record in records(source, id, run_id):
        match record:
            case LogEntry(type="stage_started", data=data) if record.path == root:
                current = data["index"] + 1
            case LogEntry(type="step_started", path=path):
                paths.setdefault(path, path)
                paths.setdefault(path.removeprefix(f"{root}/"), path)
                paths.setdefault(path.rpartition("/")[2], path)
                if path == root:
                    staged = record.data["kind"] == "pipeline"
                elif staged and plan is None and path.rpartition("/")[0] == root:
                    stages.setdefault(path.rpartition("/")[2], current)
                    stages[str(current)] = current
    if stage in stages:
        return f"{root}/#{stages[stage]}"
    if stage in paths:
        return paths[stage]
    raise UsageError(f'run "{id}" has no stage "{stage}".{suggest(stage, {*stages, *paths})}')
