"""The type of a shape's output, from the types of the steps in it."""

import functools
import operator
from collections.abc import Sequence
from types import GenericAlias
from typing import Annotated, Any

import pydantic_core
from pydantic import ValidationInfo, ValidatorFunctionWrapHandler, WrapValidator

from stretto.core.code.hints import adapter, hashable
from stretto.core.data.results import Result, StageResult
from stretto.core.steps.step import Step


def any_of(steps: Sequence[Step[Any, Any]]) -> Any:
    """The type of an output that may come from any of these steps."""
    kinds = [step.output_type for step in steps]
    if not kinds or Any in kinds:
        return Any
    return functools.reduce(operator.or_, map(hashable, kinds))


def all_of(steps: Sequence[Step[Any, Any]]) -> Any:
    """A list with an output of each step, read by its place: two classes may read one JSON."""
    each, kinds = any_of(steps), [step.output_type for step in steps]
    if each is Any or all(kind == kinds[0] for kind in kinds):
        return GenericAlias(list, each)

    def by_place(given: Any, otherwise: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        if info.mode != "json" or not isinstance(given, list) or len(given) != len(kinds):
            return otherwise(given)
        return [
            adapter(kind).validate_json(pydantic_core.to_json(output), by_name=True)
            for kind, output in zip(kinds, given, strict=True)
        ]

    return Annotated[GenericAlias(list, each), WrapValidator(by_place)]


def winner_of(steps: Sequence[Step[Any, Any]], result: Result[Any] | StageResult) -> Any:
    """The output type of the step that won, if the result tells."""
    for attempt in result.attempts:
        if attempt.outcome == "won" and attempt.index < len(steps):
            return steps[attempt.index].output_type
    return any_of(steps)
