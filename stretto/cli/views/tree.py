"""A run's steps as a tree, kept up to date from its events."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from math import inf
from typing import Any

from stretto.core.data.errors import ErrorInfo
from stretto.core.data.results import Result, Status
from stretto.core.data.usage import Usage
from stretto.core.wire import events

_TAIL = 400


@dataclass(eq=False)
class Node:
    """One run of one step."""

    path: str
    kind: str
    span: str
    started: datetime
    parent: Node | None = None
    status: Status = "running"
    ended: datetime | None = None
    resumed: bool = False
    error: ErrorInfo | None = None
    outcome: str | None = None
    """How it did as a candidate."""
    model: str | None = None
    attempt: int = 1
    doing: str = ""
    """The end of its streaming text, or its latest tool."""
    rows: Counter[str] = field(default_factory=Counter)
    children: list[Node] = field(default_factory=list)
    left_out: int = 0
    """Children that were dropped to save memory. `own` has their usage."""
    own: Usage = field(default_factory=Usage)
    """Spent by the calls that it was seen to make."""
    reported: Usage | None = None
    """What it said at its end, which includes reused and unlisted calls."""

    @property
    def label(self) -> str:
        return self.path.removeprefix(f"{self.parent.path}/") if self.parent else self.path

    @property
    def usage(self) -> Usage:
        """The fuller account: the cost of a cancelled call arrives after its step's end."""
        seen = sum((child.usage for child in self.children), self.own)
        return max(self.reported, seen, key=_size) if self.reported else seen

    def seconds(self, now: datetime) -> float:
        return max(0, ((self.ended or now) - self.started).total_seconds())

    def walk(self, depth: int = 0) -> Iterator[tuple[int, Node]]:
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1)


class Tree:
    def __init__(self, keep: int | None = None) -> None:
        """Of a step's finished children it keeps about `keep`: failures, then the latest."""
        self._keep = keep
        self.root: Node | None = None
        self.result: Result[Any] | None = None
        self.nodes: dict[str, Node] = {}
        self.approvals: dict[str, str] = {}
        """The path of each open request."""
        self._latest: dict[str, Node] = {}

    def take_in(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                self.root = Node(event.path, "run", "", event.time)
            case events.StepStarted():
                self._add(event)
            case events.ApprovalRequested():
                self.approvals[event.id] = event.path
            case events.ApprovalResolved() | events.ApprovalWithdrawn():
                self.approvals.pop(event.id, None)
            case events.AttemptFinished():
                if candidate := self._latest.get(f"{event.path}/{event.step}"):
                    candidate.outcome = event.outcome
            case events.RowFinished():
                if node := self.nodes.get(event.span) or self._latest.get(event.path):
                    node.rows[event.status] += 1
            case events.RunFinished():
                self._close(event)
            case _ if node := self.nodes.get(event.span):
                _update(node, event)
                if isinstance(event, events.StepFinished) and node.parent:
                    self._prune(node.parent)

    def status(self, node: Node) -> Status:
        waits = node.status == "running" and any(
            node.path in (path, path.rpartition("/")[0]) for path in self.approvals.values()
        )
        return "waiting" if waits else node.status

    def _add(self, event: events.StepStarted) -> None:
        parent = self.nodes.get(event.parent) or (self.root if self.nodes else None)
        node = Node(event.path, event.kind, event.span, event.time, parent)
        self.nodes[event.span] = self._latest[event.path] = node
        if parent:
            parent.children.append(node)
        else:
            self.root = node

    def _close(self, event: events.RunFinished) -> None:
        self.result = event.result
        self.approvals.clear()
        for node in self.nodes.values():
            if node.status == "running":
                node.status, node.ended, node.doing = "cancelled", event.time, ""
        if root := self.root:
            root.status, root.error, root.ended = event.status, event.result.error, event.time
            root.reported = event.result.usage

    def _prune(self, node: Node) -> None:
        if self._keep is None or len(node.children) <= self._keep:
            return
        over = [child for child in node.children if child.reported is not None]
        if len(over) <= self._keep:
            return
        child = next((each for each in over if each.status != "failed"), over[-1])
        node.children.remove(child)
        node.own, node.left_out = node.own + child.usage, node.left_out + 1
        for _, gone in child.walk():
            self.nodes.pop(gone.span, None)


def _size(usage: Usage) -> tuple[float, float]:
    """A figure that is unknown outweighs any part of it that is known."""
    read, written, cost = usage.input_tokens, usage.output_tokens, usage.cost_usd
    tokens = inf if read is None or written is None else read + written
    return tokens, inf if cost is None else round(cost, 9)


def _update(node: Node, event: events.Event) -> None:
    match event:
        case events.TextDelta():
            node.doing = (node.doing + event.text)[-_TAIL:]
        case events.TextVoid():
            node.doing = ""
        case events.ToolStarted():
            node.status, node.ended = "running", None
            node.doing = f"[{event.tool}] "
        case events.CallStarted():
            node.status, node.ended, node.attempt = "running", None, event.attempt
            node.doing = ""
        case events.CallFinished():
            node.own += event.usage
            node.model = event.model or node.model
            if event.error:
                node.doing = event.error.message
            elif event.path == node.path and node.reported is None and not _has_work(node):
                # The step's own end is recorded with the run's next call, which may be far off.
                node.status, node.ended = "completed", event.time
        case events.StepFinished():
            node.status, node.ended, node.error = event.status, event.time, event.error
            node.reported, node.resumed, node.doing = event.usage, event.resumed, ""


def _has_work(node: Node) -> bool:
    return node.kind not in ("agent", "function") or any(
        child.status == "running" for child in node.children
    )
