"""Stretto, with its default settings."""

import asyncio
from typing import Any

from protocol import REVIEWERS, TOOL_TURNS, WIDTH, Job, page, rows, take_orders

from stretto import Agent, Step, connect, pipeline


def agent(name: str, model: str, **options: Any) -> Agent[str]:
    return Agent(name, model=f"openai:{model}", instructions=name, **options)


async def read_page(number: int) -> str:
    """Read a page."""
    return page(number)


def review(model: str) -> Step[Any, str]:
    reviewers = [agent(name, model) for name in REVIEWERS]
    return (
        pipeline("review")
        .parallel(reviewers, accumulate=agent("synthesiser", model))
        .step(agent("editor", model), prompt="{initial}\n{previous}")
    )


def job(step: Step[Any, Any], given: Any = str) -> Job:
    async def run(text: str) -> Any:
        return (await step.run(given(text))).output

    return run


JOBS = {
    "call": job(agent("assistant", "quick")),
    "review": job(review("quick")),
    "slow_review": job(review("slow")),
    "tools": job(agent("reader", "tools", tools=[read_page], max_turns=TOOL_TURNS + 1)),
    "fan_out": job(agent("assistant", "slow").map(concurrency=WIDTH), rows),
}


async def main() -> None:
    async with connect():
        await take_orders(JOBS)


if __name__ == "__main__":
    asyncio.run(main())
