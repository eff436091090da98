"""One frame of the live tree."""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice

from rich.cells import cell_len
from rich.text import Text

from stretto.cli.output import one_line
from stretto.cli.views import words
from stretto.cli.views.tree import Node, Tree

_STYLES = {
    "running": "cyan",
    "waiting": "yellow",
    "completed": "green",
    "failed": "red",
    "cancelled": "dim",
}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_WIDEST = 110
_NARROW = 60

_Row = tuple[str, Node | str]
"""The branches that lead to a line, and its step or a word on those left out."""


def frame(tree: Tree, now: datetime, width: int, height: int) -> Text:
    """At most `height` lines. Finished steps are the first to be left out."""
    if tree.root is None:
        return Text()
    for most in (None, height, height - 2, height // 2, height // 4, 2):
        rows = list(islice(_rows(tree.root, "", "", most), height + 1))
        if len(rows) <= height:
            break
    else:
        rows[height - 1 :] = [("", "…")]
    width = min(width, _WIDEST)
    lines = (
        Text(lead + item, "dim") if isinstance(item, str) else _line(tree, lead, item, now, width)
        for lead, item in rows
    )
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def _rows(node: Node, lead: str, indent: str, most: int | None) -> Iterator[_Row]:
    yield lead, node
    shown: list[Node | str] = list(node.children)
    if most is not None and node.parent and node.status in ("completed", "cancelled"):
        return
    if node.left_out or len(shown) > (most or len(shown)):
        shown = _fewer(node, most or len(shown))
    for number, child in enumerate(shown, 1):
        branch, below = ("└─ ", "   ") if number == len(shown) else ("├─ ", "│  ")
        if isinstance(child, str):
            yield indent + branch, child
        else:
            yield from _rows(child, indent + branch, indent + below, most)


def _fewer(node: Node, most: int) -> list[Node | str]:
    running = [child for child in node.children if child.status == "running"]
    kept = set(running[:most])
    over = [child for child in reversed(node.children) if child.status != "running"]
    kept.update(sorted(over, key=lambda c: c.status != "failed")[: most - len(kept)])
    more = f"… {node.left_out + len(node.children) - len(kept):,} more"
    if len(running) > most:
        more += f", {len(running) - most:,} of them running"
    return [*(child for child in node.children if child in kept), more]


def _line(tree: Tree, lead: str, node: Node, now: datetime, width: int) -> Text:
    status, usage = tree.status(node), node.usage
    spinner = _SPINNER[int(now.timestamp() * 10) % len(_SPINNER)]
    right = f" {words.duration(node.seconds(now)):>9}"
    if width >= _NARROW:
        right += f" {words.tokens(usage):>14} {words.cost(usage):>8}"
    line = Text.assemble(
        (lead, "dim"),
        (spinner if status == "running" else words.SIGNS[status], _STYLES[status]),
        (f" {one_line(node.label)}", "dim" if status == "cancelled" else "bold"),
    )
    if remarks := "waits for approval" if status == "waiting" else words.remarks(node):
        line.append(f"  {remarks}", "yellow")
    room = width - cell_len(right)
    if fault := words.fault(node):
        line.append(f"  {fault}", "red")
    elif status == "running" and node.doing:
        line.append(f"  {_end_of(one_line(node.doing), room - line.cell_len - 2)}", "dim italic")
    line.truncate(max(room, 1), overflow="ellipsis", pad=True)
    return line.append(right)


def _end_of(text: str, cells: int) -> str:
    if cell_len(text) <= cells:
        return text
    text = text[-max(cells, 1) :]
    while text and cell_len(text) >= cells:
        text = text[1:]
    return f"…{text}"
