"""Hints without quotes, type parameters, aliases and `frozendict` travel like any others."""

import dataclasses
import typing

import pytest
from pydantic import AfterValidator, BaseModel

from stretto import compose, step


class Tree(BaseModel):
    children: list[Tree] = []
    leaf: Leaf | None = None


class Leaf(BaseModel):
    n: int


@dataclasses.dataclass
class Box[T]:
    item: T
    more: Box[T] | None = None


class Page[T](BaseModel):
    items: list[T]


class Closed(typing.TypedDict, closed=True):
    leaf: Leaf


type Leaves = list[Leaf]
type Pair[T] = tuple[T, T]
type Nest = Leaf | list[Nest]
type Cents = typing.Annotated[int, AfterValidator(lambda n: n * 100)]
type Named[T] = dict[str, T]
type Same[T] = T

LEAF = Leaf(n=1)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Tree, Tree(children=[Tree(leaf=LEAF)])),
        (Box[Leaf], Box(LEAF, Box(LEAF))),
        (Page[Leaf], Page[Leaf](items=[LEAF])),
        (Closed, {"leaf": LEAF}),
        (Leaves, [LEAF]),
        (Pair[Leaf], (LEAF, LEAF)),
        (Nest, [LEAF, [LEAF]]),
        (frozendict[str, Leaf], frozendict(a=LEAF)),
        (dict[str, int], frozendict(a=1)),
    ],
)
async def test_a_value_arrives_as_it_left(client, kind, value):
    def same(given: kind) -> kind:
        return given

    assert (await client.run(compose("c", step(lambda _: value), step(same)))).output == value


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        (Pair[Cents], [1, 2], (100, 200)),
        (Named[Pair[Cents]], {"a": [1, 2]}, {"a": (100, 200)}),
        (Same[Cents], 1, 100),
        (Box[Cents], {"item": 1}, Box(100)),
        (frozendict[str, Cents], {"a": 1}, frozendict(a=100)),
    ],
)
async def test_its_validators_run_once(client, kind, given, expected):
    def same(value: kind) -> kind:
        return value

    output = (await client.run(compose("c", step(same), step(same, name="again")), given)).output
    assert (output, type(output)) == (expected, type(expected))


async def test_a_generic_function_is_a_step(client):
    @step
    def first[T](items: list[T]) -> T:
        return items[0]

    assert (await client.run(first, [3, 4])).output == 3
