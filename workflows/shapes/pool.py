"""Hand the prompt to the agent whose turn it is, once the pool has room."""

from typing import Any

from stretto.core.data.results import Attempt, Result
from stretto.core.data.values import Value
from stretto.core.wire.calls import MemberRequest
from stretto.core.wire.plans import Labels, PoolPlan, changed
from stretto.core.wire.turns import PoolRoom
from stretto.workflows.runtime.scope import Scope


async def pool(plan: PoolPlan, value: Value, scope: Scope) -> Result[Any]:
    labels = list(map(Labels(), plan.agents))
    index = 0
    if len(labels) > 1:
        request = MemberRequest(pool=plan.name, members=len(labels))
        index = await scope.call("seat", request, [scope.key, labels])
    member, label = plan.agents[index], labels[index]
    if plan.timeout:
        member = changed(member, timeout=min(plan.timeout, member.timeout or plan.timeout))
    chosen = scope.enter(member, value, label)
    chosen.pool = PoolRoom(pool=plan.name, capacity=plan.capacity)
    try:
        result = await chosen.perform(member, value)
    finally:
        ended = chosen.result
        outcome = "won" if ended.status == "completed" else ended.status
        scope.result.attempts.append(
            Attempt(step=label, index=index, outcome=outcome, error=ended.error, usage=ended.usage)
        )
    scope.result.winner = label
    return result
