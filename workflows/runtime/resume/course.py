"""How far a resumed workflow has come in today's plan."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from stretto.core.wire.plans import (
    AgentPlan,
    FlowPlan,
    GraphPlan,
    Labels,
    LoopPlan,
    MapPlan,
    Plan,
    SavedPlan,
    parts,
)
from stretto.core.wire.reuse import ROUND, ROW, STEP, Place


class Course:
    def __init__(self, site: str, plan: Plan) -> None:
        self.site, self._plan = site, plan
        self._open: Counter[str] = Counter()
        self._plans: dict[str, Plan] = {}
        self.ended: set[str] = set()
        """The sites of steps that have run or were left out, and of rows that are gone."""

    @contextmanager
    def running(self, site: str, plan: Plan) -> Iterator[None]:
        self._open[site] += 1
        self._plans[site] = plan
        try:
            yield
        finally:
            self._open[site] -= 1
            self.ended.add(site)

    def ahead(self, site: str) -> Plan | None:
        """The step that may yet come to `site`. A flow that has begun vouches for nothing."""
        if site != self.site and not site.startswith(self.site + STEP):
            return None
        plan: Plan | None = self._plan
        at = self.site
        for label in site.removeprefix(at).split(STEP)[1:]:
            if plan is None or isinstance(plan, FlowPlan | SavedPlan):
                return None if self._open[at] else plan
            at += STEP + label
            if at in self.ended and not self._open[at]:
                return None
            if label[0] not in (ROW, ROUND):
                inside = dict(labelled(plan))
                plan = inside.get(label) or inside.get(label.rpartition("#")[0])
        return plan

    def unreached(self) -> Iterator[str]:
        """The paths of the steps that stand behind those that are open, or wait for them."""
        for site in +self._open:
            plan, path = self._plans[site], Place(site=site).path
            if isinstance(plan, FlowPlan | AgentPlan | SavedPlan | LoopPlan):
                yield from _leaves(path, plan)
            elif not isinstance(plan, MapPlan):
                for label, part in labelled(plan):
                    if (at := site + STEP + label) not in self.ended and not self._open[at]:
                        yield from _leaves(f"{path}/{label}", part)


def labelled(plan: Plan) -> list[tuple[str, Plan]]:
    if isinstance(plan, GraphPlan):
        return [(node.name, node.step) for node in plan.nodes]
    if isinstance(plan, MapPlan):
        return [(plan.step.name, plan.step)]
    labels = Labels()
    return [] if isinstance(plan, AgentPlan) else [(labels(part), part) for part in parts(plan)]


def _leaves(path: str, plan: Plan) -> Iterator[str]:
    if not (inside := labelled(plan)):
        yield path
    for label, part in inside:
        yield from _leaves(f"{path}/{label}", part)
