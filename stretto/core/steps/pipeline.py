"""Stages in a row, typed from end to end."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Unpack, cast, overload

from stretto.core.data.errors import DefinitionError, defining, listed
from stretto.core.data.plain import as_text
from stretto.core.data.results import Result, StageResult
from stretto.core.data.values import to_json
from stretto.core.steps.functions import as_step, in_role
from stretto.core.steps.output_types import all_of, any_of
from stretto.core.steps.prompts import Prompt, check_template, prompt_step
from stretto.core.steps.step import Limits, Step, planned
from stretto.core.wire.plans import (
    BranchStage,
    Handoff,
    ParallelStage,
    PipelinePlan,
    SerialStage,
    changed,
    grown,
)

type Later[New] = Coroutine[Any, Any, New]


class Pipeline[In, Out](Step[In, Out]):
    """Each method gives a new pipeline that is one stage longer."""

    _types: tuple[Any, ...] = ()
    _last: Step[Any, Any] | None = None
    """The last stage's step, if it is a serial one."""
    _cases: Mapping[str | None, Step[Any, Any]] = {}
    """The last stage's steps, if it is a typed branch. The default is under None."""

    @overload
    def step[New](self, step: Step[Out, New], *, handoff: Handoff = ...) -> Pipeline[In, New]: ...
    @overload
    def step[New](
        self, step: Step[Any, New], *, prompt: Prompt, handoff: Handoff = ...
    ) -> Pipeline[In, New]: ...
    @overload
    def step[New](
        self, step: Callable[[Out], Later[New]], *, handoff: Handoff = ...
    ) -> Pipeline[In, New]: ...
    @overload
    def step[New](
        self, step: Callable[[Out], New], *, handoff: Handoff = ...
    ) -> Pipeline[In, New]: ...
    def step(
        self, step: Any, *, prompt: Prompt | None = None, handoff: Handoff = "artifacts"
    ) -> Pipeline[In, Any]:
        """Run one step on the current output, or on what `prompt` makes of the run so far."""
        made = self._part(step, "step", prompt)
        longer = self._then(
            SerialStage, made.output_type, [made], prompt, handoff, type="serial", step=made.plan
        )
        longer._last = made
        if not self._stages and prompt is None:
            longer._first = made
        return longer

    @overload
    def parallel[Mid](
        self, steps: Sequence[Step[Out, Mid]], *, name: str = ..., handoff: Handoff = ...
    ) -> Pipeline[In, list[Mid]]: ...
    @overload
    def parallel[Mid, New](
        self,
        steps: Sequence[Step[Out, Mid]],
        *,
        accumulate: Step[list[Mid], New],
        name: str = ...,
        prompt: Prompt = ...,
        handoff: Handoff = ...,
    ) -> Pipeline[In, New]: ...
    @overload
    def parallel[Mid, New](
        self,
        steps: Sequence[Step[Out, Mid]],
        *,
        accumulate: Callable[[list[Mid]], Later[New]],
        name: str = ...,
        prompt: Prompt = ...,
        handoff: Handoff = ...,
    ) -> Pipeline[In, New]: ...
    @overload
    def parallel[Mid, New](
        self,
        steps: Sequence[Step[Out, Mid]],
        *,
        accumulate: Callable[[list[Mid]], New],
        name: str = ...,
        prompt: Prompt = ...,
        handoff: Handoff = ...,
    ) -> Pipeline[In, New]: ...
    def parallel(
        self,
        steps: Sequence[Any],
        *,
        accumulate: Any = None,
        name: str | None = None,
        prompt: Prompt | None = None,
        handoff: Handoff = "artifacts",
    ) -> Pipeline[In, Any]:
        """Run all steps on the same input. `accumulate` gets the list of their outputs.

        When one fails, the others are cancelled; those that had finished are kept.
        """
        steps = listed(steps, f'pipeline "{self.name}": the steps of parallel()')
        made = [self._part(step, f"step-{n}", prompt) for n, step in enumerate(steps, 1)]
        outputs = all_of(made)
        join = None if accumulate is None else in_role(accumulate, self._at("accumulate"), outputs)
        return self._then(
            ParallelStage,
            join.output_type if join else outputs,
            [made, join],
            prompt,
            handoff,
            type="parallel",
            name=name,
            steps=[step.plan for step in made],
            accumulate=join and join.plan,
        )

    def branch[New](
        self,
        select: str | Step[Out, Any] | Callable[[Out], object],
        cases: Mapping[Any, Step[Out, New]],
        default: Step[Out, New] | None = None,
        *,
        name: str | None = None,
        prompt: Prompt | None = None,
        handoff: Handoff = "artifacts",
    ) -> Pipeline[In, New]:
        """Run the case that `select` names: a step, a function, or a field of the output.

        A case is a string, a bool, a number or a member of an enum.
        """
        if not isinstance(cases, Mapping):
            raise DefinitionError(f'pipeline "{self.name}": `cases` must be a dict of steps.')
        cases = {as_text(to_json(key)): step for key, step in cases.items()}
        place, takes = self._at("select"), self.output_type
        chooser = select if isinstance(select, str) else in_role(select, place, takes)
        made = {key: self._part(step, f"case-{key}", prompt) for key, step in cases.items()}
        other = None if default is None else self._part(default, "default", prompt)
        ends: dict[str | None, Step[Any, Any]] = {None: other} if other else {}
        ends.update(made.items())
        longer = self._then(
            BranchStage,
            any_of([*made.values(), *([other] if other else [])]),
            [chooser, ends],
            prompt,
            handoff,
            type="branch",
            name=name,
            select=chooser if isinstance(chooser, str) else chooser.plan,
            cases={key: step.plan for key, step in made.items()},
            default=other and other.plan,
        )
        if longer.output_type is not Any:
            longer._cases = ends
        return longer

    @property
    def _stages(self) -> list[Any]:
        return cast(PipelinePlan, self._plan).stages

    def _at(self, role: str) -> str:
        return f"{self.name}/{len(self._stages)}/{role}"

    def _part(self, given: object, role: str, prompt: Prompt | None) -> Step[Any, Any]:
        return as_step(given, self._at(role), self.output_type if prompt is None else Any)

    def _then(
        self,
        stage: Any,
        output_type: Any,
        holds: list[Any],
        prompt: Any,
        handoff: Handoff,
        **fields: Any,
    ) -> Pipeline[In, Any]:
        if isinstance(prompt, str):
            check_template(prompt, f'pipeline "{self.name}", stage {len(self._stages) + 1}')
        elif prompt is not None:
            types = {str(index): kind for index, kind in enumerate(self._types)}
            maker = prompt_step(prompt, self._at("prompt"), self.input_type, types)
            holds, prompt = [*holds, maker], maker.plan
        with defining(self.name):
            added = stage(prompt=prompt, handoff=handoff, **fields)
        longer = self._following(grown(self._plan, "stages", added), holds)
        longer.output_type, longer._types = output_type, (*self._types, output_type)
        longer._last, longer._cases = None, {}
        return longer

    def _type_given(self, result: Result[Any] | StageResult) -> Any:
        if isinstance(result, Result) and result.stages:
            stage = result.stages[-1]
            if last := self._last or self._cases.get(stage.selected_case, self._cases.get(None)):
                return last._type_given(stage)
        return self.output_type

    def _answering(self, output: Any) -> Step[In, Any]:
        if self._last is None:
            return super()._answering(output)
        last = self._last.using(output=output)
        stages = [*self._stages[:-1], changed(self._stages[-1], step=last.plan)]
        variant = self._with(last, stages=stages)
        variant.output_type, variant._last = last.output_type, last
        variant._types = (*self._types[:-1], last.output_type)
        return variant


