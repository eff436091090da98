"""Scores a step's variants on the same cases."""

import inspect
import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

from stretto.client.evaluation.cases import Given
from stretto.client.evaluation.comparing import declared_fields, field_among, part, same
from stretto.client.evaluation.series import Series
from stretto.client.evaluation.statistics import interval, paired_chance
from stretto.core.data.errors import UsageError, listed
from stretto.core.data.plain import Data, Json
from stretto.core.steps.functions import Function, in_role
from stretto.core.steps.prompts import result_type
from stretto.core.wire.plans import changed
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


async def evaluate(
    series: Series,
    cases: Given | None,
    expect: str | None = None,
    field: str | None = None,
    judge: Any = None,
    models: Sequence[str] | None = None,
    repeat: int = 1,
) -> Evaluation:
    step, models = series.step, list(dict.fromkeys(listed(models or (), "`models`")))
    if not 1 <= repeat <= MAX_REPEAT:
        raise UsageError(f"--repeat is {repeat}. Choose 1 to {MAX_REPEAT}.")
    if cases is not None and not (expect or judge):
        raise UsageError("say what is right: add --expect COLUMN, or --judge STEP.")
    if (judge and field) or (expect and series.options.get("runs")):
        raise UsageError("--field doesn't go with --judge, nor --expect with --runs. Drop one.")
    terms = {"expect": expect, "field": field, "models": models, "repeat": repeat}
    fields = declared_fields(step)
    field = None if judge else field_among(fields, field, expect)
    groups = await series.cases(cases, expect, fields.get(field or "", step.output_type))
    known = [case for group in groups for case in group.cases.values()]
    recorded = any(group.like for group in groups)
    if expect and not (judge or field):
        _check_whole(fields, known[0].expected)
    judging: dict[str, Any] = {}
    if judge:
        judge = in_role(judge, f"{step.name}/judge", result_type(step.output_type))
        judging, terms["judge"] = {"judge": judge.plan, "takes": _takes(judge)}, judge.name
    variants = {model: changed(step.plan, model=model) for model in models}
    trials = [
        series.trial(plan, name, terms, variant=name if models else None, sample=n, **judging)
        for name, plan in (variants or {step.name: step.plan}).items()
        for n in range(repeat)
    ]
    passes = await series.run(trials, groups)
    if not (judge or fields):  # only now is it known what it gives
        outputs = [each.output for found in passes for each in found if not each.error]
        fields = {key: Any for each in outputs if isinstance(each, dict) for key in each}
        if not (field := field_among(fields, field, expect)) and expect:
            _check_whole(fields, known[0].expected)
        if field and outputs and not fields:
            raise UsageError(f'the output has no fields, so no "{field}". Leave out --field.')
    scored = []
    for index, case in enumerate(known):
        expected, samples = part(case.expected, field if recorded else None), dict[str, Any]()
        for trial, found in zip(trials, passes, strict=True):
            sample = found[index]
            if sample.error or not judge:
                right = not sample.error and same(part(sample.output, field), expected)
                sample = sample.model_copy(update={"score": float(right)})
            samples[trial.description] = [*samples.get(trial.description, ()), sample]
        input = case.input.prompt or ", ".join(file.path for file in case.input.files)
        scored.append(ScoredCase(name=case.name, input=input, expected=expected, samples=samples))
    return Evaluation(
        id=series.id, step=step.name, field=field, variants=_variants(scored, repeat), cases=scored
    )


def _check_whole(fields: Iterable[str], expected: Json) -> None:
    if fields and not (isinstance(expected, dict) or str(expected).lstrip().startswith("{")):
        raise UsageError(
            f"the output has several parts. Pick one with --field: {', '.join(fields)}"
        )


def _takes(judge: Any) -> list[str]:
    """A function that names `output` and more gets those by name."""
    names = inspect.signature(judge.__wrapped__).parameters if isinstance(judge, Function) else ()
    takes = [name for name in names if name in ("input", "output", "expected")]
    return takes if len(takes) > 1 else []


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
