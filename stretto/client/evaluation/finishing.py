"""Resumes an evaluation or a tuning: all of its passes, and not just the one that had stopped."""

from typing import Any

from stretto.client.evaluation.scoring import evaluate
from stretto.client.evaluation.series import Rehearsed, Series
from stretto.client.evaluation.tuning import tune
from stretto.client.launcher import Starter
from stretto.core.data.errors import UsageError
from stretto.core.steps.step import Step


async def finish(client: Starter, id: str, request: Any, step: Any, given: Any, **how: Any) -> Any:
    """What it found or, with `dry_run`, would do. `given` has the options of the resume."""
    plan, terms, catalog = request.plan, dict(request.plan.terms), client.plugin.host.catalog
    new = {name: option for name, option in given.items() if option}
    if new.keys() - {"budget", "redo", "concurrency", "on_approval"}:
        raise UsageError(f'"{id}" is an evaluation. For more than a new budget, run that again.')
    options = terms.pop("options") | {"id": id, "allow": new.pop("redo", ())} | new
    if tuning := "agreement" in terms:  # its plan has only one stage of the cascade
        step = step or catalog[plan.step.name]
    step = step or catalog.steps.get(plan.step.name, Step(plan.step))  # or else as recorded
    series = Series(client, step, None, options, resumed=request, **how)
    judge = plan.judge and catalog.steps.get(plan.judge.name, Step(plan.judge))
    try:
        return await (tune(series, **terms) if tuning else evaluate(series, judge, **terms))
    except Rehearsed as rehearsal:
        return list(rehearsal.args)
