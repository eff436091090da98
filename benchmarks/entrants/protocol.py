"""What every entrant does, and how it is timed. Standard library only: peers import it too.

An entrant is a process that reads one order a line, carries it out and answers with its figures.
"""

import asyncio
import json
import statistics
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

JOBS = ("call", "review", "slow_review", "tools", "fan_out")
REVIEWERS = ("tone", "technical", "seo")
TOOL_TURNS = 30
WIDTH = 500
_PATIENCE = 120

Job = Callable[[str], Awaitable[Any]]


def page(number: int) -> str:
    """A tool's result: 4 KB that no other turn or run repeats, so nothing can be deduplicated."""
    return f"{number:4d}{uuid.uuid4().hex * 128}"[:4096]


def rows(text: str) -> list[str]:
    return [f"{text}-{number}" for number in range(WIDTH)]


def is_right(job: str, text: str, output: Any) -> bool:
    """The model answers `instructions(prompt)`, so an output shows each call that led to it."""
    if job == "call":
        return bool(output == f"assistant({text})")
    if job == "tools":
        return bool(output == f"read {TOOL_TURNS} pages for {text}")
    if job == "fan_out":
        return bool(output == [f"assistant({row})" for row in rows(text)])
    reviews = (f"{name}({text})" in output for name in REVIEWERS)
    return output.startswith(f"editor({text}\nsynthesiser(") and all(reviews)


async def take_orders(jobs: Mapping[str, Job]) -> None:
    """Until stdin ends. `jobs` has each of `JOBS`."""
    print("{}", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        order = json.loads(line)
        print(json.dumps(await measure(jobs, **order)), flush=True)


async def measure(jobs: Mapping[str, Job], job: str, runs: int, at_once: int) -> dict[str, float]:
    took: list[float] = []
    left = iter(range(runs))

    async def lane() -> None:
        for _ in left:
            text, began = uuid.uuid4().hex, time.perf_counter()
            output = await jobs[job](text)
            took.append(time.perf_counter() - began)
            if not is_right(job, text, output):
                raise AssertionError(f"{job} of {text} gave {str(output)[:300]}")

    cpu, began = time.process_time(), time.perf_counter()
    await asyncio.wait_for(asyncio.gather(*(lane() for _ in range(at_once))), _PATIENCE)
    return {
        "latency": statistics.median(took),
        "seconds": time.perf_counter() - began,
        "cpu": time.process_time() - cpu,
    }
