"""Try each candidate in order, moving on only after a transient error."""

from typing import Any

from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.wire.plans import ContestPlan
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.contest import Contest


async def failover(plan: ContestPlan, value: Value, scope: Scope) -> Result[Any]:
    async with Contest(plan, value, scope) as contest:
        for index in range(len(plan.candidates)):
            attempt = await contest.attempt(index, **contest.hurried(index))
            if attempt.outcome == "won":
                return contest.results[index]
            if attempt.error and not attempt.error.transient:
                raise contest.failure(attempt)
        raise contest.exhausted()
