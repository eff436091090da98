"""Each feature at a usual size and at ten times that, by each of the three ways in."""

import asyncio
import json
import os
import shutil
import statistics
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import openpyxl
import temporalio.client
from lab import HERE, STRETTO, Lab
from markdown import duration, table
from waits import DISTANCE

from stretto import Agent, Client, compose, connect, load_project
from stretto.project.checks import check

QUEUE = "features"
WAYS = {"cli": "Command line", "python": "Python", "plain": "Plain Temporal client"}
SETTINGS = f"""
mcp.small.command = ["{sys.executable}", "{HERE.parent}/tests/activities/mcp/mcp_server.py"]
prices."openai:quick" = {{input = 2, output = 8}}
prices."openai:boss" = {{input = 2, output = 8}}
"""

Timed = Callable[[], Awaitable[Any]]


class Ways:
    """Each feature's method sets the stage, and gives what to time for each way that has it."""

    def __init__(self, lab: Lab, client: Client, plain: temporalio.client.Client) -> None:
        self._lab, self._client, self._plain = lab, client, plain
        self._recorded: dict[tuple[str, int], str] = {}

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

    async def conversation(self, size: int) -> dict[str, Timed]:
        name = _new()
        turn = partial(self._client.run, "quick", "hi", conversation=name)
        for _ in range(size):
            await turn()
        command = partial(self._command, "run", "quick", "hi", "--conversation", name)
        return {"cli": command, "python": turn}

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

    async def each(self, size: int, suffix: str, sample: int = 0) -> dict[str, Timed]:
        rows, out = self._table(size, suffix), self._lab.folder / f"{_new()}.jsonl"

        async def cli() -> None:
            flags = ["--sample", str(sample)] * bool(sample)
            await self._command("run", "quick", "--each", rows, "--out", str(out), *flags)
            assert out.read_text().count('"completed"') == (sample or size)

        return {"cli": cli}

    async def events(self, size: int) -> dict[str, Timed]:
        id = await self._looked_at("calls", size)

        async def python() -> None:
            types = [event.type async for event in self._client.handle(id).events()]
            assert types.count("call_finished") == size

        return {
            "cli": partial(self._command, "watch", id, "--json"),
            "python": python,
            "plain": self._plain.get_workflow_handle(id).fetch_history,
        }

    async def show(self, size: int, step: str) -> dict[str, Timed]:
        return {"cli": partial(self._command, "show", await self._looked_at(step, size))}

    async def calls(self, size: int) -> dict[str, Timed]:
        id = await self._looked_at("calls", size)
        return {"cli": partial(self._command, "calls", id), "python": self._client.handle(id).calls}

    async def show_call(self, size: int) -> dict[str, Timed]:
        id = await self._looked_at("calls", size)
        *_, last = await self._client.handle(id).calls(contents=False)
        return {"cli": partial(self._command, "show", id, "--call", last.id)}

    async def diff(self, size: int) -> dict[str, Timed]:
        ids = [await self._looked_at(step, size) for step in ("calls", "edited")]
        return {
            "cli": partial(self._command, "diff", *ids),
            "python": partial(self._client.diff, *ids),
        }

    async def resume(self, size: int, step: str, dry: bool = False) -> dict[str, Timed]:
        """Of a finished run, so every call is answered from the journal."""
        id = await self._looked_at(step, size)
        return {
            "cli": partial(self._command, "resume", id, *["--dry-run"] * dry),
            "python": partial(self._client.plan_resume if dry else self._client.resume, id),
        }

    async def edit(self, size: int, verb: str) -> dict[str, Timed]:
        """Resumes or forks a run after an edit to its last stage, which makes one call."""
        id = await self._looked_at("edited", size)
        self._lab.env["EDITION"] = edition = _new()
        last = Agent("last", model="openai:quick", instructions=f"{edition}!")
        step = compose("edited", self._client.plugin.host.catalog["calls"], last)
        first, second = id, id
        if verb == "resume":  # on copies, which cost less than new runs
            first, second = [(await self._client.fork(id)).id for _ in range(2)]

        async def cli() -> None:
            assert (await self._command(verb, first)).startswith(edition)

        async def python() -> None:
            assert (await getattr(self._client, verb)(second, step=step)).text.startswith(edition)

        return {"cli": cli, "python": python}

    async def evaluate(self, size: int, verb: str, step: str) -> dict[str, Timed]:
        cases, method = self._table(size, ".csv"), "evaluate" if verb == "eval" else verb
        flags = "--cases", cases, "--expect", "label", "--id", _new()
        return {
            "cli": partial(self._command, verb, step, *flags),
            "python": partial(
                getattr(self._client, method), step, cases, expect="label", id=_new()
            ),
        }

    async def evaluate_runs(self, size: int) -> dict[str, Timed]:
        runs = await asyncio.gather(*(self._client.run("quick", str(n)) for n in range(size)))
        ids = [run.id for run in runs]
        return {
            "cli": partial(self._command, "eval", "quick", "--id", _new(), "--runs", *ids),
            "python": partial(self._client.evaluate, "quick", runs=ids, id=_new()),
        }

    async def export(self, size: int, step: str) -> dict[str, Timed]:
        id, folder = await self._looked_at(step, size), self._lab.folder
        return {
            "cli": partial(self._command, "export", id, "--out", str(folder / _new())),
            "python": partial(self._client.export, id, folder / _new()),
        }

    async def replay(self, size: int, step: str) -> dict[str, Timed]:
        id = await self._looked_at(step, size)
        return {
            "cli": partial(self._command, "replay", id),
            "python": partial(self._client.replay, id),
        }

    async def check(self, size: int) -> dict[str, Timed]:
        folder = self._lab.folder / _new()
        for n in range(size):
            _write(folder / f"agents/a{n}.md", "model: openai:gpt-4o")
            _write(folder / f"workflows/w{n}.md", f"stages: [a{n}, parallel: [a0, a{n // 2}]]")
        return {
            "cli": partial(self._command, "check", "--project", str(folder)),
            "python": partial(asyncio.to_thread, lambda: check(load_project(folder))),
        }

    async def runs(self, size: int) -> dict[str, Timed]:
        await self._fill_server(size)

        async def plain() -> None:
            assert len([run async for run in self._plain.list_workflows(limit=size)]) == size

        return {
            "cli": partial(self._command, "runs", "--limit", str(size)),
            "python": partial(self._client.runs, limit=size),
            "plain": plain,
        }

    async def delete(self, size: int) -> dict[str, Timed]:
        """It looks through the other runs, for the blobs that they need."""
        await self._fill_server(size)
        first, second = [(await self._client.run("quick", _new() * 200)).id for _ in range(2)]
        return {
            "cli": partial(self._command, "delete", first),
            "python": partial(self._client.delete, second),
        }

    async def _fill_server(self, size: int) -> None:
        while missing := size - len(await self._client.runs(limit=size, status="completed")):
            await asyncio.gather(*(self._client.run("quick", "hi") for _ in range(missing)))

    async def _command(self, *arguments: str) -> str:
        project = self._lab.folder / "project"
        return (await asyncio.to_thread(self._lab.timed, [STRETTO, *arguments], project))[1]

    async def _start(self, step: str, size: int) -> temporalio.client.WorkflowHandle[Any, Any]:
        return await self._plain.start_workflow(step, str(size), id=_new(), task_queue=QUEUE)

    async def _looked_at(self, step: str, size: int) -> str:
        """A finished run, for the features that leave it as it is."""
        if (step, size) not in self._recorded:
            self._recorded[step, size] = (await self._client.run(step, str(size))).id
        return self._recorded[step, size]

    def _table(self, size: int, suffix: str) -> str:
        rows = [("text", "label"), *((f"row {n}", "none") for n in range(size))]
        path = self._lab.folder / f"{_new()}{suffix}"
        if suffix == ".csv":
            path.write_text("".join(f"{text},{label}\n" for text, label in rows))
        else:
            book = openpyxl.Workbook()
            for row in rows:
                book.active.append(row)
            book.save(path)
        return str(path)


