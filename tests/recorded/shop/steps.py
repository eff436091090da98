"""Steps with effects, tools, budgets and approvals. Recorded runs name them, so leave them be."""

import os

from pydantic import BaseModel

from stretto import Agent, Budget, Context, pipeline, step


class Order(BaseModel):
    item: str
    cents: int = 100


def did(what):
    with open(os.environ["SHOP_LOG"], "a") as log:
        print(what, file=log)


@step
def charge(order: Order, ctx: Context) -> str:
    """Takes the money."""
    did("charge")
    return f"{ctx.values['user']} paid for {order.item}"


@step(approval=True)
def refund(text: str, cents: int = 50) -> str:
    """Gives some back."""
    did("refund")
    return f"refunded {cents}"


@step(approval=True)
def ship(text: str) -> str:
    did("ship")
    return f"shipped: {text}"


reader = Agent("reader", model="openai:reader", output=Order)
helper = Agent("helper", model="anthropic:helper")
clerk = Agent("clerk", model="openai:clerk", tools=[refund, helper], budget=Budget(tokens=10_000))
label = Agent("label", model="openai:label")

shop = (
    pipeline("shop")
    .step(reader)
    .step(charge)
    .step(clerk)
    .step(lambda text: [f"{text} {number}" for number in range(52)])
    .step(label.map(concurrency=52))
    .step(lambda labels: labels[-1])
    .step(ship)
)
