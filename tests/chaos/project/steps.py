"""One step of each shape. Recorded runs name these, so add to them and leave them as they are."""

import asyncio
import sys

from stretto import (
    Agent,
    Context,
    File,
    Stage,
    cascade,
    failover,
    flow,
    graph,
    loop,
    pipeline,
    race,
    step,
)

a = Agent("a", model="openai:a")
b = Agent("b", model="anthropic:b")
c = Agent("c", model="openai-responses:c")
twin = Agent("twin", model="openai:a")
down = Agent("down", model="openai:down")
slow = Agent("slow", model="openai:slow")


@step
def join(texts: list[str]) -> str:
    return "+".join(texts)


@step
def shout(text: str) -> str:
    return text.upper()


@step
def pack(text: str) -> File:
    return File.from_text("note.txt", text)


@step
def unpack(file: File) -> str:
    return file.read_text()


@step
def rows(text: str) -> list[str]:
    return [f"{text}.{number}" for number in range(300 if text.startswith("wide") else 4)]


@step
def post(text: str, ctx: Context) -> str:
    sys.modules["chaos.ledger"].write("effect", f"{ctx.run_id} {ctx.path}", ctx.idempotency_key)
    return f"post({text})"


@step(approval=True)
def pay(text: str, ctx: Context) -> str:
    sys.modules["chaos.ledger"].write("effect", f"{ctx.run_id} pay", ctx.idempotency_key)
    return f"pay({text})"


def deep(text: str) -> bool:
    return text.count("(") >= 3


def never(result) -> bool:
    return False


@flow
async def fan(text: str) -> str:
    found = await asyncio.gather(a.run(f"{text}.1"), a.run(f"{text}.2"), b.run(text))
    return (await c.run("+".join(result.text for result in found))).text


user = Agent("user", model="openai:uses-shout", tools=[shout])
boss = Agent("boss", model="anthropic:uses-a", tools=[a.as_tool()])
starter = Agent("starter", model="openai:uses-b", tools=[b.as_tool(mode="background")])
poster = Agent("poster", model="anthropic:uses-post", tools=[post])
payer = Agent("payer", model="openai:uses-pay", tools=[pay])
gated = Agent("gated", model="openai:gated", approval=True)

of_pipeline = pipeline("pipeline").parallel([a, b], accumulate=join).step(pack).step(unpack).step(c)
of_flow = pipeline("flow").step(fan)
of_graph = (
    graph("graph")
    .node("first", a)
    .node("left", b, after="first")
    .node("right", a, after="first")
    .node("last", c, after=["left", "right"], prompt="{left}+{right}")
)
of_loop = loop(a, until=deep, name="loop")
of_failover = pipeline("failover").step(failover("sturdy", [down, a, twin])).step(c)
of_race = pipeline("race").step(race("quick", [a, slow])).step(c)
of_cascade = pipeline("cascade").step(cascade("thrifty", [Stage(a, accept=never), b])).step(c)
of_tools = pipeline("tools").step(user).step(c)
of_delegation = pipeline("delegation").step(boss).step(c)
of_background = pipeline("background").step(starter).step(c)
of_map = pipeline("map").step(rows).step(a.map(concurrency=20)).step(join).step(c)
of_approvals = pipeline("approvals").step(a).step(gated).step(pay).step(c)
of_denial = pipeline("denial").step(payer).step(c)
of_effects = pipeline("effects").step(poster).step(c).step(post)
