"""Try each stage in order until one's result is accepted."""

from typing import Any

from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.wire.plans import ContestPlan
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.contest import Contest

_POOR_ANSWERS = ("invalid_output", "missing_output", "truncated", "exhausted")


async def cascade(plan: ContestPlan, value: Value, scope: Scope) -> Result[Any]:
    async with Contest(plan, value, scope) as contest:
        for index in range(len(plan.candidates)):
            attempt = await contest.attempt(index, **contest.hurried(index))
            if attempt.outcome == "won":
                return contest.results[index]
            if (error := attempt.error) and not (error.transient or error.kind in _POOR_ANSWERS):
                raise contest.failure(attempt)
        raise contest.exhausted()
