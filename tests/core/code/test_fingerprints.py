"""A fingerprint decides whether a resumed run may reuse a call."""

import functools
import runpy
import subprocess
import sys

import pytest

from stretto import Agent, DefinitionError, pipeline, step

SOURCE = "from stretto import step\n@step\ndef f(text):\n    return len(text) > 20\n"


@pytest.fixture
def fingerprint(tmp_path_factory):
    def of(source):
        path = tmp_path_factory.mktemp("source") / "module.py"
        path.write_text(source)
        return runpy.run_path(str(path))["f"].plan.fingerprint

    return of


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("> 20", "> 50", False),
        ("@step", "@step(version='2')", False),
        ("> 20", ">   20  # long enough", True),
        ("@step", "\n\n@step(timeout=5, retries=2)", True),
    ],
)
def test_an_edit_counts_only_if_it_may_change_the_result(fingerprint, old, new, same):
    assert (fingerprint(SOURCE) == fingerprint(SOURCE.replace(old, new))) is same


def test_captured_and_bound_values_count():
    def above(limit):
        return lambda n: n > limit

    def between(limit, n):
        return n < limit

    for make in (above, lambda limit: functools.partial(between, limit)):
        assert len({step(make(limit)).plan.fingerprint for limit in (1, 1, 2)}) == 2


def test_what_an_agent_is_told_counts_and_its_limits_do_not():
    agent = Agent("a", model="openai:a", instructions="Review.")
    limited = agent.using(timeout=1, retries=1, budget=1)
    edited = [agent.using(model="openai:b"), agent.using(instructions="x"), agent.using(output=int)]
    for wrap in (lambda inner: inner, pipeline("p").step):
        assert wrap(limited).plan.fingerprint == wrap(agent).plan.fingerprint
        assert len({wrap(each).plan.fingerprint for each in (agent, *edited)}) == 4


def test_a_fingerprint_is_the_same_in_every_process(tmp_path):
    (tmp_path / "show.py").write_text(
        "from stretto import step\n"
        "def among(words): return lambda word: word in words or word in {'x', 'y', 'z'}\n"
        "print(step(among({'a', 'b', 'c'})).plan.fingerprint)"
    )
    command = [sys.executable, tmp_path / "show.py"]
    seen = {subprocess.check_output(command, env={"PYTHONHASHSEED": seed}) for seed in "12"}
    assert len(seen) == 1


def test_a_hint_that_only_a_type_checker_knows_is_refused_only_on_the_step_itself():
    class Shop:
        def __init__(self, rate: int, db: Database | None = None):  # noqa: F821
            self.rate = rate

        def price(self, n: int):
            return n * self.rate

        def save(self, row: Row):  # noqa: F821
            return row

    assert len({step(Shop(rate).price).plan.fingerprint for rate in (1, 1, 2)}) == 2
    with pytest.raises(DefinitionError, match=r"'Row' is not defined.* Define or import that type"):
        step(Shop(1).save)
