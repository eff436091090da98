"""Measures Stretto beside its peers, and prints Markdown. The method is in docs/performance.md."""

import argparse
import asyncio
import os
import platform
import subprocess
from importlib.metadata import version

from actions import actions
from batch import batches
from budgets import budgets
from compare import ENTRANTS, TUNED_PEERS, WORKLOADS, compare
from dependencies import dependencies
from encryption import encryption_cost
from evaluations import evaluations
from features import FEATURES, sweep
from gate import gate_cost
from lab import HERE, Lab
from races import races
from startup import startup
from targets import show_targets
from waits import waits

from stretto.workers.local_server.binary import temporal_binary

USUAL = [
    "wait",
    *WORKLOADS,
    "actions",
    "startup",
    "dependencies",
    "race",
    "budget",
    "eval",
    "batch",
]
BRIEF = ["wait", "throughput", "fan-out", "actions", "startup", "batch"]
PEERS = ("pydantic-ai-slim", "temporalio-openai-agents", "openai-agents", "langgraph")


def main() -> None:
    given = _arguments()
    parts, targets = given.parts or (BRIEF if given.brief else USUAL), []
    entrants = given.entrant or (["stretto", *TUNED_PEERS, "floor"] if given.brief else [*ENTRANTS])
    how = given.rounds, given.eager_peers, given.brief
    with Lab() as lab:
        print(_machine())
        workloads = [part for part in parts if part in WORKLOADS]
        if given.gate or given.encryption:
            (gate_cost if given.gate else encryption_cost)(lab, workloads, given.rounds)
            return
        if "wait" in parts:
            targets += waits(lab, entrants, *how)
        if workloads:
            targets += compare(lab, workloads, entrants, *how)
        if "actions" in parts:
            targets += actions(lab, entrants, given.rounds or 3, given.brief)
        if "startup" in parts:
            targets += startup(lab, given.rounds or (5 if given.brief else None))
        if "dependencies" in parts:
            targets += dependencies(lab, given.rounds)
        os.environ.clear()  # the rest runs in this process
        os.environ.update(lab.env)
        if "race" in parts:
            targets += asyncio.run(races(lab, given.rounds))
        if "budget" in parts:
            targets += asyncio.run(budgets(lab, given.rounds))
        if "eval" in parts:
            targets += asyncio.run(evaluations(lab))
        if "features" in parts:
            asyncio.run(sweep(lab, given.feature, given.rounds, given.far))
        if "batch" in parts:
            targets += batches(lab, turns=given.rounds or 3)
    if targets:
        show_targets(targets)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add, known = parser.add_argument, ", ".join([*USUAL, "features"])
    add("parts", nargs="*", metavar="PART", help=f"of {known}. Default: all but features")
    add("--entrant", "-e", action="append", choices=ENTRANTS, help="only these; can be repeated")
    add("--feature", "-f", action="append", choices=FEATURES, help="only these; can be repeated")
    add("--rounds", type=int, help="instead of each part's own number")
    add("--brief", action="store_true", help="only what the speed targets need")
    add("--eager-peers", action="store_true", help="give the peers eager start on our server")
    add("--far", action="store_true", help="time the features with Temporal 20 ms away")
    add("--gate", action="store_true", help="time Stretto with and without its server's gate")
    add("--encryption", action="store_true", help="time Stretto with and without a key")
    given = parser.parse_args()
    for unknown in sorted(set(given.parts) - {*USUAL, "features"}):
        parser.error(f'there is no part "{unknown}". Choose from {known}.')
    if given.rounds is not None and given.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    return given


def _machine() -> str:
    server = subprocess.check_output([temporal_binary(), "--version"], text=True)
    pins = (line for file in sorted(HERE.glob("peers/*.txt")) for line in file.read_text().split())
    peers = [pin.replace("==", " ") for pin in pins if pin.partition("==")[0] in PEERS]
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"load {os.getloadavg()[0]:.1f} at the start. Python {platform.python_version()}, "
        f"temporalio {version('temporalio')}, Temporal {server.partition('(')[2].split(',')[0]}, "
        f"{', '.join(peers)}."
    )


if __name__ == "__main__":
    main()
