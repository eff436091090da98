"""What the local server's gate costs: Stretto on one server, through the gate and around it."""

import re
from collections.abc import Sequence

from compare import side_by_side
from lab import Lab

from stretto.workers.local_server.server import ensure_server, stop_server


def gate_cost(lab: Lab, workloads: Sequence[str], rounds: int | None) -> None:
    # Only an open server has a way around. Its gate relays just as a private one's does.
    home = lab.folder / "open"
    lab.callback(stop_server, home)
    through = ensure_server(home, open=True).address
    around = re.findall(r"Server: +(\S+)", (home / "server.log").read_text())[0]
    ways = {
        title: {"TEMPORAL_ADDRESS": address, "STRETTO_BLOBS": str(home / "store")}
        for title, address in [("Around the gate", around), ("Through it", through)]
    }
    side_by_side(lab, "The gate's cost", ways, workloads, rounds)
