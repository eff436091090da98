"""How often a sample's interval holds the true bill. `pytest -s` prints the figures."""

import random

import pytest

from stretto.core.data.sampling import Sample

TRIALS, ROWS = 1000, 300


def short(chance):
    return chance.randint(80, 120)


def by_length(length, chance):
    return length, (200 + length) * chance.lognormvariate(0, 0.3)


KINDS = {
    "even": lambda c, n: (short(c), c.uniform(0.5, 1.5)),
    "lognormal 1": lambda c, n: (short(c), c.lognormvariate(0, 1)),
    "lognormal 2": lambda c, n: (short(c), c.lognormvariate(0, 2)),
    "pareto 1.5": lambda c, n: (short(c), c.paretovariate(1.5)),
    "a tenth costs 20 times": lambda c, n: (short(c), c.uniform(1, 1.4) * 20 ** (c.random() < 0.1)),
    "the last tenth costs 20 times": lambda c, n: (short(c), 20 ** (n >= ROWS * 0.9)),
    "lognormal 2 in length": lambda c, n: by_length(int(100 * c.lognormvariate(0, 2)) + 1, c),
    "2% are 100 times as long": lambda c, n: by_length(short(c) * 100 ** (c.random() < 0.02), c),
}


def estimate(rows, size):
    sample = Sample.of([length for length, _ in rows], size)
    return sample.estimate([(index, rows[index][1], 2.0) for index in sample.lengths], 10)


def coverage(kind, make, size):
    """The share of intervals that held the bill, and their median `high` against it."""
    chance, held, highs = random.Random(0), 0, []
    for _ in range(TRIALS):
        rows = [make(chance, number) for number in range(ROWS)]
        found, bill = estimate(rows, size), sum(cost for _, cost in rows)
        assert found.low <= found.cost_usd <= found.high
        held += found.low <= bill <= found.high
        highs.append(found.high / bill)
    high = sorted(highs)[TRIALS // 2]
    print(f"{kind}: held {held / TRIALS:.1%}, with a median high of {high:.1f} times the bill")
    return held / TRIALS, high


@pytest.mark.parametrize("kind", KINDS)
def test_30_rows_hold_the_bill_nine_times_in_ten(kind):
    held, high = coverage(kind, KINDS[kind], 30)
    assert held >= 0.9
    assert high < (1.3 if kind == "even" else 7)  # an interval can't pass by being endless


@pytest.mark.parametrize("size", [30, 50])
def test_rare_dear_rows_are_allowed_for_whenever_the_sample_meets_one(size):
    def row(chance, number):
        return short(chance), chance.uniform(1, 1.4) * 50 ** (chance.random() < 0.05)

    held, _ = coverage(f"a twentieth costs 50 times, {size} rows", row, size)
    assert held == pytest.approx(1 - 0.95**size, abs=0.03)


def test_rows_that_cost_the_same_or_by_their_length_leave_no_doubt():
    lengths = [10 + number * 7 % 90 for number in range(110)]
    for cost in (lambda length: 0.5, lambda length: 1 + length / 100, lambda length: 0):
        found = estimate([(length, cost(length)) for length in lengths], 10)
        bill = pytest.approx(sum(map(cost, lengths)))
        assert (found.low, found.cost_usd, found.high, found.seconds) == (bill, bill, bill, 20)


def test_too_few_rows_give_no_interval_and_an_unknown_price_no_bill():
    few, whole = estimate([(5, 1.0)] * 10, 2), estimate([(5, 1.0), (5, 3.0)], 50)
    assert (few.cost_usd, few.low, few.high) == (10, None, None)
    assert (whole.low, whole.cost_usd, whole.high, whole.seconds) == (4, 4, 4, 0)
    assert estimate([(5, None)] * 10, 5).cost_usd is None
    assert estimate([], 5).rows == 0
