"""Validates plain data: a user's input, a model's answer or arguments, or a dict from a step."""

import contextlib
from typing import Annotated, Any, get_args, get_origin

import pydantic_core
from pydantic import PydanticUserError, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from stretto.core.code.hints import VALIDATORS, adapter, fields_of, is_union, reach, unwrapped
from stretto.core.data.errors import DefinitionError, StepError
from stretto.core.data.plain import Json, Schema


def validated(data: Json, kind: Any) -> Any:
    """Raises `ValidationError`, or a `StepError` where JSON doesn't say which class is meant.

    Text that holds JSON is read as JSON wherever it can't be text.
    """
    for _ in range(3):  # such text may hold more of it
        try:
            value = adapter(kind).validate_json(pydantic_core.to_json(data), by_name=True)
        except ValidationError as error:
            opened = pydantic_core.from_json(pydantic_core.to_json([data]))
            for fault in error.errors():
                if not fault["type"].startswith(("string_", "value_error", "assertion_error")):
                    _open(opened, (0, *fault["loc"]), fault["input"])
            if opened[0] == data:
                raise
            data = opened[0]
        else:
            if reach(kind).choice:
                _refuse_a_guess(value, data, kind)
            return value
    return adapter(kind).validate_json(pydantic_core.to_json(data), by_name=True)


def _open(holder: Json, place: tuple[str | int, ...], refused: Any) -> None:
    """Beside keys, `place` has the names of the members of any union on the way."""
    for key in place if isinstance(refused, str) else ():
        if key in (range(len(holder)) if isinstance(holder, list) else holder):
            if holder[key] == refused:
                with contextlib.suppress(ValueError):
                    holder[key] = pydantic_core.from_json(refused, allow_inf_nan=False)
            if not isinstance(holder := holder[key], dict | list):
                return


def _refuse_a_guess(value: Any, data: Json, kind: Any) -> None:
    kind = unwrapped(kind)
    hints, chosen = get_args(kind), type(value)
    if get_origin(kind) is Annotated:
        if not any(isinstance(note, VALIDATORS) for note in hints[1:]):  # which may choose
            _refuse_a_guess(value, data, hints[0])
    elif is_union(kind):
        for member in hints:
            if member is not chosen and _reads_alike(member, chosen, data):
                raise StepError(
                    f"the value could be a {chosen.__name__} or a {member.__name__}, which have "
                    'the same fields. Give each one more, such as kind: Literal["a"] = "a".',
                    "invalid_input",
                )
            _refuse_a_guess(value, data, member)
    elif fields := fields_of(kind):
        for name, (hint, keys) in fields.items() if isinstance(data, dict) else ():
            part = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
            _refuse_a_guess(part, next((data[key] for key in keys if key in data), None), hint)
    elif hints and isinstance(value, dict | list | tuple) and isinstance(data, dict | list):
        parts, given = (each.values() if isinstance(each, dict) else each for each in (value, data))
        fixed = get_origin(kind) is tuple and hints[-1] is not ...
        hints = hints if fixed else (hints[-1 if isinstance(value, dict) else 0],) * len(data)
        for each in zip(parts, given, hints, strict=False):
            _refuse_a_guess(*each)


def _reads_alike(kind: Any, other: type, data: Json) -> bool:
    fields = fields_of(other)
    if not fields or data is None or fields.keys() != (fields_of(kind) or {}).keys():
        return False
    with contextlib.suppress(ValidationError):
        return type(adapter(kind).validate_json(pydantic_core.to_json(data))) is not other
    return False


class _WithFloatsApart(GenerateJsonSchema):
    """Otherwise `float | str` looks like a `Decimal`."""

    def float_schema(self, schema: Any) -> Schema:
        return {"type": "float"}

    def decimal_schema(self, schema: Any) -> Schema:
        return {"anyOf": [{"type": "number"}, {"type": "string"}]}


def digits_schema(kind: Any) -> Schema:
    """Only for `with_digits`."""
    try:
        return adapter(kind).json_schema(schema_generator=_WithFloatsApart)
    except PydanticUserError, DefinitionError:
        return {}
