"""Seeded random types and values: each reads back as it was sent, and no validator runs."""

import dataclasses
import enum
import json
import math
import random
import typing
import uuid
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated

import pydantic
import pytest
from pydantic import AfterValidator, BeforeValidator, Field, RootModel, create_model

from stretto.core.code.hints import building
from stretto.core.code.typed import restore
from stretto.core.data.values import Value

Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
LEAVES = {
    int: [0, -7, 2**70],
    float: [0.5, 3.0, math.nan, -math.inf],
    str: ["", "NaN", "3", "2026-01-03", "[1]", "red", "é😀"],
    bool: [True, False],
    date: [date(2026, 1, 3)],
    timedelta: [timedelta(hours=1)],
    Decimal: [Decimal("1.10")],
    uuid.UUID: [uuid.UUID(int=5)],
    Colour: list(Colour),
}
ran = []


def counted(value):
    ran.append(value)
    return value


def bumped(number):
    return counted(number) + 1


class Types:
    """Each method gives a hint, and a function that makes a value of it."""

    def __init__(self, seed):
        self.random, self.classes = random.Random(seed), 0

    def any(self, depth):
        makers = [self.leaf, self.holder, self.union, self.record, self.record]
        return self.random.choice(makers)(depth - 1) if depth else self.leaf(0)

    def leaf(self, depth):
        kind = self.random.choice(list(LEAVES))
        return kind, lambda: self.random.choice(LEAVES[kind])

    def holder(self, depth):
        (kind, make), (other, make_other) = self.any(depth), self.any(depth)
        some = lambda: [make() for _ in range(self.random.randrange(3))]  # noqa: E731
        return self.random.choice(
            [
                (list[kind], some),
                (tuple[kind, ...], lambda: tuple(some())),
                (tuple[kind, other], lambda: (make(), make_other())),
                (dict[str, kind], lambda: {str(at): each for at, each in enumerate(some())}),
                (dict[int, kind], lambda: dict(enumerate(some()))),
                (set[date], lambda: {date(2026, 1, 3), date(2025, 1, 3)}),
            ]
        )

    def union(self, depth):
        members = [self.random.choice([self.leaf, self.record])(depth) for _ in range(3)]
        members.append((None, lambda: None))
        kind = typing.Union[tuple(kind for kind, _ in members)]  # noqa: UP007
        return kind, lambda: self.random.choice(members)[1]()

    def record(self, depth):
        kind, make = self.any(depth)
        self.classes += 1
        name, style = f"Record{self.classes}", self.random.randrange(6)
        if style == 0:

            def post_init(self):
                self.n = bumped(self.n)

            fields, body = [("n", int), ("part", kind)], {"__post_init__": post_init}
            cls = dataclasses.make_dataclass(name, fields, namespace=body)
        elif style == 1:
            with building(kind):
                cls = type(name, (RootModel[Annotated[kind, AfterValidator(counted)]],), {})
            return cls, lambda: cls.model_construct(make())
        else:
            n = Annotated[int, self.random.choice([AfterValidator, BeforeValidator])(bumped)]
            part = Field(alias="Part") if style == 2 else ...
            checks = {"all": pydantic.model_validator(mode="after")(counted)} if style == 3 else {}
            n = int if style == 4 else n
            with building(kind):
                cls = create_model(name, n=(n, ...), part=(kind, part), __validators__=checks)
            return cls, lambda: cls.model_construct(n=1, part=make())
        return cls, lambda: cls(n=1, part=make())


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_a_value_reads_back_as_it_was_sent(first):
    for seed in range(first, first + 100):
        kind, make = Types(seed).any(4)
        for sent in (make(), make()):
            stored = Value.of(sent).model_dump_json()
            value = Value.model_validate(json.loads(stored, parse_constant=pytest.fail))
            ran.clear()
            got = restore(value.data, kind, origin=value.origin)
            assert (Value.of(got).model_dump_json(), ran) == (stored, []), (seed, kind)
