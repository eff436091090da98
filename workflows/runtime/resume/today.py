"""Today's definitions, as this workflow's worker has them."""

import asyncio
from collections.abc import Iterable
from typing import Any

from temporalio import workflow

from stretto.core.data.plain import Json, digest
from stretto.core.wire.plans import (
    AgentPlan,
    FlowPlan,
    FunctionPlan,
    NamedTool,
    Plan,
    ToolPlan,
    walk,
)
from stretto.core.wire.reuse import Basis, Lookup, Needs, short
from stretto.core.wire.runs import Ambient
from stretto.workflows.runtime.calls import Calls
from stretto.workflows.runtime.host import host
from stretto.workflows.runtime.run import Run


class Today:
    """What decides the workflow's course is asked through history, so that a replay gets it too."""

    def __init__(self, run: Run, calls: Calls) -> None:
        self._calls = calls
        self.context = short(run.request.values) if run.request.values else ""
        self._asked: dict[str, asyncio.Task[Any]] = {}
        self._known: dict[str, Basis] = {}
        self.waiting = 0

    async def basis(self, needs: Needs) -> Basis:
        return Basis.of(needs, await self._bases(needs.subjects))

    async def stamp(self, plan: Plan, ambient: Ambient) -> str:
        """Changes with anything in the step that could change its answer."""
        return _stamp(plan, await self._bases(_subjects(plan, ambient)))

    def stamp_to_record(self, plan: Plan, ambient: Ambient) -> str:
        """The same at once, from the worker itself. It may differ on replay, so only record it."""
        return _stamp(plan, self._unrecorded(_subjects(plan, ambient)))

    def basis_to_record(self, needs: Needs) -> Basis:
        return Basis.of(needs, self._unrecorded(needs.subjects))

    async def models(self, plan: Plan, ambient: Ambient) -> list[str]:
        """Those that the step is known to ask, whoever has chosen them."""
        bases = await self._bases(_models(plan, ambient))
        return sorted({basis.depends["its model"] for basis in bases})

    async def can_act(self, plan: Plan, ambient: Ambient) -> bool:
        steps = [step for step, _ in walk(plan)]
        if any(s.kind in ("flow", "saved") or getattr(s, "named_tools", None) for s in steps):
            return True
        code = [f"code:{s.code}" for s in steps if isinstance(s, FunctionPlan) and not s.read_only]
        return any(basis.effect for basis in await self._bases(_models(plan, ambient) + code))

    async def tool(self, named: NamedTool) -> ToolPlan:
        name = digest(named.model_dump())
        if name not in self._asked:
            self._asked[name] = self._ask(tool=named)
        return ToolPlan.model_validate(await self._answer(name))

    def _unrecorded(self, subjects: list[str]) -> list[Basis]:
        run = workflow.info().run_id
        return [host().basis(run, subject, self.context) for subject in subjects]

    async def _bases(self, subjects: list[str]) -> list[Basis]:
        if new := [subject for subject in dict.fromkeys(subjects) if subject not in self._asked]:
            self._asked |= dict.fromkeys(new, self._ask(subjects=new, context=self.context))
        for subject in subjects:
            if subject not in self._known:
                self._known[subject] = Basis.model_validate((await self._answer(subject))[subject])
        return [self._known[subject] for subject in subjects]

    def _ask(self, **fields: Any) -> asyncio.Task[Any]:
        lookup = Lookup(asker=workflow.info().run_id, **fields)
        return asyncio.create_task(self._calls.free_call("today", lookup))

    async def _answer(self, name: str) -> Json:
        self.waiting += 1
        try:
            return await asyncio.shield(self._asked[name])
        finally:
            self.waiting -= 1


def _subjects(root: Plan, ambient: Ambient) -> list[str]:
    subjects = []
    for plan, _ in walk(root):
        if isinstance(plan, FunctionPlan):
            subjects.append(f"code:{plan.code}")
        elif isinstance(plan, FlowPlan):
            subjects += flow_subjects(plan, ambient)
        elif isinstance(plan, AgentPlan):
            subjects += agent_subjects(plan, ambient.model_for(plan.model))
    return subjects


def _models(root: Plan, ambient: Ambient) -> list[str]:
    return [subject for subject in _subjects(root, ambient) if subject.startswith("model:")]


def flow_subjects(plan: FlowPlan, ambient: Ambient) -> list[str]:
    """With the default model, since its agents may have none of their own."""
    return [f"code:{plan.code}", f"model:{ambient.model_for(None) or ''}"]


def agent_subjects(plan: AgentPlan, model: str | None) -> list[str]:
    return [f"model:{model or ''}", *(f"code:{name}" for name in [plan.output_type] if name)]


def _stamp(plan: Plan, bases: Iterable[Basis]) -> str:
    return short(plan.outline, [basis.depends for basis in bases])
