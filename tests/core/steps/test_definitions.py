import enum

import pytest
from pydantic import BaseModel

from stretto import (
    Agent,
    Budget,
    DefinitionError,
    cascade,
    compose,
    failover,
    flow,
    graph,
    loop,
    pipeline,
    pool,
    race,
    saved,
    step,
)


class Review(BaseModel):
    score: int


class Opaque: ...


@step
def double(n: int) -> int:
    """Twice n."""
    return 2 * n


a = Agent("a", model="openai:a")
p = pipeline("p")

WRONG = {
    'Did you mean "instructions"?': lambda: Agent("x", instuctions="y"),
    'Did you mean "timeout"?': lambda: race("r", [a], timout=1),
    'Did you mean "retries"?': lambda: step(retry=1)(len),
    'Did you mean "model"?': lambda: a.using(modle="x"),
    "can't change `tools`": lambda: a.using(tools=[double]),
    "can't change `skills`": lambda: a.using(skills=["style"]),
    "name: String should have at least 1": lambda: Agent(""),
    "timeout: Input should be greater than 0": lambda: a.using(timeout=0),
    "`tools` must be a list": lambda: Agent("x", tools="mcp:files"),
    'two tools named "double"': lambda: Agent("x", tools=[double, double]),
    "`output` is a type": lambda: Agent("x", output=Review(score=1)),
    "is not a JSON Schema": lambda: Agent("x", output={"type": "text"}),
    "Opaque can't travel": lambda: Agent("x", output=Opaque),
    "not a path inside a folder": lambda: Agent("x", outputs=["../x"]),
    "A name goes in name=": lambda: step("x"),
    "must be `async def`": lambda: flow(lambda x: x),
    "expected a step or a function": lambda: p.step("a"),
    "parallel() must be a list": lambda: p.parallel(a),
    "`cases` must be a dict": lambda: p.branch("kind", [a]),
    'Did you mean "initial"?': lambda: p.step(a, prompt="{inital}"),
    "has no steps": lambda: compose("c"),
    "has no candidates": lambda: failover("f", []),
    "the candidates must be a list": lambda: race("r", a),
    "neither a step nor a `provider:model`": lambda: cascade("c", ["small"]),
    "the agents must be a list": lambda: pool("l", a, capacity=1),
    "max_iterations": lambda: loop(a, until=bool, max_iterations=0),
    "two nodes named": lambda: graph("g").node("x", a).node("x", a),
    "has a cycle": lambda: graph("g").node("x", a).node("y", a, after="x").edge("y", "x"),
    "has a cycle: x -> x": lambda: graph("g").node("x", a, after="x"),
    "which is not a node": lambda: graph("g").node("x", a, after="y").plan,
    "{y}, which is not known": lambda: graph("g").node("x", a, prompt="{y}").node("y", a).plan,
    "has no model to instruct": lambda: double.using(output=Review),
    "task_queue": lambda: saved("s", task_queue=""),
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_definition_is_refused_with_its_cause(cause):
    with pytest.raises(DefinitionError) as refused:
        WRONG[cause]()
    assert cause in str(refused.value)


SHAPES = [
    a,
    p.step(a),
    race("r", [a]),
    failover("f", [a]),
    cascade("c", [a]),
    loop(a, until=lambda text: True),
    a.map(),
    pool("l", [a], capacity=1),
]


@pytest.mark.parametrize("given", [*SHAPES, double, graph("g").node("x", a)], ids=repr)
def test_using_leaves_the_original_as_it_was(given):
    before = given.plan.model_dump()
    variant = given.using(name="v", model="x:y", timeout=3, retries=1, budget=2).plan
    assert (variant.name, variant.model, variant.timeout, variant.retries) == ("v", "x:y", 3, 1)
    assert variant.budget == Budget(usd=2)
    assert given.plan.model_dump() == before


@pytest.mark.parametrize("given", SHAPES, ids=repr)
def test_another_output_reaches_the_answering_agent_and_keeps_the_limits(given):
    variant = given.using(timeout=3).using(output=Review)
    assert variant.output_type in (Review, list[Review])
    assert '"score"' in variant.plan.model_dump_json()
    assert (variant.name, variant.plan.timeout) == (given.name, 3)


def test_a_step_is_still_its_function():
    assert (double(2), double.name, double.plan.description) == (4, "double", "Twice n.")


def test_adding_a_stage_makes_a_new_pipeline():
    empty = p.plan.fingerprint
    one = p.step(a)
    assert one.plan.fingerprint == one.using().plan.fingerprint != empty
    one.step(double)
    assert [len(built.plan.stages) for built in (p, one)] == [0, 1]


async def test_cases_may_be_bools_numbers_and_enums(client):
    class Kind(enum.Enum):
        BILL = "bill"

    for chosen in (False, 2, Kind.BILL):
        route = p.branch(lambda _, key=chosen: key, {True: a, chosen: double})
        assert (await client.run(route, 4)).output == 8


async def test_builtins_are_steps(client):
    assert (await client.run(p.step(max).step(int).step(double), ["12", "21"])).output == 42
