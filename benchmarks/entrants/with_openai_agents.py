"""The OpenAI Agents SDK with `temporalio-openai-agents`."""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    from agents import Agent, OpenAIProvider, Runner
    from on_temporal import serve
    from protocol import REVIEWERS, TOOL_TURNS, page, rows
    from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin
    from temporalio.openai_agents.workflow import activity_as_tool

MINUTE = timedelta(minutes=1)


@activity.defn
async def read_page(number: int) -> str:
    """Read a page."""
    return page(number)


async def ask(name: str, model: str, prompt: str, *tools: Any) -> str:
    agent = Agent(name=name, instructions=name, model=model, tools=list(tools))
    return str((await Runner.run(agent, prompt, max_turns=TOOL_TURNS + 1)).final_output)


async def review(model: str, text: str) -> str:
    reviews = await asyncio.gather(*(ask(name, model, text) for name in REVIEWERS))
    changes = await ask("synthesiser", model, "\n".join(reviews))
    return await ask("editor", model, f"{text}\n{changes}")


@workflow.defn
class Call:
    @workflow.run
    async def run(self, text: str) -> str:
        return await ask("assistant", "quick", text)


@workflow.defn
class Review:
    @workflow.run
    async def run(self, text: str) -> str:
        return await review("quick", text)


@workflow.defn
class SlowReview:
    @workflow.run
    async def run(self, text: str) -> str:
        return await review("slow", text)


@workflow.defn
class Tools:
    @workflow.run
    async def run(self, text: str) -> str:
        tool = activity_as_tool(read_page, start_to_close_timeout=MINUTE)
        return await ask("reader", "tools", text, tool)


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, text: str) -> list[str]:
        return await asyncio.gather(*(ask("assistant", "slow", row) for row in rows(text)))


if __name__ == "__main__":
    plugin = OpenAIAgentsPlugin(
        model_params=ModelActivityParameters(start_to_close_timeout=MINUTE),
        model_provider=OpenAIProvider(use_responses=False),
    )
    jobs = [Call, Review, SlowReview, Tools, FanOut]
    asyncio.run(serve(jobs, [plugin], activities=[read_page]))
