"""Whether an output is what was expected."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from unicodedata import normalize

from stretto.batch.cells import BY_VALUE, plain_type
from stretto.batch.columns import bare
from stretto.core.code.hints import fields_of
from stretto.core.code.plain_data import validated
from stretto.core.data.errors import UsageError, suggest
from stretto.core.data.plain import Json, as_text
from stretto.core.steps.step import Step


def field_of(
    step: Step[Any, Any], options: Any, outputs: Sequence[Json] = (), expected: Json = None
) -> str | None:
    """The one that was given, or else the one named like `expect`. `outputs` may show more."""
    field, expect = options.get("field"), options.get("expect") or ""
    declared = (getattr(step.plan, "output", None) or {}).get("properties")
    seen = {key: None for each in outputs if isinstance(each, dict) for key in each}
    fields = _typed_fields(step.output_type) or declared or seen
    absent = outputs and all(part(each, field, ...) is ... for each in outputs)
    if field and (absent or (fields and field.partition(".")[0] not in fields)):
        raise UsageError(f'the output has no field "{field}".{suggest(field, fields)}')
    field = field or next((name for name in fields if bare(name) == bare(expect)), None)
    if fields and not field and expected is not None and as_text(expected).lstrip()[:1] != "{":
        raise UsageError(
            f"the output has several parts. Pick one with --field: {', '.join(fields)}"
        )
    return field


def type_of(step: Step[Any, Any], field: str | None) -> Any:
    hint = step.output_type
    for name in field.split(".") if field else ():
        hint = _typed_fields(plain_type(hint)).get(name, Any)
    return hint


def part(output: Json, field: str | None, missing: Any = None) -> Json:
    for name in field.split(".") if field else ():
        output = output.get(name, missing) if isinstance(output, dict) else missing
    return output


def same(a: Json, b: Json, kind: Any = Any) -> bool:
    """Case and spacing don't count in text. Other text is read as the type that it must match."""
    with suppress(ValueError):
        if (kind := plain_type(kind)) in BY_VALUE:
            a, b = validated(a, kind), validated(b, kind)
        elif isinstance(a, str) != isinstance(b, str):
            text, value = (a, b) if isinstance(a, str) else (b, a)
            return same(value, validated(text.strip(), type(value)))
    if isinstance(a, str) and isinstance(b, str):
        return normalize("NFC", a).casefold().split() == normalize("NFC", b).casefold().split()
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b, strict=True))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-14)  # all but the rounding of a sum
    return bool(a == b)


def _typed_fields(kind: Any) -> dict[str, Any]:
    return {keys[0]: hint for hint, keys in (fields_of(kind) or {}).values()}
