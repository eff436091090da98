"""Stretto beside its peers and the floor: every entrant takes each workload in turn."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from entrants.protocol import TOOL_TURNS, WIDTH
from lab import HERE, Lab, Process, peer_python
from markdown import duration, table
from targets import Target


@dataclass(frozen=True)
class Workload:
    title: str
    job: str
    calls: int
    """Model calls in each run."""
    runs: int
    rounds: int
    at_once: int = 1
    delay: float = 0
    """Seconds that the model takes, where it would answer at once."""


@dataclass(frozen=True)
class Entrant:
    title: str
    script: str
    peer: str | None = None
    stock: bool = False


WORKLOADS = {
    "call": Workload("One call", "call", 1, runs=10, rounds=5),
    "review": Workload("Review pipeline (3 parallel + 2)", "review", 5, runs=5, rounds=5),
    "throughput": Workload("Review pipelines a second, 32 at once", "review", 5, 64, 3, 32),
    "tools": Workload(f"{TOOL_TURNS} tool turns, 4 KB results", "tools", TOOL_TURNS + 1, 1, 3),
    "fan-out": Workload(f"{WIDTH} parallel calls of 1 s", "fan_out", WIDTH, 1, 3),
    "slow-review": Workload("Review pipeline, calls of 1 s", "slow_review", 5, 1, 1),
}
ENTRANTS = {
    "stretto": Entrant("Stretto", "with_stretto"),
    "pydantic-ai": Entrant("pydantic-ai", "with_pydantic_ai", "pydantic-ai"),
    "openai-agents": Entrant("OpenAI Agents", "with_openai_agents", "openai-agents"),
    "floor": Entrant("Floor", "bare_temporal"),
    "pydantic-ai-stock": Entrant("pydantic-ai", "with_pydantic_ai", "pydantic-ai", True),
    "openai-agents-stock": Entrant("OpenAI Agents", "with_openai_agents", "openai-agents", True),
    "langgraph": Entrant("LangGraph", "with_langgraph", "langgraph"),
}
TUNED_PEERS = ("pydantic-ai", "openai-agents")
STOCK_PEERS = ("pydantic-ai-stock", "openai-agents-stock")
CPU = "cpu"
_NO_TRACES = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
_BEHIND = 1.1
"""With `brief`, a peer that takes this much longer than the other sits out the later rounds."""
_SETTLING = 0.2
"""Seconds for a server to finish what the last entrant left it to do."""

Figures = dict[str, dict[str, float]]
"""By workload and entrant. Each is seconds a run, so less is better."""


def compare(
    lab: Lab,
    workloads: Sequence[str],
    entrants: Sequence[str],
    rounds: int | None,
    eager: bool,
    brief: bool,
) -> list[Target]:
    figures: Figures = {}
    with started(lab, entrants, eager) as processes:
        for name in workloads:
            found = measure(lab, WORKLOADS[name], processes, rounds, brief)
            figures |= {name if row == "time" else row: by for row, by in found.items()}
    if others := [name for name in (*STOCK_PEERS, "langgraph") if name in entrants]:
        _show("Each on its own default set-up", figures, ["stretto", *others])
    _show("All on Stretto's local server", figures, ["stretto", *TUNED_PEERS, "floor"])
    return list(_targets(figures)) if "stretto" in entrants else []


def side_by_side(
    lab: Lab,
    title: str,
    ways: dict[str, dict[str, str]],
    workloads: Sequence[str],
    rounds: int | None,
) -> None:
    """Stretto in two environments, and how much longer it takes in the second.

    The change is the median of the rounds' own, since a machine's speed drifts by more than that.
    """
    script = [sys.executable, HERE / "entrants" / "with_stretto.py"]
    processes = {way: lab.converse(script, **env) for way, env in ways.items()}
    for process in processes.values():
        process.read()
        process.ask(job="review", runs=8, at_once=4)
    rows = []
    for name in workloads:
        work, orders = WORKLOADS[name], (processes, dict(reversed(processes.items())))
        found = [measure(lab, work, orders[n % 2], 1) for n in range(rounds or work.rounds)]
        for row in found[0]:
            pairs = [[each[row][way] for way in ways] for each in found]
            change = statistics.median(second / first - 1 for first, second in pairs)
            times = (duration(statistics.median(each)) for each in zip(*pairs, strict=True))
            rows.append([_title(name if row == "time" else row), *times, f"{change:+.1%}"])
    table(title, ["Time a run", *ways, "Change"], rows)


@contextmanager
def started(
    lab: Lab, entrants: Sequence[str], eager: bool, address: str | None = None
) -> Iterator[dict[str, Process]]:
    """Warmed up, and on the server at `address` if one is given."""
    processes = {name: _start(lab, ENTRANTS[name], eager, address) for name in entrants}
    for process in processes.values():
        process.read()
    for process in processes.values():
        process.ask(job="review", runs=8, at_once=4)  # imports, connections and caches
    yield processes
    for process in processes.values():
        process.close()


def _start(lab: Lab, entrant: Entrant, eager: bool, address: str | None) -> Process:
    elsewhere = {"TEMPORAL_ADDRESS": address or "", "STRETTO_BLOBS": str(lab.folder / "store")}
    return lab.converse(
        [
            peer_python(entrant.peer) if entrant.peer else sys.executable,
            HERE / "entrants" / f"{entrant.script}.py",
        ],
        BENCH_TEMPORAL=address or (lab.stock_server if entrant.stock else lab.server.address),
        BENCH_EAGER="1" if eager and not entrant.stock else "",
        **_NO_TRACES,
        **(elsewhere if address else {}),
    )


def measure(
    lab: Lab,
    work: Workload,
    processes: dict[str, Process],
    rounds: int | None,
    brief: bool = False,
    less: float = 0,
) -> Figures:
    """The `time` of a run, `less` that of the model, and with many at once the CPU of a call."""
    order, calls, rounds = list(processes), work.calls * work.runs, rounds or work.rounds
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        print(f"{work.title}: round {number + 1} of {rounds}", file=sys.stderr)
        order.append(order.pop(0))  # so that nobody always follows the same entrant
        for entrant in order:
            time.sleep(_SETTLING)
            lab.models.ask(delay=work.delay)
            got = processes[entrant].ask(job=work.job, runs=work.runs, at_once=work.at_once)
            if (made := len(lab.models.ask())) != calls:
                print(f"\n{entrant} made {made} calls, not {calls}, in: {work.title}")
            if work.at_once == 1:
                samples["time"][entrant].append(got["latency"] - less)
            else:
                samples["time"][entrant].append(got["seconds"] / work.runs)
                samples[CPU][entrant].append(got["cpu"] / calls)
        if brief and set(TUNED_PEERS) <= set(order):
            for one, other in (TUNED_PEERS, TUNED_PEERS[::-1]):
                if all(min(by[one]) > _BEHIND * min(by[other]) for by in samples.values()):
                    order.remove(one)
    return {
        row: {entrant: statistics.median(each) for entrant, each in found.items()}
        for row, found in samples.items()
    }


def _title(row: str) -> str:
    return "Worker CPU per call" if row == CPU else WORKLOADS[row].title


def _show(title: str, figures: Figures, entrants: list[str]) -> None:
    present = [name for name in entrants if all(name in row for row in figures.values())]
    rows = [
        [
            _title(row),
            *(f"{1 / by[e]:.0f}" if row == "throughput" else duration(by[e]) for e in present),
        ]
        for row, by in figures.items()
    ]
    table(title, ["Workload", *(ENTRANTS[name].title for name in present)], rows)


def _targets(figures: Figures) -> Iterator[Target]:
    def lead(row: str, over: Sequence[str], what: str, least: float) -> Iterator[Target]:
        if found := [figures[row][name] for name in over if name in figures.get(row, ())]:
            ratio = min(found) / figures[row]["stretto"]
            yield Target(f"{_title(row)}: lead over {what}", ratio, least=least)

    def lag(row: str, behind: str, what: str, most: float) -> Iterator[Target]:
        if behind in figures.get(row, ()):
            ratio = figures[row]["stretto"] / figures[row][behind]
            yield Target(f"{_title(row)}: time against {what}", ratio, most=most)

    for row, least in [("throughput", 2), (CPU, 2.5), ("fan-out", 3.5)]:
        yield from lead(row, TUNED_PEERS, "the better peer", least)
    yield from lag("fan-out", "floor", "the floor", 1)
