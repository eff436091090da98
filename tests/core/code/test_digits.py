"""A JSON number reaches a `Decimal` with all its digits, wherever it stands."""

import json
import random
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field

from stretto import Agent, step
from stretto.core.code.plain_data import digits_schema, validated
from stretto.core.data.digits import with_digits
from stretto.testing import Use

LONG = "1.000000000000000001"


class Part(BaseModel):
    amount: Annotated[Decimal | None, Field(ge=0, alias="Amount")] = None
    parts: list[Part] = []


def read(text, kind):
    return with_digits(json.loads(text), text, digits_schema(kind))


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        (Decimal, "%s"),
        (list[Decimal | None], "[null, %s]"),
        (dict[str, tuple[int, Decimal]], '{"a": [1, %s]}'),
        (Part, '{"parts": [{"parts": [{"Amount": %s}]}]}'),
    ],
)
def test_a_number_reads_as_its_text_would(kind, form):
    chance = random.Random(1)
    for _ in range(200):
        digits = "".join(chance.choices("0123456789", k=chance.randint(1, 30)))
        number = f"{chance.randint(0, 999)}.{digits}" + chance.choice(["", "e5", "E-400"])
        quoted = json.loads(form % f'"{number}"')
        assert validated(read(form % number, kind), kind) == validated(quoted, kind)


@pytest.mark.parametrize("kind", [float, float | str, float | Literal["none"], int | str, Any])
def test_other_numbers_stay_numbers(kind):
    assert repr(read(f"[{LONG}]", list[kind])) == "[1.0]"


@pytest.mark.parametrize("model", ["openai:m", "anthropic:m"])
@pytest.mark.parametrize(("kind", "form"), [(Decimal, '{"value": %s}'), (Part, '{"Amount": %s}')])
async def test_a_models_arguments_and_answer(client, models, model, kind, form):
    paid = []

    def pay(amount: Decimal) -> str:
        paid.append(amount)
        return "paid"

    models.on("m", Use("pay", f'{{"amount": {LONG}}}'), form % LONG)
    result = await client.run(Agent("clerk", model=model, tools=[pay], output=kind), "Pay.")
    assert paid == [getattr(result.output, "amount", result.output)] == [Decimal(LONG)]


async def test_what_a_case_expects(client, tmp_path):
    @step
    def copy(part: Part) -> Decimal:
        return part.amount

    rows = [f'{{"Amount": "{given}", "right": {LONG}}}\n' for given in (LONG, "1.0")]
    (cases := tmp_path / "cases.jsonl").write_text("".join(rows))
    found = await client.evaluate(copy, cases, expect="right")
    assert [case.samples["copy"][0].score for case in found.cases] == [1, 0]