@overload
def pipeline(name: str, **limits: Unpack[Limits]) -> Pipeline[Any, Any]: ...
@overload
def pipeline[In](name: str, input: type[In], **limits: Unpack[Limits]) -> Pipeline[In, In]: ...
def pipeline(name: str, input: Any = Any, **limits: Any) -> Pipeline[Any, Any]:
    """Start a pipeline. Add stages with `.step`, `.parallel` and `.branch`."""
    plan = planned(PipelinePlan, "pipeline", name, **limits)
    return Pipeline(plan, input_type=input, output_type=input)


@overload
def compose[In, Mid, New](
    name: str, a: Step[In, Mid], b: Step[Mid, New], /
) -> Pipeline[In, New]: ...
@overload
def compose[In, Mid, Out, New](
    name: str, a: Step[In, Mid], b: Step[Mid, Out], c: Step[Out, New], /, *more: Step[New, New]
) -> Pipeline[In, New]: ...
def compose(name: str, *steps: Any) -> Pipeline[Any, Any]:
    """Short for a pipeline of these steps, one after another."""
    if not steps:
        raise DefinitionError(f'compose("{name}") has no steps. Give it at least one.')
    composed = pipeline(name, getattr(steps[0], "input_type", Any))
    for step in steps:
        composed = composed.step(step)
    return composed
