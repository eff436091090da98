"""Try each candidate in order, moving on only after a transient error."""

from typing import Any

from stretto.core.plans import ContestPlan
from stretto.core.results import Result
from stretto.core.values import Value
from stretto.workflows.contest import Contest
from stretto.workflows.scope import Scope


async def failover(plan: ContestPlan, value: Value, scope: Scope) -> Result[Any]:
    with Contest(plan, value, scope) as contest:
        for index in range(len(plan.candidates)):
            attempt = await contest.attempt(index, **contest.hurried(index))
            if attempt.outcome == "won":
                return contest.results[index]
            if attempt.error and not attempt.error.transient:
                raise contest.failure(attempt)
        raise contest.exhausted()
