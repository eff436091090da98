"""Runs every stage of a cascade on every case, and finds its thresholds from that."""

import math

from stretto.client.evaluation.comparing import field_of, part, same, type_of
from stretto.client.evaluation.scoring import total
from stretto.client.evaluation.series import Series
from stretto.client.evaluation.thresholds import Answer, cases_needed, cheapest, outcome
from stretto.core.data.errors import UsageError
from stretto.core.data.plain import Data
from stretto.core.wire.plans import Candidate, ContestPlan, Labels, changed
from stretto.core.wire.trials import TrialResult


class Tuning(Data):
    """With `confidence`, these thresholds keep `agreement` on cases like those given."""

    id: str
    thresholds: list[float | None]
    """One for each of `stages` but the last. None where no score is safe, or there is none."""
    saving: float | None
    """The share of the last stage's cost that is saved. None if a price is unknown."""
    stages: list[str]
    agreement: float
    confidence: float
    cases: int
    agreed: int
    """On how many of them the tuned cascade gave the last stage's answer."""
    paid_usd: float | None


async def tune(series: Series, agreement: float, confidence: float) -> Tuning:
    plan, labels = series.step.plan, Labels()
    if not isinstance(plan, ContestPlan) or plan.kind != "cascade":
        raise UsageError(f'"{plan.name}" is a {plan.kind}. Name a cascade.')
    if not any(tunable := [each.score is not None for each in plan.candidates[:-1]]):
        raise UsageError(f'no stage of "{plan.name}" before the last has a `score`. Give one.')
    if not (0 < agreement < 1 and 0 < confidence < 1):
        raise UsageError("--agreement and --confidence lie between 0 and 1, as 0.95 does.")
    field_of(series.step, series.options)  # refuses a wrong one before spending
    size = len(cases := await series.cases())
    if size < (needed := cases_needed(tunable, agreement, confidence)):
        raise UsageError(
            f"{size:,} cases are too few: an agreement of {agreement:g} at a confidence of "
            f"{confidence:g} needs at least {needed:,}. Add cases, or ask for less."
        )
    terms, trials = {"agreement": agreement, "confidence": confidence}, []
    for index, each in enumerate(plan.candidates):  # alone, its calls keep the keys they have there
        step = changed(each.step, name=labels(each.step))
        last = each is plan.candidates[-1]
        alone = Candidate(step=step) if last else changed(each, step=step, threshold=None)
        trials.append(
            series.trial(changed(plan, candidates=[alone]), step.name, terms, stage=index)
        )
    passes = await series.run(trials, cases)
    if not (finals := [each.output for each in passes[-1] if not each.error]):
        raise UsageError(f"the last stage failed on every case: {passes[-1][0].error}")
    kind = type_of(series.step, field := field_of(series.step, series.options, finals))
    priced = total(each.cost_usd for found in passes for each in found)

    def answer(sample: TrialResult, final: TrialResult) -> Answer:
        """Without prices, the cheapest thresholds spare the last stage most often."""
        cost = sample.cost_usd or 0 if priced else float(sample is final)
        if sample is final or (sample.error and sample.error.kind == "exhausted"):  # it moves on
            return Answer(-math.inf, True, cost)
        agrees = not (sample.error or final.error)
        agrees = agrees and same(part(sample.output, field), part(final.output, field), kind)
        return Answer(math.inf if sample.score is None else sample.score, agrees, cost)

    answers = [[answer(each, case[-1]) for each in case] for case in zip(*passes, strict=True)]
    if (thresholds := cheapest(answers, tunable, agreement, confidence)) is None:
        agreed = size - outcome(answers, (None,) * len(tunable))[0]
        raise UsageError(
            f"no thresholds keep that agreement: even at best, {agreed:,} of {size:,} cases agree. "
            f"Look for a stage that fails, or has no `score`: stretto show {series.id}"
        )
    misses, cost = outcome(answers, thresholds)
    alone_usd = priced and total(each.cost_usd for each in passes[-1])
    return Tuning(
        id=series.id,
        thresholds=list(thresholds),
        saving=1 - cost / alone_usd if alone_usd else None,
        stages=[trial.description for trial in trials],
        agreement=agreement,
        confidence=confidence,
        cases=size,
        agreed=size - misses,
        paid_usd=total(each.paid_usd for found in passes for each in found),
    )
