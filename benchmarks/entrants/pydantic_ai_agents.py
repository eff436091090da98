"""pydantic-ai's agents, apart from its workflows so that the sandbox builds them only once."""

from protocol import REVIEWERS, page
from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

PROVIDER = OpenAIProvider()


async def read_page(number: int) -> str:
    """Read a page."""
    return page(number)


def agent(name: str, model: str) -> Agent:
    return Agent(
        OpenAIChatModel(model, provider=PROVIDER),
        name=f"{name}_{model}",
        instructions=name,
        tools=[read_page] if model == "tools" else [],
        capabilities=[TemporalDurability()],
    )


AGENTS = {
    (name, model): agent(name, model)
    for name in ("assistant", *REVIEWERS, "synthesiser", "editor")
    for model in ("quick", "slow")
} | {("reader", "tools"): agent("reader", "tools")}
