"""Hand the prompt to the agent whose turn it is, once the pool has room."""

from typing import Any

from stretto.core.calls import SeatRequest
from stretto.core.plans import Labels, PoolPlan, changed
from stretto.core.results import Attempt, Result
from stretto.core.turns import Seat
from stretto.core.values import Value
from stretto.workflows.scope import Scope


async def pool(plan: PoolPlan, value: Value, scope: Scope) -> Result[Any]:
    labels = list(map(Labels(), plan.agents))
    index = 0
    if len(labels) > 1:
        request = SeatRequest(pool=plan.name, members=len(labels))
        index = await scope.call("seat", request, [scope.key, labels])
    member, label = plan.agents[index], labels[index]
    if plan.timeout:
        member = changed(member, timeout=min(plan.timeout, member.timeout or plan.timeout))
    seated = scope.enter(member, value, label)
    seated.seat = Seat(pool=plan.name, capacity=plan.capacity)
    try:
        result = await seated.perform(member, value)
    finally:
        ended = seated.result
        outcome = "won" if ended.status == "completed" else ended.status
        scope.result.attempts.append(
            Attempt(step=label, index=index, outcome=outcome, error=ended.error, usage=ended.usage)
        )
    scope.result.winner = label
    return result
