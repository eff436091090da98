"""A step that is repeated on its own output."""

from collections.abc import Callable
from typing import Any, Unpack

from stretto.core.code.signatures import Predicate
from stretto.core.steps.functions import as_step, in_role
from stretto.core.steps.step import Limits, Repeated, Step, planned
from stretto.core.wire.plans import LoopPlan


def loop[In, Out](
    step: Step[In, Out],
    *,
    until: Step[Out, Any] | Callable[[Out], object],
    max_iterations: int = 10,
    name: str | None = None,
    **limits: Unpack[Limits],
) -> Step[In, Out]:
    """Feed the step its own output until `until` holds for it.

    Reaching `max_iterations` is a failure, whose `result.output` is the last value.
    """
    body = as_step(step, f"{name or 'loop'}/step")
    name = name or f"{body.name}-loop"
    done = in_role(until, f"{name}/until", body.output_type, Predicate)
    fields = {"step": body.plan, "until": done.plan, "max_iterations": max_iterations}
    return Repeated(
        planned(LoopPlan, "loop", name, **fields, **limits),
        lambda output: loop(
            body.using(output=output), until=until, max_iterations=max_iterations, name=name
        ),
        input_type=body.input_type,
        output_type=body.output_type,
        holds=[body, done],
    )
