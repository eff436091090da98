"""A run as a turn of a conversation: it waits for the turn before, and hands on to the next."""

import asyncio
from contextlib import suppress
from typing import Any

from temporalio import workflow

from stretto.core.data.errors import StepError
from stretto.core.data.results import Result
from stretto.core.wire.runs import PRIOR, TURN_ENDED, TurnReport
from stretto.workflows.runtime.calls import Calls
from stretto.workflows.runtime.host import host
from stretto.workflows.runtime.run import Run
from stretto.workflows.runtime.signals import on_signal


async def take_turn(run: Run, calls: Calls) -> str | None:
    """The transcript to go on from, which is the same in every resume."""
    conversation = run.request.conversation
    if not (conversation and conversation.waits and run.request.turn(run.id)) or run.format == 1:
        return conversation.prior if conversation else None
    found, woken, since = run.journal.decisions.get(PRIOR), asyncio.Event(), run.log.now()
    on_signal(TURN_ENDED, lambda _: woken.set())
    while not (found or host().rehearsal):
        woken.clear()
        if not (found := await calls.free_call("turn", TurnReport())):
            with suppress(TimeoutError):  # a turn that is terminated wakes nobody
                pause = min(max(5, (run.log.now() - since) / 4), 3600)
                await workflow.wait_condition(woken.is_set, timeout=pause)
    run.log.decide(PRIOR, found)
    return found["prior"] if found else None


async def end_turn(run: Run, calls: Calls, result: Result[Any]) -> None:
    if run.format > 1 and run.request.turn(run.id):
        run.log.flush()
        ending = Result[Any](status=result.status, text=result.text, error=result.error)
        with suppress(StepError):  # whoever comes next reads the same from its history
            await calls.free_call("turn", TurnReport(result=ending))
