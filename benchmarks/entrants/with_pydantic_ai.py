"""pydantic-ai with `TemporalDurability`."""

import asyncio

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from on_temporal import serve
    from protocol import REVIEWERS, rows
    from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow
    from pydantic_ai_agents import AGENTS


async def ask(name: str, model: str, prompt: str) -> str:
    return (await AGENTS[name, model].run(prompt)).output


async def review(model: str, text: str) -> str:
    reviews = await asyncio.gather(*(ask(name, model, text) for name in REVIEWERS))
    changes = await ask("synthesiser", model, "\n".join(reviews))
    return await ask("editor", model, f"{text}\n{changes}")


@workflow.defn
class Call(PydanticAIWorkflow):
    __pydantic_ai_agents__ = list(AGENTS.values())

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
        return await ask("reader", "tools", text)


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, text: str) -> list[str]:
        return await asyncio.gather(*(ask("assistant", "slow", row) for row in rows(text)))


if __name__ == "__main__":
    jobs = [Call, Review, SlowReview, Tools, FanOut]
    asyncio.run(serve(jobs, [PydanticAIPlugin()]))
