"""The steps of the feature sweep. Each takes its size as its input, or has it in its name."""

import asyncio
import os

from pydantic import BaseModel

from stretto import (
    Agent,
    File,
    Stage,
    cascade,
    compose,
    failover,
    flow,
    graph,
    loop,
    pool,
    race,
    step,
)

quick = Agent("quick", model="openai:quick", instructions="quick")
_down = Agent("down", model="openai:down")
_pool = pool("seats", [quick], capacity=4)
_rows = quick.map()

delegation = Agent("delegation", model="openai:boss", tools=[quick])
budgeted_delegation = delegation.using(name="budgeted-delegation", budget=1000)
scored = cascade("scored", [Stage(quick, score=lambda result: len(result.text)), Stage(quick)])


def _never(result: object) -> bool:
    return False


for _size in (3, 30):
    _others = _size - 1
    _nodes = graph(f"graph{_size}").node("0", quick)
    for _number in range(1, _size):  # a binary tree
        _nodes = _nodes.node(str(_number), quick, after=str((_number - 1) // 2), prompt="{initial}")
    for _shape in (
        race(f"race{_size}", [quick] * _size),
        failover(f"failover{_size}", [*[_down] * _others, quick]),
        cascade(f"cascade{_size}", [*[Stage(quick, _never)] * _others, quick]),
        _nodes.node("last", quick, after=[str(n) for n in range(_size)], prompt="{initial}"),
    ):
        globals()[_shape.name] = _shape


@flow
async def pooled(size: str) -> str:
    done = await asyncio.gather(*(_pool.run(str(n)) for n in range(int(size))))
    return f"{len(done)} done"


@flow
async def mapped(size: str) -> str:
    rows = (await _rows.run([str(n) for n in range(int(size))])).output
    return f"{sum(row == f'quick({n})' for n, row in enumerate(rows))} done"


budgeted_map = mapped.using(name="budgeted-map", budget=1000)


@flow
async def calls(size: str) -> str:
    """Ten at a time."""
    for first in range(0, int(size), 10):
        await asyncio.gather(*(quick.run(str(first + n)) for n in range(10)))
    return f"{size} done"


_last = Agent("last", model="openai:quick", instructions=os.environ.get("EDITION", "first"))
edited = compose("edited", calls, _last)


@flow
async def looped(size: str) -> str:
    rounds = loop(quick, until=lambda text: text.count("(") == 10, max_iterations=10)
    for _ in range(int(size) // 10):
        await rounds.run(size)
    return f"{size} done"


@step
def act(number: int) -> None:
    """An effect, since it reaches the operating system."""
    os.getpid()


@flow
async def effects(size: str) -> str:
    for number in range(int(size)):
        await act.run(number)
    return f"{size} done"


@step(read_only=True)
def look_up(text: str) -> str:
    """Gives its text back."""
    return text


tools = Agent("tools", model="openai:caller", tools=[look_up], max_turns=1000)
mcp = Agent("mcp", model="openai:caller", tools=["mcp:small/echo"], max_turns=1000)


class Item(BaseModel):
    number: int
    text: str


_lister = Agent("lister", model="openai:lister", output=list[Item])


@flow
async def structured(size: str) -> str:
    return f"{len((await _lister.run(size)).output)} done"


@step(approval=True)
async def gated(number: int) -> int:
    return number


@flow
async def approvals(size: str) -> str:
    done = await asyncio.gather(*(gated.run(n) for n in range(int(size))))
    return f"{len(done)} done"


@step
def files(size: str) -> list[File]:
    return [File.from_bytes(f"{n}.bin", os.urandom(100_000)) for n in range(int(size))]
