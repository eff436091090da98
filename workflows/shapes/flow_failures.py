"""A failure that a flow has caught is tried again on resume, unless an effect has followed it."""

from contextlib import suppress
from typing import Any

from temporalio import workflow

from stretto.core.data.failures import RunFailed
from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.wire.plans import Plan
from stretto.workflows.runtime.scope import Scope


class Failures:
    """They are numbered, and each later call says which was the last before it."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._last = self._followed = scope.run.journal.acted.get(scope.key, 0)
        self._latest: tuple[int, list[str]] = 0, []

    async def run(self, plan: Plan, value: Value) -> Result[Any]:
        flow = scope = self._scope
        if flow.run.format == 1:
            return await scope(plan, value)
        if self._last:
            place = flow.ambient.place
            within = {**place.within, flow.key: self._last}
            scope = flow.but(place=place.model_copy(update={"within": within}))
        name = flow.run.key(flow.key, flow.redoing(plan.name).ambient.salt, plan.name, value.key)
        if earlier := flow.recall(name):
            choices = flow.reuse.choices
            action, step = choices.about(flow.below(plan.name))
            if earlier["number"] <= self._followed and (
                action != "redo" or step not in choices.new
            ):
                with suppress(RunFailed):  # accounts for what it had finished
                    await scope.but(pinned=flow.ambient.pinned or "answers")(plan, value)
                raise RunFailed(Result.model_validate(earlier["result"]))
            flow.decide(None, name)
        try:
            return await scope(plan, value)
        except RunFailed as failure:
            if not flow.ambient.pinned:
                self._last += 1
                flow.decide(
                    {"number": self._last, "result": failure.result.model_dump(mode="json")}, name
                )
                self._just_now().append(name)
            raise

    def uncaught(self) -> None:
        """The flow fails. Another of its tasks may have started an effect in this same instant."""
        for name in self._just_now():
            self._scope.decide(None, name)

    def _just_now(self) -> list[str]:
        if self._latest[0] != (task := workflow.info().get_current_history_length()):
            self._latest = task, []
        return self._latest[1]
