"""Resumes an evaluation or a tuning: all of its passes, and not just the one that had stopped."""

from typing import Any

from stretto.client.evaluation.scoring import Evaluation, evaluate
from stretto.client.evaluation.series import Attend, Series
from stretto.client.evaluation.tuning import Tuning, tune
from stretto.client.launcher import Starter
from stretto.core.data.errors import UsageError
from stretto.core.steps.step import Step


async def finish(
    client: Starter, id: str, request: Any, step: Any, given: Any, attend: Attend | None = None
) -> Evaluation | Tuning:
    """`given` has the options of the resume. What the client doesn't define runs as recorded."""
    plan, terms, catalog = request.plan, dict(request.plan.terms), client.plugin.host.catalog
    new = {name: option for name, option in given.items() if option}
    if new.keys() - {"budget", "redo", "concurrency", "on_approval"}:
        raise UsageError(f'"{id}" is an evaluation. For more than a new budget, run that again.')
    options = terms.pop("options") | {"id": id, "allow": new.pop("redo", ())} | new
    if "agreement" in terms:  # its plan has only one stage of the cascade
        step = step or catalog[plan.step.name]
        return await tune(Series(client, step, None, options, attend, request), **terms)
    step = step or catalog.steps.get(plan.step.name, Step(plan.step))
    judge = plan.judge and catalog.steps.get(plan.judge.name, Step(plan.judge))
    return await evaluate(Series(client, step, None, options, attend, request), judge, **terms)
