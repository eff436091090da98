import dataclasses
import datetime
import functools
import re

import pytest

from stretto import step


@dataclasses.dataclass
class Rule:
    limit: int


class Scorer:
    def __init__(self, limit, api_key="a key"):
        self._limit, self.api_key, self.calls = limit, api_key, 0

    def score(self, text):
        self.calls += 1
        return len(text) > self._limit

    __call__ = score


def scaled(factor):
    return lambda function: functools.wraps(function)(lambda x: factor * function(x))


def over(captured):
    return lambda text: (text, captured)


def version(function, **options):
    return step(function, name="f", **options).plan.fingerprint


@pytest.mark.parametrize(
    "make",
    [
        Scorer,
        lambda n: Scorer(n).score,
        lambda n: functools.partial(Scorer.score, Scorer(0), text=Rule(n)),
        lambda n: over(Rule(n)),
        lambda n: over([object(), {"rule": Rule(n)}]),
        lambda n: over(datetime.date(2030, 1, n)),
        lambda n: over(re.compile("a" * n)),
        lambda n: over(over(n)),
    ],
)
def test_the_data_that_a_function_carries_is_part_of_it(make):
    assert version(make(1)) == version(make(1)) != version(make(2))


def test_an_objects_state_and_keys_are_not_part_of_it():
    used = Scorer(1, api_key="a mended key")
    used.score("text")
    assert version(used.score) == version(Scorer(1).score)


def test_a_decorators_arguments_count_but_the_steps_limits_dont():
    @step(timeout=1)
    @scaled(2)
    def price(x):
        return x

    first = price

    @step(timeout=9)
    @scaled(2)
    def price(x):
        return x

    second = price

    @step(timeout=9)
    @scaled(3)
    def price(x):
        return x

    assert first.plan.fingerprint == second.plan.fingerprint != price.plan.fingerprint


def test_a_lambda_is_told_from_the_rest_of_its_line():
    up, down = version(lambda x: x + 1), version(lambda x: x - 1)
    assert version(lambda x: x + 1, timeout=5) == up != down


def test_a_function_that_captures_itself_has_a_fingerprint():
    def down(n):
        return n and down(n - 1)

    assert version(down) == version(down)
