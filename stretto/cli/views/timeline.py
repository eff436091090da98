"""A run's steps side by side in time, each with its cost."""

from datetime import datetime
from typing import Any

from stretto.cli.output import one_line
from stretto.cli.views import words
from stretto.cli.views.tree import Node, Tree

HEADER = ("STEP", "TIMELINE", "TIME", "TOKENS", "COST", "")
_BAR = 20


def rows(tree: Tree, root: Node, now: datetime) -> list[tuple[str, ...]]:
    return [
        (
            f"{'  ' * depth}{words.SIGNS[tree.status(node)]} {one_line(node.label)}",
            _bar(node, root, now),
            words.duration(node.seconds(now)),
            words.tokens(node.usage).partition(" ")[0],
            words.cost(node.usage),
            _remarks(node, root),
        )
        for depth, node in root.walk()
    ]


def steps(tree: Tree, root: Node, now: datetime) -> list[dict[str, Any]]:
    """For `--json`. A step comes before those under it."""
    return [
        {
            "path": node.path,
            "kind": node.kind,
            "span": node.span,
            "parent": node.parent.span if node.parent else None,
            "status": tree.status(node),
            "started": node.started.isoformat(),
            "duration_ms": round(node.seconds(now) * 1000),
            "resumed": node.resumed,
            "model": node.model,
            "usage": node.usage,
            "error": node.error,
        }
        for _, node in root.walk()
    ]


def _remarks(node: Node, root: Node) -> str:
    fault = "" if node.error == root.error else words.fault(node)[:100]  # the run's is told in full
    hidden = f"{node.left_out:,} steps are only in --json" if node.left_out else ""
    return ", ".join(filter(None, (words.remarks(node), hidden, fault)))


def _bar(node: Node, root: Node, now: datetime) -> str:
    scale = _BAR / (root.seconds(now) or 1)
    start = max(0, (node.started - root.started).total_seconds())
    first = min(round(start * scale), _BAR - 1)
    last = min(round((start + node.seconds(now)) * scale), _BAR)
    return ("·" * first + ("━" * (last - first) or "╸")).ljust(_BAR, "·")
