"""What Temporal Cloud would bill, and what fewer heartbeats cost when a worker dies."""

import math
import statistics
import time
import urllib.request
from collections.abc import Sequence

from compare import ENTRANTS, TUNED_PEERS, WORKLOADS, started
from lab import STRETTO, Lab
from markdown import table
from targets import Target

_LONG_CALL = 10


def actions(lab: Lab, entrants: Sequence[str], rounds: int, brief: bool) -> list[Target]:
    """The rounds only wait, so they run at the same time."""
    names = [name for name in entrants if name == "stretto" or (name in TUNED_PEERS and not brief)]
    with started(lab, names, False, lab.stock_server) as processes:
        totals = [_counted(lab)]

        def count(name: str, job: str, runs: int = 1, **models: float) -> int:
            lab.models.ask(**models)
            processes[name].ask(job=job, runs=runs, at_once=runs)
            lab.models.ask()
            totals.append(_counted(lab))
            return math.ceil((totals[-1] - totals[-2]) / runs)

        rows = [
            [WORKLOADS[job].title, *(str(count(name, job)) for name in names)]
            for job in ("call", "review", "tools")
        ]
        table("Temporal actions a run", ["Workload", *(ENTRANTS[n].title for n in names)], rows)
        if "stretto" not in names:
            return []
        long = count("stretto", "call", rounds, streaming=_LONG_CALL)
    return [
        Target(f"An unwatched call of {_LONG_CALL} s", long, most=4, unit=" actions"),
        Target("A dead worker's call is taken over", _takeover(lab, rounds), most=15, unit=" s"),
    ]


def _counted(lab: Lab) -> int:
    """By the server's own `action` metric."""
    time.sleep(1.2)  # it publishes once a second
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{lab.stock_metrics_port}/metrics") as page:
        lines = [line for line in page.read().decode().splitlines() if line[:7] == "action{"]
    return round(sum(float(line.split()[-1]) for line in lines if 'namespace="default"' in line))


def _takeover(lab: Lab, rounds: int) -> float:
    """From a kill at the start of a call, which is the worst moment, to the next request."""
    project = lab.folder / "takeover"
    (project / "agents").mkdir(parents=True)
    (project / "agents" / "thinker.md").write_text("---\nmodel: openai:loser\n---\nThink.\n")
    queues = [["--task-queue", f"takeover-{number}"] for number in range(rounds)]
    killed = []
    for queue in queues:
        worker = lab.background([STRETTO, "worker", *queue], project)
        lab.timed([STRETTO, "run", "thinker", "hi", "--detach", *queue], project)
        _requests(lab, 1)
        worker.kill()
        killed.append(time.monotonic())
    others = [lab.background([STRETTO, "worker", *queue], project) for queue in queues]
    again = _requests(lab, rounds)
    for worker in others:
        worker.kill()
    return statistics.median(then - kill for then, kill in zip(again, killed, strict=True))


def _requests(lab: Lab, count: int) -> list[float]:
    """When the model server saw each of the next ones."""
    seen: list[float] = []
    for _ in range(1200):
        seen += [time.monotonic()] * len(lab.models.ask())
        if len(seen) >= count:
            return seen
        time.sleep(0.05)
    raise SystemExit("no worker made the call within a minute.")
