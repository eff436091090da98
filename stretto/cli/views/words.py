"""How the views put a step's facts into words."""

from typing import Any

from stretto.cli.output import counted, dollars, one_line
from stretto.cli.views.tree import Node
from stretto.core.data.results import Result
from stretto.core.data.usage import Usage

SIGNS = {"running": "●", "waiting": "?", "completed": "✓", "failed": "✗", "cancelled": "–"}  # noqa: RUF001


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} m {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} m"


def tokens(usage: Usage) -> str:
    """Empty where there are none."""
    if usage.input_tokens is None or usage.output_tokens is None:
        return "? tokens"
    total = usage.input_tokens + usage.output_tokens
    return "~" * usage.estimated + counted(total, "token") if total else ""


def cost(usage: Usage) -> str:
    if usage.cost_usd is None:
        return "$?"
    return dollars(usage.cost_usd) if usage.cost_usd or tokens(usage) else ""


def figures(seconds: float, usage: Usage) -> str:
    return ", ".join(filter(None, (duration(seconds), tokens(usage), cost(usage))))


def savings(result: Result[Any]) -> str:
    """A line of its own to add to a run's figures, or nothing."""
    saved = {
        "Caching": result.usage.saved_by_cache_usd,
        "Batching": result.usage.saved_by_batch_usd,
        "Resume": result.saved_by_resume_usd,
    }
    said = [
        f"{name} saved {dollars(usd)}." if usd > 0 else f"{name} cost {dollars(-usd)} extra."
        for name, usd in saved.items()
        if usd
    ]
    return "\n  " + " ".join(said) if said else ""


def remarks(node: Node) -> str:
    """What is worth saying beside its name."""
    said = [
        "resumed" if node.resumed else "",
        node.outcome if node.outcome in ("won", "rejected") else "",
        f"try {node.attempt}" if node.attempt > 1 else "",
        *(f"{counted(count, 'row')} {status}" for status, count in sorted(node.rows.items())),
    ]
    return ", ".join(filter(None, said))


def fault(node: Node) -> str:
    """Its error, unless a step under it has the same to say."""
    if node.status != "failed" or node.error is None:
        return ""
    handed_up = any(child.error == node.error for child in node.children)
    return "" if handed_up else one_line(node.error.message)
