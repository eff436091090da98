"""Which rows a sample takes, and what they say of the bill for all."""

import random
from collections.abc import Mapping, Sequence
from math import dist, hypot, sqrt
from statistics import fmean, linear_regression

from stretto.core.data.plain import Data, Json, as_text

Measured = tuple[int, float | None, float | None]
"""A completed row's index, its cost, and its seconds unless it was reused."""

_SKEW = 30
"""Chosen by simulation: from 20 rows on, it covers lognormal and Pareto costs."""


class Estimate(Data):
    """The bill for all `rows`, the sample included, and the time that the others would take.

    The bill lies between `low` and `high` at least 9 times in 10, unless a few rows that the
    sample missed cost far more than their length suggests. None is unknown.
    """

    rows: int
    cost_usd: float | None = None
    low: float | None = None
    high: float | None = None
    seconds: float | None = None


class Sample(Data):
    rows: int
    length: int
    squares: int
    """The sums of all rows' lengths, and of the squares of those."""
    lengths: dict[int, int]
    """Of those that are taken, by index."""

    @staticmethod
    def of(lengths: Sequence[int], size: int) -> Sample:
        """One row at random from each of `size` equal stretches, so no order or period misleads.

        The same rows give the same sample.
        """
        rows, size, chance = len(lengths), min(size, len(lengths)), random.Random(sum(lengths))
        stretches = ((n * rows // size, (n + 1) * rows // size) for n in range(size))
        taken = [first + int(chance.random() * (end - first)) for first, end in stretches]
        sums = {"length": sum(lengths), "squares": sum(each * each for each in lengths)}
        return Sample(rows=rows, lengths={index: lengths[index] for index in taken}, **sums)

    def estimate(self, measured: Sequence[Measured], concurrency: int) -> Estimate:
        rest, took = self.rows - len(measured), [row[2] for row in measured if row[2] is not None]
        seconds = round(fmean(took) * max(rest / concurrency, bool(rest)), 1) if took else None
        costs = [cost for _, cost, _ in measured if cost is not None]
        bills: Sequence[float] = []
        if costs and len(costs) == len(measured):
            lengths = [self.lengths[index] for index, _, _ in measured]
            each = self._per_row(costs, lengths, rest) if rest else [0.0] * 3
            bills = [round(sum(costs) + rest * cost, 9) for cost in each]
        figures: Mapping[str, float] = dict(zip(("cost_usd", "low", "high"), bills, strict=False))
        return Estimate(rows=self.rows, seconds=seconds, **figures)

    def _per_row(self, costs: list[float], lengths: list[int], rest: int) -> list[float]:
        """The mean cost of the other rows and, given three rows to go by, its bounds.

        Every row's length is known, so a line through the sample allows for long rows it missed.
        """
        count, mean, usual = len(costs), fmean(costs), fmean(lengths)
        gap = (self.length - sum(lengths)) / rest - usual
        spread = sum((each - usual) ** 2 for each in lengths)
        steepest = mean / usual  # a line with no fixed part
        slope = min(max(linear_regression(lengths, costs).slope, 0), steepest) if spread else 0
        likely = mean + slope * gap
        if count < 3 or not mean:
            return [likely] * (1 if count < 3 else 3)
        line = [mean + slope * (each - usual) for each in lengths]
        noise = dist(costs, line) / sqrt(count - 2)
        # A long row strays further from the line than a short one, in the sample and outside it.
        stray = hypot(*(cost / at - 1 for cost, at in zip(costs, line, strict=True))) / sqrt(
            count - 2
        )
        variance = (self.squares - hypot(*lengths) ** 2) / rest - (usual + gap) ** 2
        outside = sqrt((likely**2 + slope**2 * max(variance, 0)) / rest)
        error = stray * hypot(likely * hypot(*line) / sum(line), outside)
        student = 2 + 3 / (count - 2) + 8 / (count - 2) ** 3  # a little over its 97.5% quantile
        tilt = student * noise / sqrt(spread) if spread else steepest
        slopes = max(slope - tilt, 0), min(slope + tilt, steepest * (1 + stray))
        low, high = sorted(mean + gap * each for each in slopes)
        # A sample of skewed rows mostly misses the dearest, and so understates its own noise too.
        skew = _SKEW * stray / sqrt(count)
        return [likely, max(low - student * error, 0), high + (student + skew) * error]


def length_of(row: Json) -> int:
    """With the content of a row that is a file."""
    size = row.get("size") if isinstance(row, dict) and "blob" in row else None
    return len(as_text(row)) + (size if isinstance(size, int) else 1)
