"""The steps that a worker serves, and the test that a submitted plan must pass."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stretto.core.code.registry import version_of
from stretto.core.data.errors import DefinitionError, defining, suggest
from stretto.core.steps.contests import Stage, cascade, failover, race
from stretto.core.steps.step import Step
from stretto.core.wire.plans import AgentPlan, FlowPlan, FunctionPlan, Plan, SavedPlan, walk
from stretto.core.wire.runs import AD_HOC, AdHoc, Entrant

Steps = Iterable[Step[Any, Any]] | Mapping[str, Step[Any, Any]]


class Catalog:
    def __init__(self, steps: Steps = ()) -> None:
        self.steps: dict[str, Step[Any, Any]] = {}
        named = steps.items() if isinstance(steps, Mapping) else ((s.name, s) for s in steps)
        for name, step in named:
            if self.steps.setdefault(name, step) is not step:
                raise DefinitionError(f'two steps are named "{name}". Rename one of them.')
        self._open: set[str] = set()
        self._gated: set[str] = set()
        for step in self.steps.values():
            for power, gated in _powers(step.plan):
                (self._gated if gated else self._open).add(power)

    def __getitem__(self, name: str) -> Step[Any, Any]:
        if name not in self.steps:
            hint = suggest(name, self.steps) or " Give it to the worker in `steps=`."
            raise DefinitionError(f'"{name}" is not a step of this worker.{hint}')
        return self.steps[name]

    def plan_for(self, name: str, ad_hoc: AdHoc | None) -> Plan:
        """The plan of a run that was started by name."""
        if ad_hoc is None:
            if name in AD_HOC and name not in self.steps:
                raise DefinitionError(f'a {name} takes {{"steps": [names], "input": its input}}.')
            return self[name].plan
        entrants = [Entrant(step=e) if isinstance(e, str) else e for e in ad_hoc.steps]
        with defining(name):
            stages = [
                Stage(
                    self[entrant.step],
                    self[accept] if (accept := entrant.accept or ad_hoc.accept) else None,
                    **entrant.model_dump(exclude={"step", "accept"}, exclude_none=True),
                )
                for entrant in entrants
            ]
        if name == "race":
            return race(name, stages, stagger=ad_hoc.stagger).plan
        return (failover if name == "failover" else cascade)(name, stages).plan

    def admit(self, plan: Plan) -> None:
        """Refuse a plan that reaches for more than this worker's own steps may."""
        for power, gated in _powers(plan):
            if power in self._open or (gated and power in self._gated):
                continue
            if power in self._gated:
                raise DefinitionError(
                    f"this worker needs an approval for {power}, and the submitted plan has none. "
                    "Keep the approval, or start the step by its name."
                )
            if not power.startswith("the step "):  # anyone may bring new prompts and shapes
                raise DefinitionError(
                    f"the submitted plan uses {power}, which this worker doesn't serve in that "
                    "version. Deploy the same code to the worker, or start the step by its name."
                )


def _powers(root: Plan) -> Iterator[tuple[str, bool]]:
    """What a plan uses of the worker's, and whether an approval stands before each use."""
    for plan, gated in walk(root):
        match plan:
            case FunctionPlan() | FlowPlan():
                yield f"the function {version_of(plan.code)}", gated
            case SavedPlan():
                yield f'"{plan.name}" on the task queue "{plan.task_queue}"', gated
            case _:
                yield f'the step "{plan.name}"', gated
        if isinstance(plan, AgentPlan):
            for own in plan.tools:
                yield f'the step "{plan.name}/{own.step.name}"', gated or own.step.approval
            for tool in plan.named_tools:
                unasked = " without approval" if tool.approval is False else ""
                yield f'the tool "{tool.step}"{unasked}', gated or bool(tool.approval)
            for skill in plan.skills:
                yield f"the {version_of(skill.code)}", gated
