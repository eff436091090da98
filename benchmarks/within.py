"""What `--within` saves on a two-stage pipeline, and whether it holds under kills and delays.

Usage: python benchmarks/within.py [--rows 10000] [--model anthropic:claude-haiku-4-5]
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from lab import STRETTO, Lab

from stretto.testing import Models, Request, Say, Stall

STEPS = """from stretto import Agent, pipeline

draft = Agent("draft", model="{model}", instructions="Draft a reply.")
edit = Agent("edit", model="{model}", instructions="Edit the reply.")
reply = pipeline("reply").step(draft).step(edit)
"""
KILLS = 10


class Trial(NamedTuple):
    seconds: float
    bill: float
    error: float
    """Of the reported cost, as a share of the bill."""
    twice: int
    batches: int
    kills: int
    left: int
    """Files at the provider."""


def trial(
    lab: Lab, name: str, rows: int, *flags: str, lives: tuple[float, ...] = (), ends: bool = True
) -> Trial:
    """Each of `lives` is the seconds after which a process is killed, and the run resumed."""

    def answer(request: Request) -> Any:
        late = request.batched and not ends
        return Stall() if late else Say(f"{request.prompt} +", delay=2 * request.batched)

    files = ["--each", "rows.jsonl", "--out", f"{name}.jsonl", "--concurrency", "100"]
    command = [STRETTO, "run", "reply", *files, "--id", name, "--json", *flags]
    with Models().meter().on("*", answer) as models:
        lab.env |= models.env
        began, kills = time.monotonic(), 0
        for seconds in lives:
            process = lab.background(command)
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            if process.poll():
                raise SystemExit(f"{name}: a resume failed by itself.")
            kills += process.poll() is None
            process.kill()
            process.wait()
        reported = json.loads(lab.timed(command)[1])["usage"]["cost_usd"]
        took = time.monotonic() - began
    lines = (lab.folder / f"{name}.jsonl").read_text().splitlines()
    if [json.loads(line)["output"] for line in lines] != [f"row {n} + +" for n in range(rows)]:
        raise SystemExit(f"{name}: the outputs are wrong.")
    sent = Counter(request.prompt for request in models.requests if ends or request.finished)
    twice, error = sent.total() - len(sent), abs(reported - models.bill) / models.bill
    found = Trial(
        took, models.bill, error, twice, len(models.batches), kills, len(models.batches.files)
    )
    print(name, found, file=sys.stderr, flush=True)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--model", default="openai:gpt-6-luna")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    rows, dice = given.rows, random.Random(given.seed)
    with Lab() as lab:
        (lab.folder / "steps.py").write_text(STEPS.format(model=given.model))
        (lab.folder / "rows.jsonl").write_text("".join(f'"row {n}"\n' for n in range(rows)))
        direct = trial(lab, "direct", rows)
        batched = trial(lab, "batched", rows, "--within", "6h")
        lives = tuple(dice.uniform(0.02, 0.16) * batched.seconds for _ in range(KILLS))
        killed = trial(lab, "killed", rows, "--within", "6h", lives=lives)
        span = max(60, round(3 * direct.seconds))
        stuck = trial(lab, "stuck", rows, "--within", str(span), ends=False)
    trials = direct, batched, killed, stuck
    figures = [
        (f"Price against direct, in {batched.batches} batches", batched.bill / direct.bill, 0.55),
        (f"Of {KILLS} kills, those that came after the end", KILLS - killed.kills, 0),
        ("Requests sent twice, under kills", killed.twice, 0),
        (f"Share of {span} s used, with a batch that never ends", stuck.seconds / span, 1),
        ("Largest gap between reported cost and bill", max(t.error for t in trials), 0.01),
        ("Files left at the provider", sum(t.left for t in trials), 0),
    ]
    print(f"{rows:,} rows on {given.model}")
    for name, value, most in figures:
        print(f"{name}: {value:.4g} (at most {most:g}){'  MISSED' * (value > most)}")
    return any(value > most for _, value, most in figures)


if __name__ == "__main__":
    sys.exit(main())
