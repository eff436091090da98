"""What prompt caching saves, on a scripted server that bills as the providers do."""

import asyncio
import tempfile
from pathlib import Path

from markdown import table

from stretto import Agent, connect
from stretto.testing import Models, Request, Say, Use
from stretto.workers.local_server.server import stop_server

MODELS = ["anthropic:claude-sonnet-4-6", "openai-responses:gpt-6.2-sol", "openai:gpt-5-mini"]
INSTRUCTIONS, ANSWER, TURNS = "Obey" * 4000, "Done" * 20, 20
"""The server counts a token for four characters."""
ROWS = [f"{number:04}" * 100 for number in range(1000)]


def look(page: int) -> str:
    """Read a page."""
    return f"{page:04}" * 800


def reply(request: Request) -> object:
    turn = sum(message.role == "tool" for message in request.messages) + 1
    if request.tools and turn < TURNS:
        return Use("look", {"page": turn})
    return Say(ANSWER, delay=0.05)  # so that rows which don't wait would all write


async def measure(home: Path, model: str, work: str, cache: bool) -> tuple[float, float]:
    """The server's bill, and the cost that the run reports."""
    tools = [look] if "loop" in work else []
    agent = Agent("agent", model=model, instructions=INSTRUCTIONS, tools=tools, cache=cache)
    step, input = (agent.map(concurrency=100), ROWS) if "map" in work else (agent, ROWS[0])
    with Models() as models:

        def answer(request: Request) -> object:
            if not cache:  # older GPT models cache unasked
                models.age_cache(86_400)
                request.started_at += 86_400
            return reply(request)

        models.meter().on("*", answer)
        async with connect(home=home, settings=models.settings) as client:
            usage = (await client.run(step, input)).usage
        assert cache or not usage.cached_tokens
        return models.bill, usage.cost_usd or 0


async def main(home: Path) -> None:
    rows = []
    for work in (f"A {TURNS}-turn loop", f"A {len(ROWS):,}-row map", "One call"):
        for model in MODELS:
            plain, _ = await measure(home, model, work, cache=False)
            bill, reported = await measure(home, model, work, cache=True)
            figures = f"${plain:.4f}", f"${bill:.4f}", f"{bill / plain:.2f}x"
            name = f"`{model.partition(':')[2]}`"
            rows.append([work, name, *figures, f"{abs(reported / bill - 1):.2%}"])
    table("The bill", ["Work", "Model", "Uncached", "Billed", "Share", "Error of `cost_usd`"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        try:
            asyncio.run(main(Path(folder)))
        finally:
            stop_server(Path(folder))
