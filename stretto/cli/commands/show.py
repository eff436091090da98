"""`stretto show` and `stretto watch`."""

import asyncio
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated, Any

from cyclopts import Parameter

from stretto.cli.commands.inspecting import show_call
from stretto.cli.connecting import open_client
from stretto.cli.failures import FAILED
from stretto.cli.options import JsonFlag, RunId
from stretto.cli.output import command, emit, emit_json, emit_table, note, one_line, printable
from stretto.cli.views import timeline, words
from stretto.cli.views.lines import Log
from stretto.cli.views.tree import Tree
from stretto.client.approvals import commands, wording
from stretto.client.handle import Handle, status_of
from stretto.client.history.progress import progress
from stretto.client.liveness import has_worker, latest_state
from stretto.core.data.results import Result, StageResult
from stretto.core.data.usage import Usage
from stretto.core.wire.events import RunFinished, StageFinished
from stretto.workers.private_queue import is_private

Cursor = Annotated[
    str | None, Parameter(metavar="CURSOR", help="Begin after the event that had this cursor.")
]

_LOOK_EVERY = 3
_MOST_SIBLINGS = 50


async def show(id: RunId, /, *, call: str | None = None, json: JsonFlag = False) -> None:
    """Show a run's steps as a timeline, with their cost.

    Args:
        call: Show this call whole: its id from `stretto calls`, or its step's path.
    """
    if call is not None:
        await show_call(id, call, json=json)
        return
    async with open_client() as client:
        handle = client.handle(id)
        await handle.status()  # which closes a run that was cancelled with no worker
        tree, result = await _so_far(handle, Tree(keep=None if json else _MOST_SIBLINGS))
        approvals = [] if tree.result else await handle.approvals()
        stalled = None if tree.result else await _stalled(handle)
    root, now = tree.root, datetime.now(UTC)
    assert root
    if not tree.result:
        result.status = "waiting" if approvals else "running"
    if json:
        steps = timeline.steps(tree, root, now)
        more = {"steps": steps, "approvals": approvals, "no_worker": stalled is not None}
        emit_json(result.model_dump(mode="json") | more)
        return
    state = result.status + (", no worker" if stalled else "")
    began = f"{root.started.astimezone():%Y-%m-%d %H:%M:%S}"
    told = words.figures(root.seconds(now), result.usage)
    emit(printable(f"run {id}: {state} ({told}), started {began}{words.savings(result)}\n\n"))
    emit_table(timeline.HEADER, timeline.rows(tree, root, now))
    lines = []
    if error := result.error:
        lines.append(f"{error.step or id}: {one_line(error.message)}")
        lines.append(f"To carry on: {command('resume', id)}")
    for approval in approvals:
        lines += (one_line(wording(approval)), *(f"  {way}" for way in commands(id, approval)))
    lines += filter(None, (stalled, handle.url and f"Web UI: {handle.url}"))
    if lines:
        emit(printable("\n" + "\n".join(lines)))


async def watch(id: RunId, /, *, json: JsonFlag = False, cursor: Cursor = None) -> int:
    """Print a run's events, from its start to its end."""
    log = Log(id)
    async with open_client() as client:
        handle = client.handle(id)
        minding = asyncio.create_task(_tell_when_stalled(handle))
        try:
            async with aclosing(handle.events(cursor)) as events:
                async for event in events:
                    if json:
                        emit_json(event)
                    elif lines := "\n".join(log.lines(event)):
                        emit(lines)
                    if isinstance(event, RunFinished):
                        return FAILED if event.result.error else 0
        finally:
            minding.cancel()
            await asyncio.gather(minding, return_exceptions=True)
        return 0 if await handle.status() == "completed" else FAILED  # the cursor was the last


async def _so_far(handle: Handle[Any], tree: Tree) -> tuple[Tree, Result[Any]]:
    stages = []
    async for event in handle.events(follow=False):
        tree.take_in(event)
        if isinstance(event, StageFinished) and tree.root and event.span == tree.root.span:
            shared = event.model_dump(include=set(StageResult.model_fields))
            stages.append(StageResult.model_validate(shared | {"type": event.stage}))
    assert tree.root
    result = tree.result or Result(id=handle.id)
    result.stages = result.stages or stages
    if result.usage == Usage():  # it is open or was terminated, so it has no total of its own
        spent = await progress(handle.connection, handle.id, handle.run_id)
        result.usage = tree.root.reported = spent.usage
    return tree, result


async def _stalled(handle: Handle[Any]) -> str | None:
    """What to do, if the run is open and has no worker."""
    run = await latest_state(handle.connection, handle.id)
    is_open = await status_of(run) in ("running", "waiting")
    if not is_open or await has_worker(handle.connection, run):
        return None
    if is_private(run.task_queue):
        return f"It has no worker: its process ended. To carry on: {command('resume', handle.id)}"
    return f"It has no worker. Start one: {command('worker', '--task-queue', run.task_queue)}"


async def _tell_when_stalled(handle: Handle[Any]) -> None:
    told = None
    while True:
        await asyncio.sleep(1)
        if (stalled := await _stalled(handle)) and stalled != told:
            note(stalled)
        told = stalled
        await asyncio.sleep(_LOOK_EVERY)
