"""Run stages in order, each on the output of the one before."""

from typing import Any

from stretto.core.data.errors import StepError, suggest
from stretto.core.data.failures import RunFailed
from stretto.core.data.plain import as_text
from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.steps.prompts import pick
from stretto.core.wire.plans import BranchStage, Labels, ParallelStage, PipelinePlan, SerialStage
from stretto.workflows.runtime.open_work import together
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.handoff import feed


async def pipeline(plan: PipelinePlan, value: Value, scope: Scope) -> Result[Any]:
    try:
        return await _stages(plan, value, scope)
    except RunFailed as failure:
        if len(plan.stages) == 1:
            scope.result.attempts = failure.result.attempts
        raise


async def _stages(plan: PipelinePlan, initial: Value, outer: Scope) -> Result[Any]:
    value, labels = initial, Labels()
    results: dict[str, Result[Any]] = {}
    result = None
    for index, stage in enumerate(plan.stages):
        outer = outer.redoing(f"#{index + 1}")
        name = stage.step.name if isinstance(stage, SerialStage) else stage.name
        with outer.stage(type=stage.type, name=name) as (scope, about):
            fed = await feed(stage, value, initial, results, result, scope, labels)
            match stage:
                case SerialStage():
                    result = await scope(stage.step, fed, labels(stage.step))
                case ParallelStage():
                    result = await _parallel(stage, fed, scope, labels)
                case BranchStage():
                    about["selected_case"] = case = await _select(stage, value, scope, labels)
                    result = await _branch(stage, case, fed, scope, labels)
            about.update(winner=result.winner, attempts=result.attempts)
        results[str(index)], value = result, Value.after(result)
        if len(plan.stages) == 1:
            outer.result.winner, outer.result.attempts = result.winner, result.attempts
    return result or Result.of(initial.data, initial.files, initial.origin)


async def _parallel(
    stage: ParallelStage, value: Value, scope: Scope, labels: Labels
) -> Result[Any]:
    names = [labels(step) for step in stage.steps]
    results = await together(
        [scope(s, value, name) for s, name in zip(stage.steps, names, strict=True)]
    )
    joined = Value.joining(dict(zip(names, results, strict=True)))
    if stage.accumulate is None:
        return Result.of(joined.data, joined.files, joined.origin)
    result = await scope(stage.accumulate, joined, labels(stage.accumulate))
    result.files = result.files or joined.files
    return result


async def _select(stage: BranchStage, value: Value, scope: Scope, labels: Labels) -> str:
    if isinstance(stage.select, str):
        return as_text(pick(value, stage.select, "select").data).strip()
    return (await scope(stage.select, value, labels(stage.select))).text.strip()


async def _branch(
    stage: BranchStage, case: str, value: Value, scope: Scope, labels: Labels
) -> Result[Any]:
    chosen = stage.cases.get(case, stage.default)
    if chosen is None:
        raise StepError(
            f'the branch has no case "{case[:100]}".{suggest(case[:100], stage.cases)} '
            "Add that case, or a default.",
            "no_case",
        )
    for other in (*stage.cases.values(), stage.default):
        if other and other.name != chosen.name:
            scope.leave_out(labels.next(other))
    return await scope(chosen, value, labels(chosen))
