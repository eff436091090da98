"""Resumes an evaluation or a tuning: all of its passes, and not just the one that had stopped."""

from contextlib import suppress
from typing import Any

from stretto.client.evaluation.scoring import Evaluation, evaluate
from stretto.client.evaluation.series import Rehearsed, Series
from stretto.client.evaluation.tuning import Tuning, tune
from stretto.client.launcher import Starter
from stretto.core.data.errors import UsageError
from stretto.core.steps.step import Step
from stretto.core.wire.reuse import PlannedStep


async def finish(
    client: Starter, id: str, request: Any, step: Any, given: Any, **how: Any
) -> Evaluation | Tuning:
    """`given` has the options of the resume. What the client doesn't define runs as recorded."""
    plan, terms, catalog = request.plan, dict(request.plan.terms), client.plugin.host.catalog
    new = {name: option for name, option in given.items() if option}
    if new.keys() - {"budget", "redo", "concurrency", "on_approval"}:
        raise UsageError(f'"{id}" is an evaluation. For more than a new budget, run that again.')
    options = terms.pop("options") | {"id": id, "allow": new.pop("redo", ())} | new
    if tuning := "agreement" in terms:  # its plan has only one stage of the cascade
        step = step or catalog[plan.step.name]
    step = step or catalog.steps.get(plan.step.name, Step(plan.step))
    series = Series(client, step, None, options, resumed=request, **how)
    judge = plan.judge and catalog.steps.get(plan.judge.name, Step(plan.judge))
    return await (tune(series, **terms) if tuning else evaluate(series, judge, **terms))


async def plan(*arguments: Any) -> list[PlannedStep]:
    """What `finish` would do with each step, in the pass where that weighs most."""
    with suppress(Rehearsed):
        await finish(*arguments, planned=(steps := list[PlannedStep]()))
    return steps
