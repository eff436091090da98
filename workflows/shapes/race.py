"""Run all candidates; the first accepted success wins, and the others are stopped."""

import asyncio
from typing import Any

from temporalio import workflow

from stretto.core.data.errors import StepError
from stretto.core.data.results import Attempt, Result
from stretto.core.data.values import Value
from stretto.core.wire.plans import ContestPlan
from stretto.workflows.runtime.open_work import until_done
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.runtime.signals import Race
from stretto.workflows.shapes.contest import Contest

_HEARTBEAT_INTERVAL = 0.25
"""Cancellation reaches another worker with a heartbeat, so racers send them more often."""


async def race(plan: ContestPlan, value: Value, scope: Scope) -> Result[Any]:
    async with Contest(plan, value, scope) as contest:
        field = _Field(contest)
        path = scope.path if scope.run.format > 1 else None
        try:
            with scope.run.races.running(Race(plan.name, path, contest.labels, field.stop)):
                while field.waiting or field.running:
                    field.start(1 if plan.stagger else len(field.waiting))
                    if winner := await field.next_end(plan.stagger if field.waiting else None):
                        return contest.results[winner.index]
        finally:
            for task in field.running.values():
                task.cancel()
        if field.called_off:
            raise StepError(f'the race "{plan.name}" was stopped by cancel_race.', "cancelled")
        raise contest.exhausted()


class _Field:
    def __init__(self, contest: Contest) -> None:
        self._contest = contest
        self.running: dict[int, asyncio.Task[Attempt]] = {}
        self.waiting = list(range(len(contest.labels)))
        if earlier := contest.earlier.values():  # it was won before, so only the winner runs
            self.waiting = [attempt.index for attempt in earlier if attempt.outcome == "won"]
            for attempt in earlier:
                if attempt.outcome != "won":
                    contest.note(attempt)
        self._left = set(self.waiting)

    @property
    def called_off(self) -> bool:
        return not self._left

    def start(self, how_many: int) -> None:
        starting, self.waiting = self.waiting[:how_many], self.waiting[how_many:]
        for index in starting:
            self.running[index] = asyncio.create_task(
                self._contest.attempt(index, pulse=_HEARTBEAT_INTERVAL)
            )

    async def next_end(self, patience: float | None) -> Attempt | None:
        """Wait for a candidate to end, or for patience to. Gives the winner, if there is one."""
        timer = (
            [asyncio.create_task(workflow.sleep(patience, summary="stagger"))] if patience else []
        )
        try:
            await until_done(*self.running.values(), *timer)
        finally:
            for sleeping in timer:
                sleeping.cancel()
        for index, task in list(self.running.items()):
            if task.done():
                del self.running[index]
                if not task.cancelled() and task.result().outcome == "won":
                    return task.result()
        return None

    def stop(self, candidate: str | None) -> None:
        for index, label in enumerate(self._contest.labels):
            if candidate in (None, label):
                self._left.discard(index)
                if index in self.waiting:
                    self.waiting.remove(index)
                    self._contest.note(Attempt(step=label, index=index, outcome="cancelled"))
                elif index in self.running:
                    self.running[index].cancel()
