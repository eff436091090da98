"""A step that is run on each row of a list."""

from __future__ import annotations

from collections.abc import Callable
from types import GenericAlias
from typing import Any, Generic, Literal, Unpack

from pydantic import BaseModel
from typing_extensions import TypeVar

from stretto.core.errors import DefinitionError, ErrorInfo, defining
from stretto.core.functions import as_step
from stretto.core.plans import FunctionPlan, MapPlan
from stretto.core.step import Limits, Repeated, Step
from stretto.core.typed import hashable

Out = TypeVar("Out", covariant=True, default=Any)


class Row(BaseModel, Generic[Out]):
    """How one row of a map ended. Without a `key`, rows are numbered from 1."""

    key: str | int
    status: Literal["completed", "failed", "cancelled"]
    output: Out | None = None
    error: ErrorInfo | None = None


def map_of(
    step: Step[Any, Any],
    key: str | Callable[[Any], object] | None,
    concurrency: int,
    on_error: str,
    name: str | None,
    **limits: Unpack[Limits],
) -> Step[Any, Any]:
    name = name or f"{step.name}-map"
    holds = [step]
    fields: dict[str, Any] = {"step": step.plan, "concurrency": concurrency, "on_error": on_error}
    if key is None or isinstance(key, str):
        fields["key"] = key
    else:
        holds.append(as_step(key, f"{name}/key", step.input_type))
        fields["key"] = holds[-1].plan
        if not isinstance(fields["key"], FunctionPlan):
            raise DefinitionError(f'step "{name}": `key` is a field\'s name or a plain function.')
    with defining(name):
        plan = MapPlan.model_validate({"kind": "map", "name": name, **fields, **limits})
    each = step.output_type
    if on_error == "collect":
        each = Row.__class_getitem__(hashable(each))
    return Repeated(
        plan,
        lambda output: map_of(step.using(output=output), key, concurrency, on_error, name),
        input_type=GenericAlias(list, step.input_type),
        output_type=Any if each is Any else GenericAlias(list, each),
        holds=holds,
    )
