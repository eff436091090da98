"""The model calls that an evaluation makes after an edit."""

from lab import Lab
from targets import Target

from stretto import Agent, compose, connect

CASES = [{"text": f"case {n}", "label": "none"} for n in range(200)]


async def evaluations(lab: Lab) -> list[Target]:
    first = [Agent(f"stage-{n}", model="openai:quick", instructions=str(n)) for n in range(4)]
    made = []
    async with connect() as client:
        lab.models.ask()
        for instructions in ("Before.", "After.", "After."):
            last = Agent("last", model="openai:quick", instructions=instructions)
            await client.evaluate(compose("five", *first, last), CASES, expect="label")
            made.append(len(lab.models.ask()))
    titles = ("first", "after an edit to the last stage", "repeated")
    return [
        Target(f"Model calls for 200 cases of five stages: {title}", calls, most=most, unit="")
        for title, calls, most in zip(titles, made, (1000, 200, 0), strict=True)
    ]
