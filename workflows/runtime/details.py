"""What Temporal's web UI says about a running workflow. None of it enters history."""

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
from stretto.workflows.runtime.signals import RaceOrder

_MOST = 12
_LONGEST, _WHOLE = 300, 8000
_HOW_TO_ANSWER = {
    "approval": "**Waiting for approval.** Send the signal `approve` or `deny`, with the id as a "
    'JSON string. To approve another input, send `{"id": …, "input": …}`.',
    "question": '**Waiting for an answer.** Send the signal `answer` with `{"id": …, "value": …}`.',
}
_UNMATCHED = "**`cancel_race` has matched nothing in this workflow so far.** Check the names:"


class Details:
    def __init__(self, tally: Tally, unmatched: Collection[RaceOrder]) -> None:
        self._tally, self._unmatched = tally, unmatched
        self._running: dict[str, tuple[str, Plan, Result[Any] | None]] = {}
        self._requests: Collection[tuple[Approval, object]] = ()
        self.refused: dict[str, str] = {}
        """What was wrong with the last answer to a request."""
        self._stale = False
        tally.on_change = self.touch

    def started(self, key: str, path: str, plan: Plan, draft: Result[Any] | None) -> None:
        """A step that runs in a child workflow has no `draft` here."""
        self._running[key] = path, plan, draft
        self._stale = True

    def ended(self, key: str) -> None:
        self._running.pop(key, None)
        self._stale = True

    def waiting(self, requests: Collection[tuple[Approval, object]]) -> None:
        self._requests = requests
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

    def touch(self) -> None:
        self._stale = True

    def _markdown(self) -> str:
        lines = [f"**Spent:** {_spent(self._tally.spent.usage)}"]
        for kind, how in _HOW_TO_ANSWER.items():
            if waiting := [each for each, _ in self._requests if each.kind == kind]:
                lines += ["", how, *map(self._request, waiting[:_MOST]), *_more(waiting)]
        if orders := sorted(each.model_dump_json(exclude_none=True) for each in self._unmatched):
            lines += ["", _UNMATCHED, *(f"- {_literal(o)}" for o in orders[:_MOST]), *_more(orders)]
        if self._running:
            steps = (_step(*each) for each in islice(self._running.values(), _MOST))
            lines += ["", "**Running**", *steps, *_more(self._running)]
        if any(plan.kind == "agent" for _, plan, _ in self._running.values()):
            lines += ["", "To tell an agent something, send the signal `message` with a string."]
        return "\n".join(lines)

    def _request(self, request: Approval) -> str:
        text = as_text(request.input)
        line = f"- {_literal(request.id)} for {_literal(request.path)}: {_literal(text, _WHOLE)}"
        if len(text) > _WHOLE or len(request.files) > _MOST:
            more = max(0, len(text) - _WHOLE), max(0, len(request.files) - _MOST)
            left_out = " and ".join(
                f"{n:,} more {what}"
                for n, what in zip(more, ("characters", "files"), strict=True)
                if n
            )
            command = _literal(f"stretto approvals {workflow.info().workflow_id}")
            line += f" **Not shown: {left_out}.** {command} shows it all."
        for file in request.files[:_MOST]:
            line += f"\n  - with the file {_literal(file.path)} ({file.size:,} bytes)"
        if request.kind == "question" and request.expects:
            line += (
                f"\n  - The answer's schema: {_literal(as_text(request.expects.accepts), _WHOLE)}"
            )
        if problem := self.refused.get(request.id):
            line += f"\n  - The last answer was refused: {_literal(problem)}"
        return line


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


def _literal(text: str, longest: int = _LONGEST) -> str:
    """A code span, in which markdown reads nothing."""
    text = " ".join(text[:longest].split()) + "…" * (len(text) > longest)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"
