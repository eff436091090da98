"""`stretto resume` and `stretto fork`."""

import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from temporalio.client import WorkflowExecution

from stretto.cli.attending import attend
from stretto.cli.connecting import folder_of, load, load_steps, open_client, step_named
from stretto.cli.each import fork_each, resume_each, rows_today
from stretto.cli.inputs import Terms, read_terms
from stretto.cli.options import Detach, JsonFlag, ProjectFolder, RunId, TaskQueue
from stretto.cli.output import command, emit, emit_json
from stretto.client.archive.export_file import reading
from stretto.client.history.histories import LiveHistories, start_of
from stretto.client.projects import Owner, owner_of
from stretto.core.data.errors import DefinitionError, RunNotFound, UsageError
from stretto.core.steps.catalog import Catalog
from stretto.core.wire.plans import TrialPlan
from stretto.core.wire.reuse import PlannedStep
from stretto.core.wire.runs import RunRequest
from stretto.project import Project, load_settings
from stretto.workers.private_queue import is_private


async def resume(
    id: str,
    /,
    *,
    from_stage: Annotated[str | None, Parameter(name="--from", metavar="STAGE")] = None,
    terms: Terms | None = None,
    dry_run: bool = False,
    out: Path | None = None,
    concurrency: int | None = None,
    detach: Detach = False,
    task_queue: TaskQueue = None,
    new_id: Annotated[str | None, Parameter(name="--as", metavar="ID")] = None,
    project: ProjectFolder = None,
    json: JsonFlag = False,
) -> int:
    """Carry on a failed, cancelled or orphaned run with today's definitions.

    Args:
        id: The run's id, or a file from `stretto export`.
        from_stage: Run afresh from this stage: its name, or its number from 1.
        dry_run: Only say what would be reused, run again, or stopped at.
        out: For a run with --each: another file for the results.
        concurrency: For a run with --each: how many rows run at once.
        new_id: For a file: the run's id on this server, if its own is taken.
    """
    options: dict[str, Any] = read_terms(terms) | {"from_stage": from_stage}
    latest, request = await _earlier(id)
    if latest and isinstance(request.plan, TrialPlan):
        from stretto.cli.commands.evaluating.commands import finished

        options |= {"detach": detach, "out": out, "concurrency": concurrency}
        standing = None if project or is_private(latest.task_queue) else latest.task_queue
        step = step_named(request.plan.step.name, defined := load_steps(project))
        async with open_client(defined, task_queue or standing, named=project) as client:
            if dry_run:
                return _show(await client.plan_resume(id, step, **options), json=json)
            return await finished(client, id, request, step, options, json)
    if latest is None and request.value.form == "batch" and out is None and not dry_run:
        raise UsageError(f"{id} is a run with --each. Say where its results go, with --out.")
    if request.value.form != "batch" and (out or concurrency is not None):
        raise UsageError("--out and --concurrency are for a run with --each. Leave them out.")
    if latest and new_id:
        raise UsageError("--as names a run that comes from a file. Leave it out.")
    loaded, queue = (None, task_queue) if task_queue else await _place(latest, request, project)
    async with open_client(loaded, queue, named=project, detach=detach) as client:
        if dry_run and latest is None:
            return _show(await client.plan_resume_export(id, **options), json=json)
        if dry_run:
            rows = await rows_today(client, id, request) if request.value.form == "batch" else None
            return _show(await client.plan_resume(id, rows=rows, **options), json=json)
        if latest is None:
            handle = await client.resume_export(id, id=new_id, **options)
            id, options = handle.id, {}
        if request.value.form == "batch":
            return await resume_each(
                client, id, out=out, concurrency=concurrency, detach=detach, json=json, **options
            )
        if latest:
            handle = await client.start_resume(id, **options)
        return await attend(handle, detach=detach, json=json, project=project)


async def fork(
    id: RunId,
    /,
    *,
    new_id: Annotated[str | None, Parameter(name="--as", metavar="ID")] = None,
    from_stage: Annotated[str | None, Parameter(name="--from", metavar="STAGE")] = None,
    terms: Terms | None = None,
    out: Path | None = None,
    detach: Detach = False,
    task_queue: TaskQueue = None,
    project: ProjectFolder = None,
    json: JsonFlag = False,
) -> int:
    """Resume a run under a new id, with today's definitions. The original stays as it is.

    Args:
        new_id: The fork's id.
        from_stage: Run afresh from this stage: its name, or its number from 1.
        out: For a run with --each: the file for the fork's results.
    """
    options: dict[str, Any] = read_terms(terms) | {"from_stage": from_stage}
    latest, request = await _earlier(id)
    if latest is None:
        raise UsageError(f"{id} is a file. To go on from it: {command('resume', id, '--as', 'ID')}")
    if (request.value.form == "batch") != (out is not None):
        raise UsageError(
            "the fork of a run with --each needs its own --out, and no other takes it."
        )
    loaded, queue = (None, task_queue) if task_queue else await _place(latest, request, project)
    async with open_client(loaded, queue, named=project, detach=detach) as client:
        if out:
            return await fork_each(client, id, request, new_id, out, detach, json, **options)
        handle = await client.start_fork(id, new_id, **options)
        return await attend(handle, detach=detach, json=json, project=project)


def _show(steps: list[PlannedStep], *, json: bool) -> int:
    if json:
        emit_json(steps)
    width = max((len(step.path) for step in steps), default=0)
    for step in () if json else steps:
        emit(f"{step.action:<8} {step.path:<{width}}  {step.reason}")
    return 0


async def _earlier(id: str) -> tuple[WorkflowExecution | None, RunRequest]:
    """The run as the server has it, or None if `id` is an exported file, and its request."""
    async with open_client() as client:
        source = LiveHistories(client.temporal)
        try:
            latest = await source.describe(id)
        except RunNotFound:
            if not os.path.isfile(id):
                raise
            with reading(id, source.converter) as export:
                return None, (await start_of(export, export.manifest.id, None)).request
        request = (await start_of(source, id, latest.run_id)).request
    if request.parent:
        raise UsageError(f'"{id}" is part of a run: {command("resume", request.parent.root)}')
    return latest, request


async def _place(
    latest: WorkflowExecution | None, request: RunRequest, project: Path | None
) -> tuple[Project | None, str | None]:
    """The project or the standing queue that defines the run's step.

    Another project's step of the same name would pay for every call again, so it is never assumed.
    """
    if latest and project is None:
        if not is_private(latest.task_queue):
            return None, latest.task_queue
        owner, here = await owner_of(latest), Owner.of(load_settings(folder_of(None)))
        if owner and owner.folder != here.folder:
            if owner.includes(here) and request.name in (loaded := load(None)).steps:
                return loaded, None
            raise UsageError(
                f'run "{latest.id}" belongs to {owner}. Resume it there, or say where that '
                f"project is now: {command('resume', latest.id, '--project', owner.folder)}"
            )
    loaded = load(project)
    if request.name in loaded.steps or request.ad_hoc:
        return loaded, None
    try:  # a recorded plan of agents alone needs nothing more from the program that made it
        Catalog(loaded.steps).admit(request.plan or step_named(request.name, loaded).plan)
    except DefinitionError:
        raise UsageError(
            f'the run is of "{request.name}", which is not a step of {folder_of(project)}. '
            "If a program of yours started it, run that again with the same id. "
            "Otherwise name its project with --project."
        ) from None
    return loaded, None
