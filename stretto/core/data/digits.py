"""Keeps the digits of a JSON number that a float would lose on its way to a `Decimal`."""

import json
import re
from decimal import Decimal

from stretto.core.data.plain import Json, Schema
from stretto.core.data.schemas import choices

_MAY_BE_LOST = re.compile(r"[0-9.]{16}|[0-9][eE][-+]?[0-9]{3}")


def under(key: str, schema: Schema) -> Schema:
    return {"properties": {key: schema}, "$defs": schema.get("$defs", {})}


def with_digits(value: Json, text: str, *schemas: Schema) -> Json:
    """`value` was read from `text`. Such a number becomes text, where a schema takes either."""
    if _MAY_BE_LOST.search(text):
        written = json.loads(text, parse_float=str, strict=False)
        for schema in schemas:
            value = _kept(value, written, [schema], schema)
    return value


def _kept(value: Json, written: Json, schemas: list[Json], root: Schema) -> Json:
    allowed = list(choices(schemas, root))
    if allowed and isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        parts = written.values() if isinstance(written, dict) else written
        for key, part in zip(keys, parts, strict=False):
            value[key] = _kept(value[key], part, [_part(each, key) for each in allowed], root)
    elif type(value) is float and {"type": "string"} in allowed:
        is_decimal = any(each.get("type") == "number" for each in allowed)
        if is_decimal and Decimal(str(value)) != Decimal(written):
            return written
    return value


def _part(schema: Schema, key: str | int) -> Json:
    if isinstance(key, str):
        return schema.get("properties", {}).get(key, schema.get("additionalProperties"))
    first = schema.get("prefixItems", ())
    return first[key] if key < len(first) else schema.get("items")
