"""`stretto cancel`."""

import asyncio
import contextlib
from typing import Any

from stretto.cli.connecting import open_client
from stretto.cli.options import RunId
from stretto.cli.output import command, note
from stretto.client.handle import Handle
from stretto.client.history.histories import LiveHistories, start_of
from stretto.core.data.errors import UsageError, suggest
from stretto.core.data.failures import RunFailed
from stretto.core.wire.plans import ContestPlan, Labels, walk

_PATIENCE = 15


async def cancel(id: RunId, /, *, race: str | None = None, candidate: str | None = None) -> None:
    """Cancel a run, or a race in it. Finished calls are kept for a resume.

    Args:
        race: Stop only the race of this name or path.
        candidate: Stop only this candidate, in that race or else in every race.
    """
    async with open_client() as client:
        handle = client.handle(id)
        if race is not None or candidate is not None:
            await _check_names(handle, race, candidate)
            await handle.cancel_race(race, candidate)
            note(f"Sent cancel_race to run {id}.")
        elif (status := await handle.status()) in ("running", "waiting"):
            await _cancel_run(handle)
        else:
            note(f"run {id} has ended already: it is {status}.")


async def _cancel_run(handle: Handle[Any]) -> None:
    await handle.cancel()
    with contextlib.suppress(RunFailed, TimeoutError):
        await asyncio.wait_for(handle.result(), _PATIENCE)
    match await handle.status():
        case "running" | "waiting":
            note(f"run {handle.id} was asked to stop, and waits for calls that have not.")
        case "completed":
            note(f"run {handle.id} completed before it could be cancelled.")
        case status:
            note(f"run {handle.id} is {status}. To carry on: {command('resume', handle.id)}")


async def _check_names(handle: Handle[Any], race: str | None, candidate: str | None) -> None:
    """A signal has no answer, so a mistyped name would pass for a stopped race."""
    source = LiveHistories(handle.connection.temporal)
    root = (await start_of(source, handle.id, None)).request.plan
    plans = [plan for plan, _ in walk(root)] if root else []
    if root is None or any(
        plan.kind in ("flow", "saved") or getattr(plan, "named_tools", None) for plan in plans
    ):
        return  # its races are known only as they start
    races = [plan for plan in plans if isinstance(plan, ContestPlan) and plan.kind == "race"]
    if race and "/" in race:  # the path of a race, or of one of its candidates
        *_, above, last = race.split("/")
        is_race = last.partition("#")[0] in {plan.name for plan in races}
        race, candidate = (last, candidate) if is_race else (above, last)
        race = race.partition("#")[0]
    candidate = candidate and candidate.rpartition("/")[2]
    named = [plan for plan in races if race in (None, plan.name)]
    if not named:
        which = f' "{race}".{suggest(race, {plan.name for plan in races})}' if race else "."
        raise UsageError(f'run "{handle.id}" has no race{which}')
    entrants = {name for plan in named for name in map(Labels(), (c.step for c in plan.candidates))}
    if candidate is not None and candidate not in entrants:
        raise UsageError(f'"{candidate}" is not in the race.{suggest(candidate, entrants)}')
