"""What a budget with room to spare adds to a run's time."""

import statistics
import time

from lab import Lab
from targets import Target

from stretto import Agent, Price, Settings, compose, connect

AGENT = Agent("agent", model="openai:steady")
RUNS = {
    "one call": (AGENT, "go"),
    "three stages": (compose("stages", AGENT, AGENT, AGENT), "go"),
    "a map of 200 rows, 100 wide": (AGENT.map(concurrency=100), list(map(str, range(200)))),
}


async def budgets(lab: Lab, rounds: int | None) -> list[Target]:
    """Calls take 200 ms. Runs with and without a budget take turns, after one each to warm up."""
    targets = []
    async with connect(
        settings=Settings(prices={"openai:steady": Price(input=2, output=8)})
    ) as client:
        for name, (step, input) in RUNS.items():
            took: dict[float | None, list[float]] = {None: [], 1000: []}
            for number in range(1 + (rounds or 15)):
                for budget in list(took)[:: 1 if number % 2 else -1]:
                    began = time.perf_counter()
                    await client.run(step, input, budget=budget)
                    took[budget].append(time.perf_counter() - began)
                lab.models.ask()
            without, within = (statistics.median(times[1:]) for times in took.values())
            targets.append(
                Target(f"Time under a roomy budget: {name}", within / without, most=1.05)
            )
    return targets
