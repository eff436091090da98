"""Times rows at 200 ms a call through `stretto run --each` and through bare Temporal.

Each gets fresh standing workers, warmed up with 50 rows. The time is that of the whole command.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from lab import HERE, STRETTO, Lab
from targets import Target

WARM_UP = 50
BOTH = ("bare", "stretto")


class Figures(NamedTuple):
    seconds: float
    worker_cpu: float
    command_cpu: float
    megabytes: float


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench-batch", description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[10_000], help="one size, or several")
    parser.add_argument("--concurrency", type=int, default=500)
    parser.add_argument("--workers", type=int, default=1, help="processes for each of the two")
    parser.add_argument("--rounds", type=int, default=3, help="in which the two take turns")
    parser.add_argument("--only", choices=["stretto", "bare"])
    given = parser.parse_args()
    with Lab() as lab:
        names = [given.only] if given.only else BOTH
        batches(lab, given.rows, given.rounds, given.concurrency, given.workers, names)


def batches(
    lab: Lab,
    sizes: Sequence[int] = (10_000,),
    turns: int = 3,
    concurrency: int = 500,
    workers: int = 1,
    names: Sequence[str] = BOTH,
) -> list[Target]:
    """From here on, the lab's processes call another model server."""
    models = lab.converse([sys.executable, HERE / "batch_models.py"])
    lab.env |= models.read()
    print(
        f"\n### Batches\n\n{os.cpu_count()} cores, {workers} worker(s), {concurrency} at a time\n"
    )
    print("| Rows | Through | Seconds | Calls a second | Worker's peak MB | Worker's CPU s "
          "| Command's CPU s | Time against bare |\n" + "|---" * 8 + "|")  # fmt: skip
    targets = []
    for rows in sizes:
        rounds: dict[str, list[Figures]] = {name: [] for name in names}
        for name in [*names] * turns:
            entrant = (Bare if name == "bare" else Stretto)(lab, concurrency)
            rounds[name].append(measure(lab, entrant, rows, workers))
            if (calls := models.ask()[0] - WARM_UP) != rows:
                raise SystemExit(f"{name} made {calls:,} calls for {rows:,} rows.")
        # Each round's time is set against that of bare Temporal just before it.
        pairs = zip(rounds.get("stretto", ()), rounds.get("bare", ()), strict=False)
        ratios = [ours.seconds / floor.seconds for ours, floor in pairs]
        for name in names:
            print(line(rows, name, rounds[name], ratios * (name == "stretto")), flush=True)
        if ratios:
            title = f"A batch of {rows:,} rows: time against bare Temporal"
            targets.append(Target(title, median(ratios), most=1.2))
    return targets


def line(rows: int, name: str, rounds: list[Figures], ratios: list[float]) -> str:
    """Medians."""
    seconds, worker_cpu, command_cpu, megabytes = map(median, zip(*rounds, strict=True))
    against = ""
    if ratios:
        against = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    return (
        f"| {rows:,} | {name} | {seconds:.1f} | {rows / seconds:,.0f} | {megabytes:.0f} "
        f"| {worker_cpu:.1f} | {command_cpu:.1f} | {against} |"
    )


class Bare:
    def __init__(self, lab: Lab, slots: int) -> None:
        self.worker: list[Any] = [sys.executable, HERE / "batch_bare.py", lab.server.address]
        self._slots = slots

    def command(self, rows: int) -> list[Any]:
        return [*self.worker, str(rows), str(self._slots)]

    def answered(self, printed: str) -> int:
        return int(printed)


class Stretto:
    def __init__(self, lab: Lab, slots: int) -> None:
        self.worker: list[Any] = [STRETTO, "worker", "--task-queue", "batch"]
        self._slots = slots
        self._each, self._out = lab.folder / "rows.csv", lab.folder / "results.jsonl"
        agent: Path = lab.folder / "agents" / "triage.md"
        agent.parent.mkdir(exist_ok=True)
        agent.write_text("---\nmodel: openai:gpt-5-mini\n---\nTriage.")

    def command(self, rows: int) -> list[Any]:
        self._out.unlink(missing_ok=True)
        self._each.write_text(
            "id,text\n" + "".join(f"T-{n},Ticket number {n}\n" for n in range(rows))
        )
        files = ["--each", self._each, "--out", self._out, "--key", "id"]
        return [STRETTO, "run", "triage", *files, f"--concurrency={self._slots}", *self.worker[2:]]

    def answered(self, printed: str) -> int:
        with self._out.open() as lines:
            return sum(f'"{row["key"]}"' in row["output"] for row in map(json.loads, lines))


def measure(lab: Lab, entrant: Bare | Stretto, rows: int, processes: int) -> Figures:
    workers = [lab.background(entrant.worker) for _ in range(processes)]
    lab.timed(entrant.command(WARM_UP))
    command, before = entrant.command(rows), os.times()
    seconds, printed = lab.timed(command)
    command_cpu = sum(os.times()[2:4]) - sum(before[2:4])
    for worker in workers:
        worker.kill()
    used = [os.wait4(worker.pid, 0)[2] for worker in workers]
    if (answered := entrant.answered(printed)) != rows:
        raise SystemExit(f"only {answered:,} of {rows:,} rows have the right answer.")
    megabytes = max(each.ru_maxrss for each in used) / (
        2**20 if sys.platform == "darwin" else 2**10
    )
    return Figures(
        seconds, sum(each.ru_utime + each.ru_stime for each in used), command_cpu, megabytes
    )


if __name__ == "__main__":
    main()
