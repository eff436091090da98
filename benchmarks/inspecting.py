"""Times `stretto calls` and `stretto diff` on runs of 2,000 calls, and on their forks."""

import json
import resource
from statistics import median

from lab import STRETTO, Lab

from stretto.testing import Models

ROWS, ROUNDS = 1000, 5
STEPS = """
import asyncio
from stretto import Agent, compose, flow

draft = Agent("draft", model="openai:m", instructions="Draft.")
row = compose("row", draft, Agent("edit", model="openai:m", instructions="{edit}"))
sharded = row.map(name="sharded", concurrency=100)

@flow
async def single(rows: list[str]) -> None:
    for first in range(0, len(rows), 50):
        await asyncio.gather(*map(row.run, rows[first : first + 50]))
"""


def main() -> None:
    with Lab() as lab, Models() as models:
        models.on("*", lambda request: f"{request.instructions} {request.prompt}")
        lab.env |= models.env
        rows = [f"Ticket {number}. {'Some words. ' * 40}" for number in range(ROWS)]
        (lab.folder / "rows.json").write_text(json.dumps(rows))
        print("| Run | Command | Seconds | The command's CPU seconds |\n|---|---|---|---|")
        for name in ("sharded", "single"):
            (lab.folder / "steps.py").write_text(STEPS.format(edit="Edit."))
            lab.timed([STRETTO, "run", name, "--input-file", "rows.json", "--id", name])
            (lab.folder / "steps.py").write_text(STEPS.format(edit="Edit well."))
            lab.timed([STRETTO, "fork", name, "--as", "fork-" + name])
            calls = json.loads(lab.timed([STRETTO, "calls", "fork-" + name, "--json"])[1])
            assert (len(calls), sum(call["reused"] for call in calls)) == (2 * ROWS, ROWS)
            for command in (f"calls {name}", f"calls fork-{name}", f"diff {name} fork-{name}"):
                rounds = [_timed(lab, command) for _ in range(ROUNDS)]
                seconds, cpu = map(median, zip(*rounds, strict=True))
                print(f"| {name} | `{command}` | {seconds:.2f} | {cpu:.2f} |", flush=True)


def _timed(lab: Lab, command: str) -> tuple[float, float]:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds, _ = lab.timed([STRETTO, *command.split()])
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


if __name__ == "__main__":
    main()
