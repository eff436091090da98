"""Shapes in which one of several candidates wins: failover, race and cascade."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any, Generic, Unpack

from stretto.core.code.signatures import Predicate
from stretto.core.data.errors import DefinitionError, defining, listed
from stretto.core.data.results import Result, StageResult
from stretto.core.steps.agent import Agent
from stretto.core.steps.functions import as_step, in_role
from stretto.core.steps.output_types import any_of, winner_of
from stretto.core.steps.prompts import result_type
from stretto.core.steps.step import In, Limits, Out, Step, Variant
from stretto.core.wire.plans import ContestPlan

Accept = Step[Any, Any] | Callable[[Result[Any]], object]


class Stage(Generic[In, Out]):  # noqa: UP046 (its variance is that of a step)
    """A candidate with options of its own, and the test that its result must pass.

    `accept` is a sync or async function of the `Result`, or any step, such as a judging agent.
    `score` is one that gives a number, or a field of the output. It must reach `threshold`.
    """

    def __init__(
        self,
        step: Step[In, Out] | str,
        accept: Accept | None = None,
        *,
        score: Accept | str | None = None,
        threshold: float | None = None,
        **options: Unpack[Variant],
    ) -> None:
        self.step = step
        self.accept = accept
        self.score = score
        self.threshold = threshold
        self.options = options
        self.place = f"{(caller := sys._getframe(1)).f_code.co_filename}:{caller.f_lineno}"


Candidates = Sequence[Step[In, Out] | Stage[In, Out] | str]


class Contest(Step[In, Out]):
    """Hands on the winner's output, text and files. A string candidate is a model."""

    def __init__(
        self, fields: dict[str, Any], candidates: Candidates[In, Out], accept: Any
    ) -> None:
        name = fields["name"]
        if not (candidates := listed(candidates, f'{fields["kind"]} "{name}": the candidates')):
            raise DefinitionError(
                f'{fields["kind"]} "{name}" has no candidates. Give it a list of at least one step.'
            )
        self._stages: list[tuple[Step[Any, Any], Any, Stage[Any, Any]]] = []
        plans, judges = [], []
        for index, given in enumerate(candidates):
            stage = given if isinstance(given, Stage) else Stage(given)
            step = agent_for(stage.step, f"{name}/{index}/step-{index + 1}").using(**stage.options)
            test = stage.accept or accept
            takes = result_type(step.output_type)
            judge = test and in_role(test, f"{name}/{index}/accept", takes, Predicate)
            score: Any = stage.score
            if score is None and stage.threshold is not None:
                raise DefinitionError(f'"{step.name}" has a `threshold`, but no `score`. Add one.')
            if score is not None and stage.threshold is None and fields["kind"] != "cascade":
                raise DefinitionError(f'"{step.name}" has a `score`, but no `threshold`. Add one.')
            if not isinstance(score, str | None):
                judges.append(scorer := in_role(score, f"{name}/{index}/score", takes))
                score = scorer.plan
            tests = {"accept": judge and judge.plan, "score": score, "threshold": stage.threshold}
            plans.append({"step": step.plan, **tests})
            judges.append(judge)
            self._stages.append((step, test, stage))
        steps = [step for step, *_ in self._stages]
        self.places = [stage.place for *_, stage in self._stages]
        """The file and line of each stage, for `stretto tune` to point at."""
        with defining(name):
            plan = ContestPlan.model_validate({**fields, "candidates": plans})
        super().__init__(
            plan, input_type=steps[0].input_type, output_type=any_of(steps), holds=judges
        )

    def _type_given(self, result: Result[Any] | StageResult) -> Any:
        return winner_of([step for step, *_ in self._stages], result)

    def _answering(self, output: Any) -> Step[In, Any]:
        stages = [copy.copy(stage) for *_, stage in self._stages]
        for stage, (step, test, _) in zip(stages, self._stages, strict=True):
            stage.step, stage.accept, stage.options = step.using(output=output), test, {}
        return Contest(self._plan.model_dump(exclude={"candidates"}), stages, None)


def failover(name: str, candidates: Candidates[In, Out], **limits: Unpack[Limits]) -> Step[In, Out]:
    """Try each candidate in order, moving on at once after a transient error, and only then."""
    return Contest({"kind": "failover", "name": name, **limits}, candidates, None)


def race(
    name: str,
    candidates: Candidates[In, Out],
    *,
    accept: Accept | None = None,
    stagger: float | None = None,
    **limits: Unpack[Limits],
) -> Step[In, Out]:
    """Run all candidates; the first accepted success wins and the others are stopped.

    With `stagger`, each next one starts only after that many seconds without an answer.
    """
    return Contest({"kind": "race", "name": name, "stagger": stagger, **limits}, candidates, accept)


def cascade(name: str, stages: Candidates[In, Out], **limits: Unpack[Limits]) -> Step[In, Out]:
    """Try each stage in order until one's result is accepted. One without a test always is."""
    return Contest({"kind": "cascade", "name": name, **limits}, stages, None)


def agent_for(given: object, place: str) -> Step[Any, Any]:
    """A step as it is, or a model's name as an agent without instructions."""
    if not isinstance(given, str):
        return as_step(given, place)
    if ":" not in given:
        raise DefinitionError(f'{place}: "{given}" is neither a step nor a `provider:model`.')
    return Agent(given, model=given)
