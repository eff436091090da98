import functools
import math
import os
import subprocess
import sys
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, SecretStr

from stretto import Agent, DefinitionError, Input, failover, flow, pipeline, pool, step
from stretto.testing import Fail, Use

a, b = (Agent(name, model=f"openai:{name}") for name in "ab")


class Awkward(BaseModel):
    read: int = Field(0, validation_alias="Read")
    written: int = Field(0, serialization_alias="Written")
    both: int = Field(0, alias="Both")
    limits: list[float] = []
    tags: set[str] = set()


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


async def test_aliases_infinities_and_sets_come_back_as_they_were_sent(client):
    @step
    def same(values: list[Awkward]) -> list[Awkward]:
        return values

    @flow
    async def through(values: list[Awkward]) -> list[Awkward]:
        return (await same.run(values)).output

    sent = [Awkward(Read=1, written=2, Both=3, limits=[-math.inf, math.inf], tags={*"abc"})]
    assert (await client.run(through, sent)).output == sent


def test_a_set_gives_the_same_key_in_every_process():
    script = "from stretto.core.data.values import Value; print(Value.of({'t': {*'abcdefgh'}}).key)"
    keys = {
        subprocess.check_output(
            [sys.executable, "-P", "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(keys) == 1


async def test_a_secret_is_refused_rather_than_turned_into_asterisks(client):
    class Login(BaseModel):
        password: SecretStr

    with pytest.raises(DefinitionError, match="a secret in it"):
        await client.run(a, Login(password="hunter2"))


async def test_a_contests_output_has_its_winners_type(client, models):
    models.on("a", Fail(503)).on("b", {"name": "Rex"})
    either = failover("either", [a.using(output=Cat), b.using(output=Dog)])
    for shape in (either, pipeline("p").step(str.strip).step(either)):
        assert (await client.run(shape, "x")).output == Dog(name="Rex")


async def test_parallel_branch_and_pool_tell_apart_classes_of_one_shape(client, models):
    models.on("*", {"name": "Rex"})
    cat, dog = a.using(output=Cat), b.using(output=Dog)
    pets = [Cat(name="Rex"), Dog(name="Rex")]

    both = pipeline("p").parallel([cat, dog])
    assert (await client.run(both, "x")).output == pets
    for naming in (
        pipeline("p").parallel([cat, dog], accumulate=lambda each: repr(each)),
        both.step(lambda each: repr(each)),
        both.step(str, prompt=lambda previous: repr(previous.output)),
    ):
        assert (await client.run(naming, "x")).output == repr(pets)
    (row,) = (await client.run(both.map(on_error="collect"), ["x"])).output
    assert row.output == pets

    routed = pipeline("p").branch(str, {"cat": cat, "dog": dog}, default=dog)
    outputs = [(await client.run(routed, case)).output for case in ("cat", "dog", "other")]
    assert outputs == [*pets, pets[1]]

    in_turn = pool("pets", [cat, dog], capacity=1)
    assert {type((await client.run(in_turn, "x")).output) for _ in pets} == {Cat, Dog}


async def test_a_step_is_not_handed_a_guess_between_classes_of_one_shape(client, models, failure):
    models.on("*", {"name": "Rex"})
    routed = pipeline("p").branch(str, {"cat": a.using(output=Cat), "dog": b.using(output=Dog)})

    def named(pets: list[Cat | Dog]) -> str:
        return repr(pets)

    rex = Dog(name="Rex")
    assert (await client.run(routed.step(lambda pet: repr(pet)), "dog")).output == repr(rex)
    assert (await client.run(step(named), [rex])).output == repr([rex])
    refused = await failure(client.run(step(named), [{"name": "Rex"}]))
    assert "could be a Cat or a Dog" in refused.error.message

    class Yes(BaseModel):
        kind: Literal["yes"] = "yes"

    class No(BaseModel):
        kind: Literal["no"] = "no"

    def which(answer: Yes | No) -> str:
        return type(answer).__name__

    assert (await client.run(step(which), No())).output == "No"


async def test_a_hint_may_carry_notes_that_cannot_be_hashed(client, models):
    Noted = Annotated[Cat, {"kept": "indoors"}]

    @step
    def same(cat: Noted) -> Noted:
        return cat

    tom = Cat(name="Tom")
    models.on("a", {"name": "Tom"}).on("b", "text")
    for shape in (same, a.using(output=Noted), failover("f", [same, b])):
        assert (await client.run(shape, tom)).output == tom
    assert (await client.run(pipeline("p").parallel([same, b]), tom)).output == [tom, "text"]
    assert (await client.run(same.map(on_error="collect"), [tom])).output[0].output == tom


async def test_the_text_of_a_returned_input_goes_on_beside_its_data(client, models):
    models.on("a", lambda request: request.prompt)
    chain = pipeline("p").step(lambda _: Input("Compare.", data=[1, 2])).step(a)
    assert (await client.run(chain)).text == 'Compare.\n\n{"upstream":[1,2]}'


async def test_a_model_can_neither_see_nor_replace_what_a_partial_binds(client, models):
    def lookup(order: int, tenant: str) -> str:
        """Find an order."""
        return f"{order} of {tenant}"

    models.on("a", Use("lookup", {"order": 7, "tenant": "other"}), Use("lookup", {"order": 7}), ".")
    clerk = Agent("a", model="openai:a", tools=[functools.partial(lookup, tenant="acme")])
    refused, answered = (await client.run(clerk, "x")).tool_calls
    assert (refused.is_error, answered.result) == (True, "7 of acme")
    offered = str(models.requests[0].body["tools"])
    assert "Find an order." in offered and "acme" not in offered
