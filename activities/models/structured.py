"""Structured output: finds the JSON in an answer, and checks it against the schema."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pydantic import ValidationError

from stretto.activities.runtime.model_text import parse_json
from stretto.core.code import registry
from stretto.core.code.hints import reach
from stretto.core.code.plain_data import validated
from stretto.core.data.digits import under, with_digits
from stretto.core.data.errors import StepError, problems
from stretto.core.data.origins import passed
from stretto.core.data.plain import Json, Schema
from stretto.core.data.round_trip import written
from stretto.core.data.schemas import choices, is_leaf
from stretto.core.data.values import Value

WRAPPER = "value"
"""The one field of the object in which an API that wants objects returns anything else."""

_MAX_CANDIDATES = 50
_FENCE = re.compile(r"^[ \t]*+```[\w ]*+\r?$", re.MULTILINE)
_OPENING = re.compile(r'\{\s*+["}]|\[\s*+(?:["{\[\]\d-]|true|false|null)')
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]', re.DOTALL)


def schema_instructions(schema: Schema) -> str:
    """What to tell a model whose server may not enforce the schema."""
    return (
        "Give your final answer as JSON that matches this JSON Schema, and nothing else:\n"
        + json.dumps(schema, ensure_ascii=False)
    )


def check_answer(
    text: str, schema: Schema, output_type: str | None = None
) -> tuple[Value, list[str]]:
    """The answer and no problems, or an empty value and each problem as `path: message`.

    The JSON may stand in a code fence or among prose. `output_type` names a registered
    type, which does the checking where this worker has it.
    """
    text = text.strip()
    if text.startswith("<think>"):
        text = text.partition("</think>")[2].strip()
    if text in schema.get("enum", ()):  # a label without its quotes
        return _check(text, schema, output_type)
    try:
        value = _parsed(text, schema)
    except ValueError as error:
        faults = [f"value: the answer is not valid JSON: {error}"]
    else:
        return _check(value, schema, output_type)

    valid: list[Value] = []
    for candidate in _candidates(text):
        try:
            value = _parsed(candidate, schema)
        except ValueError as error:
            faults = [f"value: the answer is not valid JSON: {error}"]
            continue
        output, faults = _check(value, schema, output_type)
        if not faults and output not in valid:
            valid.append(output)
    if len(valid) > 1:
        return Value(), ["value: the answer holds several different JSON values; give only one"]
    return (valid[0], []) if valid else (Value(), faults)


def _parsed(text: str, schema: Schema) -> Json:
    return with_digits(parse_json(text), text, schema, under(WRAPPER, schema))


def _candidates(text: str) -> list[str]:
    """The parts that may be the answer. One that ends the text outranks drafts and examples."""
    marks = list(_FENCE.finditer(text))
    fenced = [(a.end(), b.start()) for a, b in zip(marks[::2], marks[1::2], strict=False)]
    last = len(text.rstrip("`. \r\n"))
    if fenced and fenced[-1][1] >= last:
        return [text[slice(*fenced[-1])]]
    # Empty brackets in prose are a figure of speech.
    bare = [(start, end) for start, end in _bracketed(text) if end - start > 2]
    if bare and bare[-1][1] >= last:
        return [text[slice(*bare[-1])]]
    if spans := fenced or bare:
        return [text[start:end] for start, end in spans[-_MAX_CANDIDATES:]]
    return [text.rpartition("\n")[2].rpartition(": ")[2].strip("`. ")]


def _bracketed(text: str) -> Iterator[tuple[int, int]]:
    """Outermost brackets only: a piece of a broken answer must not pass for the answer."""
    end = 0
    while opening := _OPENING.search(text, end):
        depth, end = 0, len(text)
        for token in _TOKEN.finditer(text, opening.start()):
            first = text[token.start()]
            depth += (first in "[{") - (first in "]}")
            if depth == 0:
                end = token.end()
                break
        yield opening.start(), end


def _check(value: Json, schema: Schema, output_type: str | None) -> tuple[Value, list[str]]:
    if value == schema:  # it would pass for an object whose fields are all optional
        return Value(), ["value: this is the schema; give an answer that matches it"]
    readings = [value]
    if not is_object(schema) and isinstance(value, dict) and list(value) == [WRAPPER]:
        objects = [s.get("properties", {}) for s in choices([schema], schema) if _may_hold(s)]
        if not all(objects):  # any key may be the answer's own, and no wrapper was asked for
            readings.append(value[WRAPPER])
        else:
            readings = [value[WRAPPER]] + [value] * any(WRAPPER in fields for fields in objects)
    for reading in readings:
        output, faults = validate(reading, schema, output_type)
        if not faults:
            break
    return output, faults


def is_object(schema: Schema) -> bool:
    return schema.get("type") == "object"


def _may_hold(schema: Schema) -> bool:
    return is_leaf(schema) and "object" in schema.get("type", "object")


def validate(value: Json, schema: Schema, output_type: str | None) -> tuple[Value, list[str]]:
    kind = None
    if output_type:
        with contextlib.suppress(StepError):
            kind = registry.find(output_type)
    if kind is None:
        faults = schema_problems(value, schema)
        return Value(data=None if faults else value), faults
    try:
        data, origin = written(validated(value, kind))
    except ValidationError as error:
        return Value(), problems(error)
    except StepError as error:  # no other answer would do better
        raise StepError(str(error), "invalid_output") from None
    return Value(data=data, origin=passed(origin, reach(kind).loose)), []


def schema_problems(value: Json, schema: Schema) -> list[str]:
    """Where `value` breaks the schema, each as `path: message`."""
    from referencing.exceptions import Unresolvable

    try:
        faults = list(islice(_validator(json.dumps(schema)).iter_errors(value), 20))
    except (Unresolvable, RecursionError) as error:
        raise StepError(
            f"the output schema has a $ref that leads nowhere inside it ({error}). "
            "Put what it refers to under $defs.",
            "config",
        ) from None
    return [_problem(fault) for fault in faults]


def _problem(fault: Any) -> str:
    """Of `anyOf`, the library says only that nothing fits. Its `context` says why."""
    why = "; or ".join(dict.fromkeys(_shorten(each.message) for each in fault.context[:6]))
    path = ".".join(map(str, fault.absolute_path)) or "value"
    return f"{path}: {_shorten(fault.message)}" + (why and f" ({why})")


@functools.lru_cache(maxsize=256)
def _validator(schema_json: str) -> Any:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    schema = json.loads(schema_json)
    kind = validators.validator_for(schema, default=Draft202012Validator)
    return kind(schema, registry=Registry())  # an empty registry fetches nothing


def _shorten(message: str) -> str:
    """The message starts with the whole value, and ends with what is wrong."""
    return message if len(message) <= 300 else f"{message[:100]} … {message[-200:]}"
