"""How sure a score, a difference and a guarantee are."""

import math
import random
from collections.abc import Sequence

_Z = 1.96
_DRAWS = 2000


def interval(score: float, cases: int) -> tuple[float, float]:
    """Wilson's, at 95%. For scores between 0 and 1 it errs on the wide side."""
    middle = (score * cases + _Z**2 / 2) / (cases + _Z**2)
    half = _Z * math.sqrt(score * (1 - score) * cases + _Z**2 / 4) / (cases + _Z**2)
    return max(0.0, min(score, middle - half)), min(1.0, max(score, middle + half))


def paired_chance(a: Sequence[float], b: Sequence[float]) -> float:
    """How often a gap this wide would come of swapping the two scores of cases at random."""
    gaps = [x - y for x, y in zip(a, b, strict=True) if x != y]
    if len({abs(gap) for gap in gaps}) <= 1:  # McNemar's exact test
        wins = sum(gap > 0 for gap in gaps)
        return min(1.0, 2 * at_most(min(wins, len(gaps) - wins), len(gaps), 0.5))
    coin, seen = random.Random(0).random, abs(sum(gaps)) - 1e-9
    wide = sum(abs(sum(g if coin() < 0.5 else -g for g in gaps)) >= seen for _ in range(_DRAWS))
    return (wide + 1) / (_DRAWS + 1)


def at_most(k: int, n: int, p: float) -> float:
    """The binomial distribution's lower tail."""
    ways = (math.lgamma(n + 1) - math.lgamma(i + 1) - math.lgamma(n - i + 1) for i in range(k + 1))
    hit, miss = math.log(p), math.log1p(-p)
    return sum(math.exp(each + i * hit + (n - i) * miss) for i, each in enumerate(ways))
