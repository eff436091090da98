"""Each feature at a usual size and at ten times that, by each of the three ways in."""

import asyncio
import json
import statistics
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import temporalio.client
from lab import HERE, STRETTO, Lab
from markdown import duration, table

from stretto import Client, connect

PROJECT, QUEUE = HERE / "project", "features"
WAYS = {"cli": "Command line", "python": "Python", "plain": "Plain Temporal client"}

Timed = Callable[[], Awaitable[Any]]


class Ways:
    """Each feature's method sets the stage, and gives what to time for each way that has it."""

    def __init__(self, lab: Lab, client: Client, plain: temporalio.client.Client) -> None:
        self._lab, self._client, self._plain = lab, client, plain

    async def run(self, size: int, step: str) -> dict[str, Timed]:
        step, given = step.format(size), str(size)
        expected = f"quick({size})" if step[-1].isdigit() else f"{size} done"

        async def cli() -> None:
            assert (await self._command("run", step, given)).strip() == expected

        async def python() -> None:
            assert (await self._client.run(step, given)).text == expected

        async def plain() -> None:
            assert (await (await self._start(step, size)).result())["text"] == expected

        return {"cli": cli, "python": python, "plain": plain}

    async def approval(self, size: int) -> dict[str, Timed]:
        async def answered(approve: Callable[[Any, str], Awaitable[Any]]) -> None:
            run = await self._start("approvals", size)
            while len(waiting := await self._client.handle(run.id).approvals()) < size:
                await asyncio.sleep(0.01)
            for request in waiting:
                await approve(run, request.id)
            assert (await run.result())["text"] == f"{size} done"

        return {
            "cli": partial(answered, lambda run, id: self._command("approve", run.id, id)),
            "python": partial(answered, lambda run, id: self._client.handle(run.id).approve(id)),
            "plain": partial(answered, lambda run, id: run.signal("approve", id)),
        }

    async def files(self, size: int) -> dict[str, Timed]:
        async def cli() -> None:
            id = json.loads(await self._command("run", "files", str(size), "--json"))["id"]
            await self._command("files", id, "--out", str(self._lab.folder / id))
            assert len(list((self._lab.folder / id).rglob("*.bin"))) == size

        async def python() -> None:
            made = (await self._client.run("files", str(size))).files
            assert sum(len(file.read_bytes()) for file in made) == size * 100_000

        async def plain() -> None:
            assert len((await (await self._start("files", size)).result())["files"]) == size

        return {"cli": cli, "python": python, "plain": plain}

    async def events(self, size: int) -> dict[str, Timed]:
        id = await self._finished("calls", size)

        async def python() -> None:
            types = [event.type async for event in self._client.handle(id).events()]
            assert types.count("call_finished") == size

        return {
            "cli": partial(self._command, "watch", id, "--json"),
            "python": python,
            "plain": self._plain.get_workflow_handle(id).fetch_history,
        }

    async def show(self, size: int, step: str) -> dict[str, Timed]:
        return {"cli": partial(self._command, "show", await self._finished(step, size))}

    async def resume(self, size: int) -> dict[str, Timed]:
        """Of a finished run, so every call is answered from the journal."""
        first, second = [await self._finished("calls", size) for _ in range(2)]
        return {
            "cli": partial(self._command, "resume", first),
            "python": partial(self._client.resume, second),
        }

    async def export(self, size: int) -> dict[str, Timed]:
        id = await self._finished("calls", size)

        def file() -> str:
            return str(self._lab.folder / uuid.uuid4().hex)

        return {
            "cli": lambda: self._command("export", id, "--out", file()),
            "python": lambda: self._client.export(id, file()),
        }

    async def replay(self, size: int) -> dict[str, Timed]:
        id = await self._finished("calls", size)
        return {
            "cli": partial(self._command, "replay", id),
            "python": partial(self._client.replay, id),
        }

    async def runs(self, size: int) -> dict[str, Timed]:
        for _ in range(0, size, 10):
            await asyncio.gather(*(self._client.run("quick", "hi") for _ in range(10)))
        while len(await self._client.runs(limit=size, status="completed")) < size:
            await asyncio.sleep(0.1)

        async def plain() -> None:
            assert len([run async for run in self._plain.list_workflows(limit=size)]) == size

        return {
            "cli": partial(self._command, "runs", "--limit", str(size)),
            "python": partial(self._client.runs, limit=size),
            "plain": plain,
        }

    async def _command(self, *arguments: str) -> str:
        return (await asyncio.to_thread(self._lab.timed, [STRETTO, *arguments], PROJECT))[1]

    async def _start(self, step: str, size: int) -> temporalio.client.WorkflowHandle[Any, Any]:
        id = uuid.uuid4().hex
        return await self._plain.start_workflow(step, str(size), id=id, task_queue=QUEUE)

    async def _finished(self, step: str, size: int) -> str:
        return (await self._client.run(step, str(size))).id


@dataclass(frozen=True)
class Feature:
    size: int
    unit: str
    stage: Callable[[Ways, int], Awaitable[dict[str, Timed]]]


FEATURES = {
    "race": Feature(3, "candidates", partial(Ways.run, step="race{}")),
    "failover": Feature(3, "candidates", partial(Ways.run, step="failover{}")),
    "cascade": Feature(3, "stages", partial(Ways.run, step="cascade{}")),
    "pool": Feature(10, "prompts", partial(Ways.run, step="pooled")),
    "delegation": Feature(5, "delegates", partial(Ways.run, step="delegation")),
    "approval": Feature(2, "requests", Ways.approval),
    "files": Feature(20, "files of 100 KB", Ways.files),
    "map": Feature(200, "rows", partial(Ways.run, step="mapped")),
    "events": Feature(50, "calls", Ways.events),
    "show": Feature(50, "calls", partial(Ways.show, step="calls")),
    "show-map": Feature(200, "rows", partial(Ways.show, step="mapped")),
    "resume": Feature(50, "calls", Ways.resume),
    "export": Feature(50, "calls", Ways.export),
    "replay": Feature(50, "calls", Ways.replay),
    "runs": Feature(20, "runs", Ways.runs),
}


async def sweep(lab: Lab, only: Sequence[str] | None, rounds: int | None) -> None:
    lab.background([STRETTO, "worker", "--task-queue", QUEUE], PROJECT)
    plain = await temporalio.client.Client.connect(lab.server.address)
    async with connect(project=PROJECT) as client:
        ways = Ways(lab, client, plain)
        for warm_up in (await ways.run(10, "calls")).values():
            await warm_up()
        rows = [await _row(lab, ways, name, rounds or 3) for name in only or FEATURES]
    table("Features", ["Feature", "Size", *WAYS.values()], rows)


async def _row(lab: Lab, ways: Ways, name: str, rounds: int) -> list[str]:
    print(f"Feature: {name}", file=sys.stderr)
    feature, medians = FEATURES[name], []
    for size in (feature.size, 10 * feature.size):
        timed = await feature.stage(ways, size)
        medians.append({way: await _median(work, rounds) for way, work in timed.items()})
    lab.models.ask()
    usual, large = medians
    cells = [
        f"{duration(usual[way])} → {duration(large[way])} ({large[way] / usual[way]:.1f}x)"
        if way in usual
        else ""
        for way in WAYS
    ]
    return [name, f"{feature.size} → {10 * feature.size:,} {feature.unit}", *cells]


async def _median(work: Timed, rounds: int) -> float:
    took = []
    for _ in range(rounds):
        began = time.perf_counter()
        await work()
        took.append(time.perf_counter() - began)
    return statistics.median(took)
