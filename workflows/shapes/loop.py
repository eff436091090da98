"""Feed a step its own output until a condition holds."""

from typing import Any

from stretto.core.data.errors import StepError
from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.wire.plans import LoopPlan
from stretto.core.wire.reuse import ROUND
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.verdict import holds


async def loop(plan: LoopPlan, value: Value, outer: Scope) -> Result[Any]:
    draft = outer.result
    for round in range(plan.max_iterations):
        with outer.at(f"{ROUND}{round}").stage(type="serial", name=plan.step.name) as (
            scope,
            _about,
        ):
            result = await scope(plan.step, value)
            draft.output, draft.text, draft.files = result.output, result.text, result.files
            value = Value.after(result)
            if await holds(plan.until, value, scope):
                return result
    raise StepError(
        f"`until` still doesn't hold after {plan.max_iterations} rounds. The last value is in "
        "the result's output. Raise max_iterations, then resume.",
        "max_iterations",
    )
