"""Between Python types and the JSON that travels."""

import functools
from typing import Any

import pydantic_core
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from typing_extensions import TypeAliasType

from stretto.core.data.errors import DefinitionError, ErrorKind, StepError, problems
from stretto.core.data.plain import Json


def adapter(kind: Any) -> TypeAdapter[Any]:
    return _adapter(kind) if _can_hash(kind) else _adapter.__wrapped__(kind)


def hashable(kind: Any) -> Any:
    """The type in a form that can stand in a union. `Annotated[int, {"unit": "cm"}]` can't."""
    alias: Any = TypeAliasType
    return kind if _can_hash(kind) else alias("value", kind)


def _can_hash(kind: Any) -> bool:
    try:
        hash(kind)
    except TypeError:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(kind)
    except PydanticUserError:
        raise DefinitionError(
            f"values of type {_name(kind)} can't travel between steps. "
            "Use JSON values, pydantic models, dataclasses or File."
        ) from None


def restore(data: Json, kind: Any, fault: ErrorKind = "invalid_input") -> Any:
    """The JSON value as an instance of `kind`. Text that holds such a value as JSON counts too."""
    if kind is Any or (kind is str and isinstance(data, str)):
        return data
    try:
        return adapter(kind).validate_json(pydantic_core.to_json(data), by_name=True)
    except ValidationError as error:
        if isinstance(data, str):
            try:
                return adapter(kind).validate_json(data, by_name=True)
            except ValidationError as inner:
                error = error if inner.errors()[0]["type"] == "json_invalid" else inner
        what = "input" if fault == "invalid_input" else "output"
        raise StepError(
            f"the {what} is not a valid {_name(kind)}: {'; '.join(problems(error))}", fault
        ) from None


def _name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)
