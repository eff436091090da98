"""mypy must accept this, and reject exactly the lines that have an ignore comment."""

import asyncio
from typing import assert_type

from pydantic import BaseModel

from stretto import (
    Agent,
    Context,
    Pipeline,
    Stage,
    Step,
    cascade,
    compose,
    connect,
    failover,
    flow,
    loop,
    pipeline,
    race,
    step,
)


class Post(BaseModel):
    text: str


class Review(BaseModel):
    score: int


tone = Agent("tone", model="openai:gpt-5-mini", instructions="Review tone.", output=Review)
tech = Agent("tech", model="anthropic:claude-sonnet-4-5", output=Review)
editor = Agent("editor", model="acp:claude/sonnet", instructions="Edit.", outputs=["post.md"])
small, large, researcher, synthesiser = (Agent(name) for name in "abcd")


@step
def merge(reviews: list[Review]) -> str:
    return str(reviews)


@step(approval=True)
async def publish(text: str, ctx: Context) -> str:
    return text


@step
def half(n: int) -> float:
    return n / 2


review = (
    pipeline("blog-review", input=Post)
    .parallel([tone, tech], accumulate=merge)
    .step(editor, prompt="Post:\n{initial}\n\nReviews:\n{previous}")
)
triage = cascade("triage", [Stage(small, accept=lambda r: len(r.text) > 20), Stage(large)])
quick = race("quick", [small, failover("sturdy", [large, large.using(model="openai:gpt-5")])])
boss = Agent(
    "boss", model="openai:gpt-5", max_turns=40, tools=[publish, review.as_tool(mode="model_choice")]
)


@flow
async def regional(topic: str) -> str:
    found = await asyncio.gather(*(researcher.run(f"{topic} in {r}") for r in ("EU", "US")))
    return (await synthesiser.run([r.output for r in found])).text


async def main(post: Post) -> None:
    async with connect() as client:
        result = await client.run(review, post, id="post-17", budget=2.0)
        assert_type(result.output, str)
        handle = await client.start(regional, "invoice automation")
        async for event in handle.events():
            print(event.type)
        await client.run(review, 3)  # type: ignore
    assert_type((await editor.using(output=Review).run("x")).output, Review)
    assert_type((await quick.run("x")).output, str)
    await half.run("x")  # type: ignore


assert_type(review, Pipeline[Post, str])
assert_type(
    pipeline("p", Post).step(tone).step(lambda r: r.score).step(half), Pipeline[Post, float]
)
assert_type(half.map(), Step[list[int], list[float]])
assert_type(merge([]), str)

review.step(half)  # type: ignore
review.step(tone).step(publish)  # type: ignore
review.parallel([editor, small], accumulate=merge)  # type: ignore
review.parallel([half])  # type: ignore
review.branch("kind", {"a": half})  # type: ignore
compose("c", tone, half)  # type: ignore
loop(tone, until=half)  # type: ignore
Agent("a", instuctions="x")  # type: ignore
