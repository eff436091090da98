"""The steps of the feature sweep. Each takes its size as its input, or has it in its name."""

import asyncio
import os

from stretto import Agent, File, Stage, cascade, failover, flow, pool, race, step

quick = Agent("quick", model="openai:quick", instructions="quick")
_down = Agent("down", model="openai:down")
_pool = pool("seats", [quick], capacity=4)
_rows = quick.map()

delegation = Agent("delegation", model="openai:boss", tools=[quick])


def _never(result: object) -> bool:
    return False


for _size in (3, 30):
    _others = _size - 1
    for _contest in (
        race(f"race{_size}", [quick] * _size),
        failover(f"failover{_size}", [*[_down] * _others, quick]),
        cascade(f"cascade{_size}", [*[Stage(quick, _never)] * _others, quick]),
    ):
        globals()[_contest.name] = _contest


@flow
async def pooled(size: str) -> str:
    done = await asyncio.gather(*(_pool.run(str(n)) for n in range(int(size))))
    return f"{len(done)} done"


@flow
async def mapped(size: str) -> str:
    rows = (await _rows.run([str(n) for n in range(int(size))])).output
    return f"{sum(row == f'quick({n})' for n, row in enumerate(rows))} done"


@flow
async def calls(size: str) -> str:
    """Ten at a time."""
    for first in range(0, int(size), 10):
        await asyncio.gather(*(quick.run(str(first + n)) for n in range(10)))
    return f"{size} done"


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
