"""A step as a Mermaid flowchart."""

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from stretto.core.steps.step import Step
from stretto.core.wire import plans
from stretto.core.wire.plans import Plan
from stretto.project.flows import FlowSource

_BOX, _ROUND, _CHOICE, _DOUBLE = '["{}"]', '(["{}"])', '{{"{}"}}', '[["{}"]]'
_FORMS = {"agent": _ROUND, "flow": _DOUBLE, "saved": _DOUBLE}
_MOVES_ON = {"failover": "unavailable", "cascade": "not accepted"}


def mermaid(step: Step[Any, Any]) -> str:
    """Solid arrows carry outputs. Dotted ones lead to what may be called, such as a tool."""
    chart = _Chart()
    chart.draw(step.plan)
    return "\n".join(["flowchart TD", *chart.lines, *chart.arrows])


class _Ends(NamedTuple):
    """The nodes at which a drawn step starts and ends."""

    first: list[str]
    last: list[str]


class _Chart:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.arrows: list[str] = []
        """Kept for the end: an arrow inside a subgraph would pull both its nodes into it."""
        self._indent = "  "

    def draw(self, plan: Plan) -> _Ends:
        holds_steps = any(plans.parts(plan))
        if plan.kind in _FORMS or not (holds_steps or plan.kind in ("pipeline", "graph")):
            return self._leaf(plan)
        title = _escaped(", ".join([f"{plan.kind} {plan.name}", *_notes(plan)]))
        self.lines.append(f'{self._indent}subgraph n{len(self.lines)} ["{title}"]')
        self._indent += "  "
        ends = self._shape(plan) if holds_steps else self._node(_ROUND, "empty")
        self._indent = self._indent[2:]
        self.lines.append(f"{self._indent}end")
        return ends

    def _leaf(self, plan: Plan) -> _Ends:
        queue = [f"on {plan.task_queue}"] if plan.kind == "saved" else []
        node = self._node(_FORMS.get(plan.kind, _BOX), plan.name, *queue, *_notes(plan))
        if isinstance(plan, plans.AgentPlan):
            tools = [(self.draw(tool.step), tool.mode) for tool in plan.tools]
            tools += [(self._node(_BOX, tool.step), tool.mode) for tool in plan.named_tools]
            for drawn, mode in tools:
                self._link(node.last, drawn.first, f"tool, {mode}".removesuffix(", sync"), "-.->")
        if isinstance(plan, plans.FlowPlan):
            for step in FlowSource(plan).steps:  # by name only, since a flow may run itself
                self._link(node.last, self._node(_BOX, step.name).first, "runs", "-.->")
        return node

    def _shape(self, plan: Plan) -> _Ends:
        drawn = map(self.draw, plans.parts(plan))
        match plan:
            case plans.PipelinePlan():
                return self._chain([self._stage(stage) for stage in plan.stages])
            case plans.GraphPlan():
                return self._graph(plan)
            case plans.LoopPlan():
                body, until = self.draw(plan.step), self._node(_CHOICE, plan.until.name)
                self._link(until.last, body.first, f"no, up to {plan.max_iterations} rounds")
                return self._chain([body, until])
            case plans.MapPlan():
                return self._fan(f"each row, {plan.concurrency} at once", drawn)
            case plans.PoolPlan():
                return self._fan(f"next in turn, {plan.capacity} at once", drawn)
            case plans.ContestPlan():
                return self._contest(plan)
        return self._fan(plan.kind, drawn)

    def _stage(self, stage: plans.StagePlan) -> _Ends:
        if isinstance(stage, plans.SerialStage):
            return self.draw(stage.step)
        if isinstance(stage, plans.ParallelStage):
            fan = self._fan(stage.name or "parallel", map(self.draw, stage.steps))
            end = self.draw(stage.accumulate) if stage.accumulate else self._node(_BOX, "all")
            return self._chain([fan, end])
        select = stage.select
        choice = self._node(_CHOICE, select if isinstance(select, str) else select.name)
        last = []
        for label, case in [*stage.cases.items(), ("otherwise", stage.default)]:
            if case:
                drawn = self.draw(case)
                self._link(choice.last, drawn.first, label)
                last += drawn.last
        return _Ends(choice.first, last)

    def _contest(self, plan: plans.ContestPlan) -> _Ends:
        tries = []
        for each in plan.candidates:
            tests = [getattr(test, "name", test) for test in (each.score, each.accept) if test]
            drawn = self.draw(each.step)
            tries.append(self._chain([drawn, *(self._node(_CHOICE, str(test)) for test in tests)]))
        if plan.kind == "race":
            start = self._fan(f"every {plan.stagger:g} s" if plan.stagger else "at once", tries)
        else:
            start = _Ends(tries[0].first, [node for drawn in tries for node in drawn.last])
            for earlier, later in pairwise(tries):
                self._link(earlier.last, later.first, _MOVES_ON[plan.kind], "-.->")
        return self._chain([start, self._node(_BOX, "winner")])

    def _graph(self, plan: plans.GraphPlan) -> _Ends:
        nodes = {n.name: self.draw(plans.changed(n.step, name=_node_name(n))) for n in plan.nodes}
        for edge in plan.edges:
            label = f"when {edge.when.name}" if edge.when else ""
            self._link(nodes[edge.source].last, nodes[edge.target].first, label)
        sources, targets = {e.source for e in plan.edges}, {e.target for e in plan.edges}
        return _Ends(
            [node for name in nodes if name not in targets for node in nodes[name].first],
            [node for name in nodes if name not in sources for node in nodes[name].last],
        )

    def _fan(self, label: str, parts: Iterable[_Ends]) -> _Ends:
        start, last = self._node(_BOX, label), []
        for part in parts:
            self._link(start.last, part.first)
            last += part.last
        return _Ends(start.first, last)

    def _chain(self, parts: list[_Ends]) -> _Ends:
        for earlier, later in pairwise(parts):
            self._link(earlier.last, later.first)
        return _Ends(parts[0].first, parts[-1].last)

    def _node(self, form: str, *label: str) -> _Ends:
        node = f"n{len(self.lines)}"
        self.lines.append(self._indent + node + form.format("<br>".join(map(_escaped, label))))
        return _Ends([node], [node])

    def _link(
        self, sources: list[str], targets: list[str], label: str = "", arrow: str = "-->"
    ) -> None:
        arrow += f'|"{_escaped(label)}"|' if label else ""
        self.arrows.append(f"  {' & '.join(sources)} {arrow} {' & '.join(targets)}")


def _node_name(node: plans.GraphNode) -> str:
    return node.name if node.name == node.step.name else f"{node.name} ({node.step.name})"[:200]


def _notes(plan: Plan) -> list[str]:
    model = [plan.model] if plan.model and plan.model != plan.name else []
    return [*model, *["needs approval"] * plan.approval]


def _escaped(text: str) -> str:
    """As Mermaid's entity codes, so that no name can end its label or be read as markup.

    The colon too: Mermaid drops the last semicolon of a line that matches `style…:…#…;`.
    """
    plain = not re.search(r"[^\w .,/():-]", text)
    return text if plain else re.sub(r"[^\w .,/()-]", lambda found: f"#{ord(found[0])};", text)
