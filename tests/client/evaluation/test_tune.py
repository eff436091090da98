import math
import random
import re

import pytest
from pydantic import BaseModel

from stretto import Agent, Price, Stage, UsageError, cascade, connect
from stretto.client.evaluation.statistics import interval, paired_chance
from stretto.client.evaluation.thresholds import Answer, cheapest


class Guess(BaseModel):
    label: str
    sure: float


guess = Agent("guess", model="openai:small", output=Guess)


def tiers(threshold=None):
    small = Stage(guess, score="sure", threshold=threshold)
    return cascade("tiers", [small, Stage(guess, model="openai:large")])


@pytest.fixture
async def client(home, models, tmp_path):
    """The small model is as sure as the case's number is high, and wrong below 10."""

    def small(request):
        n = int(re.search(r"\d+", request.prompt)[0])
        return {"label": "yes" if n >= 10 else "no", "sure": n / 100}

    models.on("small", small).on("large", {"label": "yes", "sure": 1})
    prices = {"openai:small": Price(input=1, output=0), "openai:large": Price(input=10, output=0)}
    settings = models.settings.model_copy(update={"folder": tmp_path, "prices": prices})
    async with connect(home=home, settings=settings) as opened:
        yield opened


async def test_it_finds_the_lowest_safe_threshold_and_eval_reuses_its_calls(client, models):
    cases = [f"case {n}" for n in range(30)]
    found = await client.tune(tiers(), cases, field="label", agreement=0.8, confidence=0.9)
    # Of 30 cases, 2 misses have a chance of 4% at an agreement of 80%, and 3 one of 12%.
    assert (found.thresholds, found.agreed, len(models.calls())) == ([0.08], 28, 60)
    assert found.saving == pytest.approx(1 - (30 * 1 + 8 * 10) / (30 * 10))

    stricter = await client.tune(tiers(0.08), cases, field="label", agreement=0.9)
    assert (stricter.thresholds, stricter.paid_usd) == ([0.1], 0)
    [tuned] = (
        await client.evaluate(tiers(0.08), cases, judge=lambda r: r.output.label == "yes")
    ).variants
    assert (tuned.score, len(models.calls())) == (28 / 30, 60)
    assert tuned.cost_usd == pytest.approx(30 * 0.0001 * (1 - found.saving))


async def test_a_resume_finishes_all_stages(client, models, failure, id):
    cases, terms = [f"case {n}" for n in range(10, 14)], {"agreement": 0.5, "confidence": 0.9}
    await failure(client.tune(tiers(), cases, field="label", id=id, budget=0, **terms))
    found = (await client.resume(id, tiers(), budget=1)).output
    assert (found.thresholds, len(models.calls())) == ([0.1], 8)


async def test_what_cannot_be_tuned_is_refused_before_spending(client, models):
    many = [f"case {n}" for n in range(59)]
    for step, cases, options, cause in [
        (tiers(), many[:58], {}, "58 cases are too few.* at least 59"),
        (tiers(), many, {"agreement": 95}, "between 0 and 1"),
        (tiers(), many, {"field": "lable"}, 'Did you mean "label"'),
        (guess, many, {}, "Name a cascade"),
        (cascade("plain", [guess, guess]), many, {}, "has a `score`"),
    ]:
        with pytest.raises(UsageError, match=cause):
            await client.tune(step, cases, **options)
    assert not models.calls()


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_guarantee_fails_no_more_often_than_it_states(stages):
    """Each stage's score is one of ten levels, at which it misses with a known chance."""
    draw, levels, broken, saved = random.Random(7), [n / 10 for n in range(10)], 0, []

    def misses(score, stage):
        return (1 - score) ** 2 * (0.6, 0.4)[stage]

    def answer(stage):
        return Answer(score := draw.choice(levels), draw.random() >= misses(score, stage), 1)

    for _ in range(1000):
        cases = [[*map(answer, range(stages)), Answer(-math.inf, True, 20)] for _ in range(150)]
        risk, left = 0.0, 1.0
        for stage, bar in enumerate(cheapest(cases, [True] * stages, 0.9, 0.9)):
            taken = [score for score in levels if bar is not None and score >= bar]
            risk += left * sum(misses(score, stage) for score in taken) / 10
            left *= 1 - len(taken) / 10
        broken += risk > 0.1
        saved.append(1 - left)
    print(f"broken in {broken} of 1000; {sum(saved) / 10:.0f}% spared the last stage")
    assert broken <= 100 and sum(saved) / 1000 > 0.5


def test_intervals_and_paired_tests_match_known_values():
    assert interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert interval(1, 10) == pytest.approx((0.7225, 1), abs=1e-4)
    assert paired_chance([1] * 9 + [0] + [1] * 50, [0] * 9 + [1] * 51) == pytest.approx(22 / 1024)
    assert paired_chance([1, 0], [1, 0]) == 1
    assert paired_chance([1, 0.5, 0.25], [0, 0, 0]) == pytest.approx(2 / 8, abs=0.03)


async def test_eval_reuses_the_scorer_of_a_later_stage(client, models):
    models.on("rate", "0.5")
    rate = Agent("rate", model="openai:rate")
    early = [Stage(guess, score=rate, threshold=0.9) for _ in range(2)]
    job, cases = cascade("job", [*early, Stage(guess, model="openai:large")]), ["10", "11", "12"]
    await client.tune(job, cases, field="label", agreement=0.3, confidence=0.5)
    paid = len(models.calls())
    await client.evaluate(job, cases, judge=lambda result: True)
    assert len(models.calls()) == paid == 15
