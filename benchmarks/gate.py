"""What the local server's gate costs: Stretto on one server, through the gate and around it."""

import re
import sys
from collections.abc import Sequence

from compare import WORKLOADS, measure
from lab import HERE, Lab
from markdown import duration, table

from stretto.workers.local_server.server import ensure_server, stop_server


def gate_cost(lab: Lab, workloads: Sequence[str], rounds: int | None) -> None:
    # Only an open server has a way around. Its gate relays just as a private one's does.
    home = lab.folder / "open"
    lab.callback(stop_server, home)
    through = ensure_server(home, open=True).address
    around = re.findall(r"Server: +(\S+)", (home / "server.log").read_text())[0]
    processes = {
        address: lab.converse(
            [sys.executable, HERE / "entrants" / "with_stretto.py"],
            TEMPORAL_ADDRESS=address,
            STRETTO_BLOBS=str(home / "store"),
        )
        for address in (around, through)
    }
    for process in processes.values():
        process.read()
        process.ask(job="review", runs=8, at_once=4)
    rows = []
    for name in workloads:
        took = measure(lab, name, processes, rounds or WORKLOADS[name].rounds)[name]
        more = f"{took[through] / took[around] - 1:+.1%}"
        rows.append([WORKLOADS[name].title, duration(took[around]), duration(took[through]), more])
    table("The gate's cost", ["Time a run", "Around the gate", "Through it", "Change"], rows)
