"""Try a step on one case of an evaluation, and have its answer judged."""

from dataclasses import replace
from typing import Any

from temporalio import workflow

from stretto.core.data.errors import StepError
from stretto.core.data.failures import RunFailed, describe
from stretto.core.data.plain import digest
from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.wire.plans import TrialPlan, walk
from stretto.core.wire.runs import PRIOR
from stretto.core.wire.trials import Case, Trial, TrialResult
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.verdict import for_judge, rating

_NO_FAULT_OF_THE_CASE = ("auth", "quota", "connection", "config", "cancelled", "blob_store")


async def trial(plan: TrialPlan, value: Value, scope: Scope) -> Result[Any]:
    case = Case.model_validate(value.data)
    scope = replace(scope, path=case.path, memory=digest("trial", case.salt))
    choices = scope.reuse.choices  # leave is for one run, so no resume or fork inherits it
    allow = [step for step in choices.new if choices.steps.get(step) != "keep"]
    draw = await _draw(plan, scope)
    inherited = Trial(
        allow=allow, sample=plan.sample, fresh=plan.fresh, draw=draw, stage=plan.stage
    )
    scope = scope.but(trial=inherited)
    waited = scope.run.journal.decisions.get(PRIOR)  # a recorded turn, for the one before it
    prior = waited["prior"] if waited else case.prior
    own = scope.but(salt=case.salt, run_model=plan.variant, prior=prior).apart()
    found: dict[str, Any] = {}
    try:
        result = await own(plan.step, case.input)
        found["output"] = result.output
        if plan.judge:
            found["score"] = await _judged(plan, case, result, scope)
        elif result.attempts:
            found["score"] = result.attempts[-1].score
    except (RunFailed, StepError) as failure:
        found["error"] = error = describe(failure, scope.path)
        if error.kind in _NO_FAULT_OF_THE_CASE:
            raise
        if error.kind == "budget":  # the step's own, or else the evaluation's
            await scope.run.budgets.afford(scope.tally)
    await workflow.wait_condition(lambda: not scope.tally.unbilled)  # as for a race's losers
    usage = own.tally.spent.usage  # a recorded run's discount would flatter its model
    sample = TrialResult(
        cost_usd=usage.cost_usd and usage.cost_usd + usage.saved_by_batch_usd,
        seconds=own.tally.elapsed,
        paid_usd=scope.tally.account.fresh.usage.cost_usd,
        **found,
    )
    return Result(output=sample.model_dump())


async def _draw(plan: TrialPlan, scope: Scope) -> str:
    """Changes with each fresh draw of a model that this variant asks."""
    draws = scope.recall("draws", plan.sample) or {}
    if draws or plan.fresh:
        ambient = scope.but(run_model=plan.variant).ambient
        models = [plan.variant or "", *await scope.reuse.today.models(plan.step, ambient)]
        any_model = not plan.variant and any(
            s.kind in ("flow", "saved") for s, _ in walk(plan.step)
        )
        if plan.fresh:
            draws = draws | dict.fromkeys(models + ["*"] * any_model, plan.fresh)
            scope.decide(draws, "draws", plan.sample)
        draws = {name: id for name, id in draws.items() if any_model or name in ("*", *models)}
    return digest(sorted(draws.items()), plan.sample) if draws or plan.sample else ""


async def _judged(plan: TrialPlan, case: Case, result: Result[Any], scope: Scope) -> float:
    assert plan.judge
    value = for_judge(case.input, result, case.expected)
    if plan.takes:
        known = {"input": case.input.data, "output": result.output, "expected": case.expected}
        origin = {"in": {"output": result.origin}} if result.origin else None
        value = Value(data={n: known[n] for n in plan.takes}, form="arguments", origin=origin)
    score = await rating(plan.judge, value, scope.but(salt=digest(case.salt, "judge")))
    if not 0 <= score <= 1:
        raise StepError(f'"{plan.judge.name}" gave {score:g}. Have it give 0 to 1.', "config")
    return score
