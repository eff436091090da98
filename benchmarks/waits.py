"""What a user feels: with calls of 200 ms, the time that isn't the model's."""

import sys
from collections.abc import Sequence

from compare import ENTRANTS, TUNED_PEERS, Workload, measure, started
from entrants.protocol import TOOL_TURNS
from lab import HERE, Lab
from markdown import duration, table
from targets import Target

CALL, DISTANCE = 0.2, 0.02
_TURNS = TOOL_TURNS + 1
WAITS = [
    # With the calls that follow each other in a run, and the lead that Stretto means to have.
    (Workload("One call", "call", 1, runs=5, rounds=3, delay=CALL), 1, 2),
    (Workload("Review pipeline (3 parallel + 2)", "review", 5, runs=3, rounds=3, delay=CALL), 3, 2),
    (
        Workload(f"{TOOL_TURNS} tool turns", "tools", _TURNS, runs=1, rounds=3, delay=CALL),
        _TURNS,
        4,
    ),
]


def waits(
    lab: Lab, entrants: Sequence[str], rounds: int | None, eager: bool, brief: bool
) -> list[Target]:
    names = [name for name in entrants if name in ("stretto", *TUNED_PEERS)]
    relay = lab.converse([sys.executable, HERE / "relay.py", lab.server.address, str(DISTANCE)])
    places = {"local": None, f"{DISTANCE * 1000:g} ms away": relay.read()["address"]}
    rows, targets = [], []
    for place, address in places.items():
        with started(lab, names, eager, address) as processes:
            for work, depth, lead in WAITS:
                title, models_time = f"{work.title}, {place}", depth * CALL
                waited = measure(lab, work, processes, rounds, brief, models_time)["time"]
                rows.append([title, *(duration(waited[name]) for name in names)])
                if "stretto" in waited and (peers := [waited[n] for n in names if n != "stretto"]):
                    ratio = min(peers) / waited["stretto"]
                    targets.append(
                        Target(f"{title}: shorter wait than the better peer", ratio, lead)
                    )
    head = ["Workload", *(ENTRANTS[name].title for name in names)]
    table(f"The wait beyond the model's own time, with calls of {CALL * 1000:g} ms", head, rows)
    return targets