def _new() -> str:
    return uuid.uuid4().hex


def _write(path: Path, front_matter: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"---\n{front_matter}\n---\n")


@dataclass(frozen=True)
class Feature:
    size: int
    unit: str
    stage: Callable[[Ways, int], Awaitable[dict[str, Timed]]]


def _run(size: int, unit: str, step: str) -> Feature:
    return Feature(size, unit, partial(Ways.run, step=step))


def _of_runs(name: str, stage: Any, **options: Any) -> dict[str, Feature]:
    """On a run of one history, and on one of many."""
    return {
        name: Feature(30, "calls", partial(stage, step="calls", **options)),
        f"{name}-delegates": Feature(5, "delegates", partial(stage, step="delegation", **options)),
    }


FEATURES = {
    "delete": Feature(20, "other runs", Ways.delete),  # first, while the server has no others
    "runs": Feature(20, "runs", Ways.runs),
    "markdown": _run(3, "stages", "markdown{}"),
    "graph": _run(3, "nodes", "graph{}"),
    "loop": _run(10, "rounds", "looped"),
    "flow": _run(30, "calls", "calls"),
    "effects": _run(10, "effects", "effects"),
    "race": _run(3, "candidates", "race{}"),
    "failover": _run(3, "candidates", "failover{}"),
    "cascade": _run(3, "stages", "cascade{}"),
    "pool": _run(10, "prompts", "pooled"),
    "tools": _run(5, "turns", "tools"),
    "mcp": _run(5, "turns", "mcp"),
    "structured": _run(100, "items", "structured"),
    "delegation": _run(5, "delegates", "delegation"),
    "budget-delegates": _run(5, "delegates", "budgeted-delegation"),
    "map": _run(50, "rows", "mapped"),
    "budget-map": _run(50, "rows", "budgeted-map"),
    "each-csv": Feature(100, "rows", partial(Ways.each, suffix=".csv")),
    "sample-xlsx": Feature(2000, "rows", partial(Ways.each, suffix=".xlsx", sample=30)),
    "approval": Feature(1, "requests", Ways.approval),
    "conversation": Feature(10, "earlier turns", Ways.conversation),
    "files": Feature(20, "files of 100 KB", Ways.files),
    "events": Feature(30, "calls", Ways.events),
    **_of_runs("show", Ways.show),
    "show-map": Feature(50, "rows", partial(Ways.show, step="mapped")),
    "calls": Feature(30, "calls", Ways.calls),
    "show-call": Feature(30, "calls", Ways.show_call),
    "diff": Feature(30, "calls", Ways.diff),
    **_of_runs("resume", Ways.resume),
    "dry-run": Feature(50, "rows", partial(Ways.resume, step="mapped", dry=True)),
    "resume-edit": Feature(30, "calls", partial(Ways.edit, verb="resume")),
    "fork": Feature(30, "calls", partial(Ways.edit, verb="fork")),
    "eval": Feature(20, "cases", partial(Ways.evaluate, verb="eval", step="quick")),
    "eval-runs": Feature(10, "runs", Ways.evaluate_runs),
    "tune": Feature(60, "cases", partial(Ways.evaluate, verb="tune", step="scored")),
    **_of_runs("export", Ways.export),
    **_of_runs("replay", Ways.replay),
    "check": Feature(30, "agents and workflows", Ways.check),
}


