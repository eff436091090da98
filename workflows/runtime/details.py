"""What Temporal's web UI says about a running workflow. None of it enters history."""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import islice
from typing import Any

from temporalio import workflow

from stretto.core.data.plain import as_text
from stretto.core.data.results import Result
from stretto.core.data.usage import Usage
from stretto.core.wire.calls import Approval
from stretto.core.wire.plans import PipelinePlan, Plan
from stretto.workflows.runtime.budgets.tallies import Tally

_MOST = 12
_LONGEST = 300


class Details:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._running: dict[str, tuple[str, Plan, Result[Any] | None]] = {}
        self._approvals: list[str] = []
        self._stale = False
        tally.on_change = self._touch

    def started(self, key: str, path: str, plan: Plan, draft: Result[Any] | None) -> None:
        """A step that runs in a child workflow has no `draft` here."""
        self._running[key] = path, plan, draft
        self._stale = True

    def ended(self, key: str) -> None:
        self._running.pop(key, None)
        self._stale = True

    def waiting(self, approvals: Collection[tuple[Approval, object]]) -> None:
        self._approvals = [
            f"- {_literal(each.id)} for {_literal(each.path)}: {_literal(as_text(each.input))}"
            for each, _ in islice(approvals, _MOST)
        ] + _more(approvals)
        self._stale = True

    def closed(self, result: Result[Any]) -> None:
        how = f"**{result.status.capitalize()}**"
        if error := result.error:
            how += f" at {_literal(error.step or result.id)}: {_literal(error.message)}"
        workflow.set_current_details(f"{how}\n\n**Spent:** {_spent(self._tally.spent.usage)}")

    async def keep_current(self) -> None:
        while True:
            await workflow.wait_condition(lambda: self._stale)
            self._stale = False
            workflow.set_current_details(self._markdown())

    def _touch(self) -> None:
        self._stale = True

    def _markdown(self) -> str:
        lines = [f"**Spent:** {_spent(self._tally.spent.usage)}"]
        if self._approvals:
            how = "Send the signal `approve` or `deny`, with the id as a JSON string."
            lines += ["", f"**Waiting for approval.** {how}", *self._approvals]
        if self._running:
            steps = (_step(*each) for each in islice(self._running.values(), _MOST))
            lines += ["", "**Running**", *steps, *_more(self._running)]
        return "\n".join(lines)


def _step(path: str, plan: Plan, draft: Result[Any] | None) -> str:
    line = f"- {_literal(path)}: {plan.kind}"
    if draft is None:
        return f"{line}, in a child workflow"
    if isinstance(plan, PipelinePlan):
        return f"{line}, stage {len(draft.stages) + 1} of {len(plan.stages)}"
    return line


def _spent(usage: Usage) -> str:
    cost = "cost unknown" if usage.cost_usd is None else f"${usage.cost_usd:,.4f}"
    if usage.input_tokens is None or usage.output_tokens is None:
        return cost
    return f"{usage.input_tokens + usage.output_tokens:,} tokens, {cost}"


def _more(items: Collection[object]) -> list[str]:
    return [f"- and {len(items) - _MOST:,} more"] if len(items) > _MOST else []


def _literal(text: str) -> str:
    """A code span, in which markdown reads nothing."""
    text = " ".join(text[:_LONGEST].split()) + "…" * (len(text) > _LONGEST)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"
