"""Whether an output is what was expected."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from stretto.batch.columns import bare
from stretto.core.code.hints import adapter, fields_of
from stretto.core.data.errors import UsageError, suggest
from stretto.core.data.plain import Json, as_text
from stretto.core.steps.step import Step


def declared_fields(step: Step[Any, Any]) -> dict[str, Any]:
    """The type of each field of its output, as far as its definition tells."""
    schema = getattr(step.plan, "output", None) or {}
    typed = {keys[0]: hint for hint, keys in (fields_of(step.output_type) or {}).values()}
    return typed or dict.fromkeys(schema.get("properties", ()), Any)


def field_among(fields: Iterable[str], field: str | None, expect: str | None = None) -> str | None:
    """`field`, which must be one of them, or else the one that is named like `expect`."""
    if field and (fields := list(fields)) and field.partition(".")[0] not in fields:
        raise UsageError(f'the output has no field "{field}".{suggest(field, fields)}')
    return field or next((name for name in fields if expect and bare(name) == bare(expect)), None)


def part(output: Json, field: str | None) -> Json:
    for name in field.split(".") if field else ():
        output = output.get(name) if isinstance(output, dict) else None
    return output


def same(output: Json, expected: Json) -> bool:
    """Case and spacing don't count in text. A cell is read as the type that the output has."""
    if isinstance(output, str) and not isinstance(expected, str):
        output, expected = expected, output
    if isinstance(output, str):
        return output.casefold().split() == as_text(expected).casefold().split()
    if isinstance(expected, str):
        with suppress(ValueError):
            if isinstance(output, int | float):
                kind = bool if isinstance(output, bool) else float
                return bool(output == adapter(kind).validate_python(expected.strip()))
            expected = json.loads(expected)
    if isinstance(output, dict) and isinstance(expected, dict):
        return output.keys() == expected.keys() and all(
            same(output[k], expected[k]) for k in output
        )
    if isinstance(output, list) and isinstance(expected, list):
        return len(output) == len(expected) and all(map(same, output, expected))
    return bool(output == expected)