async def sweep(lab: Lab, only: Sequence[str] | None, rounds: int | None, far: bool) -> None:
    project, address = shutil.copytree(HERE / "project", lab.folder / "project"), lab.server.address
    (project / "stretto.toml").write_text(SETTINGS)
    for size in (3, 30):
        stages = ", ".join(['{step: quick, prompt: "{initial}"}'] * size)
        _write(project / f"workflows/markdown{size}.md", f"stages: [{stages}]")
    if far:
        relay = lab.converse([sys.executable, HERE / "relay.py", address, str(DISTANCE)])
        address = relay.read()["address"]
        lab.env |= {"TEMPORAL_ADDRESS": address, "STRETTO_BLOBS": str(lab.folder / "blobs")}
        os.environ.update(lab.env)
    lab.background([STRETTO, "worker", "--task-queue", QUEUE], project)
    plain = await temporalio.client.Client.connect(address)
    async with connect(project=project) as client:
        ways = Ways(lab, client, plain)
        for warm_up in (await ways.run(1, "mcp")).values():
            await warm_up()
        rows = [await _row(lab, ways, name, rounds or 3) for name in only or FEATURES]
    table("Features", ["Feature", "Size", *WAYS.values()], rows)


async def _row(lab: Lab, ways: Ways, name: str, rounds: int) -> list[str]:
    print(f"Feature: {name}", file=sys.stderr)
    feature, medians = FEATURES[name], []
    for size in (feature.size, 10 * feature.size):
        took: dict[str, list[float]] = {}
        for _ in range(rounds):
            for way, work in (await feature.stage(ways, size)).items():
                took.setdefault(way, []).append(await _seconds(work))
        medians.append({way: statistics.median(times) for way, times in took.items()})
    lab.models.ask()
    usual, large = medians
    cells = [
        f"{duration(usual[way])} → {duration(large[way])} ({large[way] / usual[way]:.1f}x)"
        if way in usual
        else ""
        for way in WAYS
    ]
    return [name, f"{feature.size:,} → {10 * feature.size:,} {feature.unit}", *cells]


async def _seconds(work: Timed) -> float:
    began = time.perf_counter()
    await work()
    return time.perf_counter() - began
