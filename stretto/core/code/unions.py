"""Refuses a value that two classes of a union would each read: JSON doesn't say whose it is."""

import dataclasses
from collections.abc import Iterable
from itertools import zip_longest
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel

from stretto.core.code.typed import restore
from stretto.core.data.errors import StepError
from stretto.core.data.plain import Json


def restore_surely(data: Json, kind: Any) -> Any:
    """Like `restore`, for a step whose code may act on the class of its input."""
    value = restore(data, kind)
    _check(value, data, kind)
    return value


def _check(value: Any, data: Json, kind: Any) -> None:
    origin, members = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for member in members:
            if _reads_alike(member, type(value)) and _reads(member, data):
                raise StepError(
                    f"the input could be a {type(value).__name__} or a {member.__name__}, which "
                    'have the same fields. Give each one more, such as kind: Literal["a"] = "a".',
                    "invalid_input",
                )
            _check(value, data, member)
    elif origin in (list, dict) and members and get_origin(members[-1]) and type(value) is origin:
        for part, written in zip_longest(_parts(value), _parts(data)):
            _check(part, written, members[-1])


def _parts(holder: Any) -> Iterable[Any]:
    return holder.values() if isinstance(holder, dict) else holder if type(holder) is list else ()


def _reads_alike(kind: Any, other: type) -> bool:
    return kind is not other and _fields(other) is not None and _fields(kind) == _fields(other)


def _fields(kind: Any) -> set[str] | None:
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
    return set(kind.model_fields) if is_model else None


def _reads(kind: type, data: Json) -> bool:
    try:
        restore(data, kind)
    except StepError:
        return False
    return True
