"""The cheapest thresholds that are shown to keep a cascade in agreement with its last stage."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stretto.client.evaluation.statistics import at_most

_LEVELS = 100

Thresholds = tuple[float | None, ...]
"""One for each stage but the last. Under None, no score is enough."""


class Answer(NamedTuple):
    """What one stage made of one case."""

    score: float
    """Infinite where the cascade ends here, or goes on, under any threshold."""
    agrees: bool
    cost: float


Answers = Sequence[Sequence[Answer]]
"""By case, then by stage."""


def cases_needed(tunable: Sequence[bool], agreement: float, confidence: float) -> int:
    """With fewer, even a cascade that never disagrees proves nothing."""
    tested = math.ceil(math.log1p(-confidence) / math.log(agreement))
    return tested if _is_monotone(tunable) else math.ceil(tested * 1.5)


def cheapest(
    cases: Answers, tunable: Sequence[bool], agreement: float, confidence: float
) -> Thresholds | None:
    """Tests ever lower thresholds by an exact bound, and stops at the first that fails."""
    planned = tested = cases
    if not _is_monotone(tunable):  # their order must then owe nothing to the cases that test it
        mixed = random.Random(0).sample(cases, len(cases))
        planned, tested = mixed[: len(cases) // 3], mixed[len(cases) // 3 :]
    passed = []
    for thresholds in _descent(planned, tunable):
        if at_most(outcome(tested, thresholds)[0], len(tested), 1 - agreement) > 1 - confidence:
            break
        passed.append(thresholds)
    return min(passed, key=lambda each: outcome(cases, each)[1], default=None)


def outcome(cases: Answers, thresholds: Thresholds) -> tuple[int, float]:
    """On how many cases the cascade disagrees with its last stage, and what it costs."""
    bars = [*(math.inf if each is None else each for each in thresholds), -math.inf]
    misses, cost = 0, 0.0
    for case in cases:
        for answer, bar in zip(case, bars, strict=True):
            cost += answer.cost
            if answer.score >= bar:
                misses += not answer.agrees
                break
    return misses, cost


def _is_monotone(tunable: Sequence[bool]) -> bool:
    """Whether a lower threshold only ever takes cases from the last stage."""
    return not any(tunable[:-1])


def _descent(cases: Answers, tunable: Sequence[bool]) -> Iterator[Thresholds]:
    """Lowers one threshold at a time: whichever does the least harm."""
    levels: dict[int, list[float]] = {}
    for stage in (stage for stage, scored in enumerate(tunable) if scored):
        scores = sorted(case[stage].score for case in cases if math.isfinite(case[stage].score))
        levels[stage] = sorted(set(scores[:: len(scores) // _LEVELS or 1]))
    now: Thresholds = (None,) * len(tunable)
    yield now
    while moves := {s: (*now[:s], left[-1], *now[s + 1 :]) for s, left in levels.items() if left}:
        stage = min(moves, key=lambda each: len(moves) > 1 and outcome(cases, moves[each]))
        levels[stage].pop()
        yield (now := moves[stage])
