"""What Temporal Cloud would bill, and what fewer heartbeats cost when a worker dies."""

import time
import urllib.request
from collections.abc import Sequence

from compare import ENTRANTS, TUNED_PEERS, WORKLOADS, started
from lab import STRETTO, Lab
from markdown import table
from targets import Target

_LONG_CALL = 10


def actions(lab: Lab, entrants: Sequence[str]) -> list[Target]:
    names = [name for name in entrants if name in ("stretto", *TUNED_PEERS)]
    with started(lab, names, False, lab.stock_server) as processes:
        totals = [_counted(lab)]

        def count(name: str, job: str, **models: float) -> int:
            lab.models.ask(**models)
            processes[name].ask(job=job, runs=1, at_once=1)
            lab.models.ask()
            totals.append(_counted(lab))
            return totals[-1] - totals[-2]

        rows = [
            [WORKLOADS[job].title, *(str(count(name, job)) for name in names)]
            for job in ("call", "review", "tools")
        ]
        table("Temporal actions a run", ["Workload", *(ENTRANTS[n].title for n in names)], rows)
        if "stretto" not in names:
            return []
        long = count("stretto", "call", streaming=_LONG_CALL)
    return [
        Target(f"An unwatched call of {_LONG_CALL} s", long, most=4, unit=" actions"),
        Target("A dead worker's call is taken over", _takeover(lab), most=15, unit=" s"),
    ]


def _counted(lab: Lab) -> int:
    """By the server's own `action` metric."""
    time.sleep(1.2)  # it publishes once a second
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{lab.stock_metrics_port}/metrics") as page:
        lines = [line for line in page.read().decode().splitlines() if line[:7] == "action{"]
    return round(sum(float(line.split()[-1]) for line in lines if 'namespace="default"' in line))


def _takeover(lab: Lab) -> float:
    """From a kill at the start of a call, which is the worst moment, to the next request."""
    project = lab.folder / "takeover"
    (project / "agents").mkdir(parents=True)
    (project / "agents" / "thinker.md").write_text("---\nmodel: openai:loser\n---\nThink.\n")
    worker = [STRETTO, "worker", "--task-queue", "takeover"]
    first = lab.background(worker, project)
    lab.timed([STRETTO, "run", "thinker", "hi", "--detach", *worker[2:]], project)
    _next_request(lab)
    first.kill()
    killed_at = time.monotonic()
    second = lab.background(worker, project)
    _next_request(lab)
    second.kill()
    return time.monotonic() - killed_at


def _next_request(lab: Lab) -> None:
    for _ in range(1200):
        if lab.models.ask():
            return
        time.sleep(0.05)
    raise SystemExit("no worker made the call within a minute.")
