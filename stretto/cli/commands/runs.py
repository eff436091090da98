"""`stretto runs`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from stretto.cli.connecting import open_client
from stretto.cli.options import JsonFlag
from stretto.cli.output import dollars, emit_json, emit_table, note
from stretto.core.data.results import Status


async def runs(
    *,
    status: Annotated[Status | None, Parameter(alias="--state")] = None,
    step: str | None = None,
    project: Annotated[str | None, Parameter(metavar="DIR")] = None,
    limit: int = 20,
    json: JsonFlag = False,
) -> None:
    """List the latest run of each id, open ones first.

    Args:
        status: Only runs in this state.
        step: Only runs of this step.
        project: Only runs of this project: its folder, its name or its task queue.
        limit: At most this many.
    """
    async with open_client() as client:
        found = await client.runs(status=status, step=step, project=project, limit=limit)
    if json:
        emit_json(found)
        return
    if not found:
        note("No run matches." if status or step or project else "There are no runs yet.")
        return
    rows = [
        (
            run.id,
            run.step,
            "orphaned" if run.orphaned else run.status,
            f"{run.started.astimezone():%Y-%m-%d %H:%M:%S}",
            f"{(run.ended - run.started).total_seconds():.1f} s" if run.ended else "",
            dollars(run.usage.cost_usd),
            Path(run.project).name,
        )
        for run in found
    ]
    emit_table(("ID", "STEP", "STATUS", "STARTED", "TOOK", "COST", "PROJECT"), rows)
    if len(found) == limit:
        note("There may be more: raise --limit.")
