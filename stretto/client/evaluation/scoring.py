"""Scores a step's variants on the same cases."""

import math
from collections.abc import Iterable
from statistics import fmean, median
from typing import Any

from stretto.client.evaluation.comparing import field_of, part, same, type_of
from stretto.client.evaluation.series import Series
from stretto.client.evaluation.statistics import interval, paired_chance
from stretto.client.inspecting.contents import secrets_of
from stretto.core.code import registry
from stretto.core.data.errors import UsageError, listed
from stretto.core.data.plain import Data, Json
from stretto.core.steps.functions import in_role
from stretto.core.steps.prompts import result_type
from stretto.core.wire.plans import Plan, changed
from stretto.core.wire.trials import TrialResult

MAX_REPEAT = 100


class Variant(Data):
    """One model's `score`, from 0 to 1, with its 95% interval."""

    name: str
    score: float
    low: float
    high: float
    cost_usd: float | None
    """Of running all cases once, reused calls included, without the judge."""
    paid_usd: float | None
    """What this evaluation paid for it."""
    seconds: float
    """The median that a case waits for its calls."""
    failed: int
    p_value: float | None = None
    """Of its gap to the best variant. From 0.05 up, that is within chance."""


class ScoredCase(Data):
    """One case, with each variant's samples of it. A sample that failed scores 0."""

    name: str
    input: str
    expected: Json
    samples: dict[str, list[TrialResult]]

    @property
    def scores(self) -> list[float]:
        return [fmean(each.score or 0 for each in some) for some in self.samples.values()]


class Evaluation(Data):
    """What `Client.evaluate` found. `id` is its run's."""

    id: str
    step: str
    field: str | None
    variants: list[Variant]
    cases: list[ScoredCase]


async def evaluate(series: Series, judge: Any, models: Any, repeat: int) -> Evaluation:
    step, models = series.step, list(dict.fromkeys(listed(models or (), "`models`")))
    options, expect = series.options, series.options.get("expect")
    if repeat not in range(1, MAX_REPEAT + 1):
        raise UsageError(f"--repeat is {repeat}. Choose 1 to {MAX_REPEAT}.")
    if series.given is not None and not (expect or judge):
        raise UsageError("say what is right: add --expect COLUMN, or --judge STEP.")
    if (judge and options.get("field")) or (expect and options.get("runs")):
        raise UsageError("--field doesn't go with --judge, nor --expect with --runs. Drop one.")
    field = None if judge else field_of(step, options)
    cases, judging = await series.cases(type_of(step, field)), dict[str, Any]()
    if judge:
        judge = in_role(judge, f"{step.name}/judge", result_type(step.output_type))
        judging = {"judge": judge.plan, "takes": _takes(judge.plan)}
    elif expect:
        field_of(step, options, expected=cases[0].expected)  # refuses a misfit before spending
    terms = {"models": models, "repeat": repeat}
    variants = {model: changed(step.plan, model=model) for model in models}
    trials = [
        series.trial(plan, name, terms, variant=name if models else None, sample=n, **judging)
        for name, plan in (variants or {step.name: step.plan}).items()
        for n in range(repeat)
    ]
    passes, scored = await series.run(trials, cases), []
    if not judge:  # only now may it be known what the step gives
        outputs = [each.output for found in passes for each in found if not each.error]
        field = field_of(step, options, outputs, cases[0].expected if expect else None)
    kind = type_of(step, field)
    for case, *found in zip(cases, *passes, strict=True):
        expected, samples = part(case.expected, field if case.like else None), dict[str, Any]()
        for trial, sample in zip(trials, found, strict=True):
            if sample.error or not judge:
                right = not sample.error and same(part(sample.output, field), expected, kind)
                sample = sample.model_copy(update={"score": float(right)})
            samples.setdefault(trial.description, []).append(sample)
        input = case.input.prompt or ", ".join(file.path for file in case.input.files)
        scored.append(ScoredCase(name=case.name, input=input, expected=expected, samples=samples))
    figures = _variants(scored, repeat)
    told = Evaluation(id=series.id, step=step.name, field=field, variants=figures, cases=scored)
    secrets = secrets_of(series.client.connection)  # its page gets passed around
    return Evaluation.model_validate_json(secrets.scrub_json(told.model_dump_json()))


def _takes(judge: Plan) -> list[str]:
    """A function that names `output`, or two of these, gets them by name."""
    parameters = registry.find(judge.code).parameters if hasattr(judge, "code") else ()
    takes = [each.name for each in parameters if each.name in ("input", "output", "expected")]
    return takes if len(takes) > 1 or "output" in takes else []


def _variants(cases: list[ScoredCase], repeat: int) -> list[Variant]:
    columns = list(zip(*(case.scores for case in cases), strict=True))
    best, pairs, variants = max(columns, key=sum), math.comb(len(columns), 2), []
    for name, scores in zip(cases[0].samples, columns, strict=True):
        samples = [sample for case in cases for sample in case.samples[name]]
        low, high = interval(fmean(scores), len(cases))
        cost = total(sample.cost_usd for sample in samples)
        variant = Variant(
            name=name,
            score=fmean(scores),
            low=low,
            high=high,
            cost_usd=cost and cost / repeat,
            paid_usd=total(sample.paid_usd for sample in samples),
            seconds=median(sample.seconds for sample in samples),
            failed=sum(sample.error is not None for sample in samples),
            # The best was picked after the fact, so each pair had its chance.
            p_value=None if scores is best else min(1, pairs * paired_chance(best, scores)),
        )
        variants.append(variant)
    return variants


def total(costs: Iterable[float | None]) -> float | None:
    known = list(costs)
    return None if None in known else round(sum(filter(None, known)), 11)
