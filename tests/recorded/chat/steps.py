"""Format 1 made the files here: turn 2 of a conversation, and turn 3, left at its approval."""

import os

from stretto import Agent, step


def pay(order: int) -> str:
    """Pay."""
    with open(os.environ["SHOP_LOG"], "a") as log:
        print("pay", file=log)
    return f"receipt R-{order}"


@step(approval=True)
def ship(order: int) -> str:
    """Ship."""
    return f"shipped {order}"


clerk = Agent("clerk", model="openai:clerk", tools=[pay, ship])
