"""A tool's schema in a form that every API takes, for arguments that keep their shape.

What the form can't say, such as a choice between groups of fields, goes into its description.
The tool's owner checks the arguments against the original.
"""

import functools
import json
from typing import cast

import pydantic_core

from stretto.core.data.plain import Json, Schema
from stretto.core.wire.turns import ToolSpec

_NOT_AT_ROOT = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const", "if", "then", "else")
_ONE = {"items", "additionalProperties", "not", "if", "then", "else", "contains"}
_SEVERAL = {"allOf", "anyOf", "oneOf", "prefixItems"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_Fields = tuple[Schema, list[str]]


def acceptable(tool: ToolSpec) -> ToolSpec:
    """The tool itself, if its schema needs no change."""
    adapted = _adapted(pydantic_core.to_json(tool.parameters))
    return tool if adapted is None else tool.model_copy(update={"parameters": adapted})


@functools.lru_cache(maxsize=1024)
def _adapted(schema_json: bytes) -> Schema | None:
    original = json.loads(schema_json)
    schema = _modern(original)
    root = {name: value for name, value in schema.items() if name not in _NOT_AT_ROOT}
    fields, required = _fields(schema, schema, {})
    if rules := {name: schema[name] for name in _NOT_AT_ROOT if name in schema}:
        rule = f"The arguments must also match this schema: {json.dumps(rules, ensure_ascii=False)}"
        root |= {"description": f"{root.get('description', '')} {rule}".strip()}
        root["required"] = required
    root |= {"type": "object", "properties": fields}
    return None if root == original else root


def _fields(schema: Json, root: Schema, seen: dict[str, _Fields]) -> _Fields:
    """Every field that an object of this schema may have, and those that it must have."""
    if not isinstance(schema, dict):
        return {}, []
    fields, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    groups = [[part] for part in schema.get("allOf", ())]
    groups += [schema[name] for name in ("anyOf", "oneOf") if schema.get(name)]
    groups += [[schema[name], {}] for name in ("then", "else") if name in schema]
    inner = [[_fields(choice, root, seen) for choice in choices] for choices in groups]
    if reference := schema.get("$ref"):
        if reference not in seen:
            seen[reference], target = ({}, []), cast(Json, root)  # it may lead back to itself
            for name in reference.split("/")[1:]:
                target = target.get(name) if isinstance(target, dict) else None
            seen[reference] = _fields(target, root, seen)
        inner.append([seen[reference]])
    for found in inner:
        required += [name for name in found[0][1] if all(name in names for _, names in found)]
        for name in dict.fromkeys(name for offered, _ in found for name in offered):
            forms = list({str(f[name]): f[name] for f, _ in found if name in f}.values())
            fields.setdefault(name, forms[0] if len(forms) == 1 else {"anyOf": forms})
    return fields, list(dict.fromkeys(required))


def _modern(schema: Json) -> Json:
    """In draft 2020-12, where every array says what its `items` are."""
    if not isinstance(schema, dict):
        return schema
    made: Schema = {}
    for name, value in schema.items():
        if name == "items" and isinstance(value, list):
            name = "prefixItems"
        if (value is None or (value == [] and name in _BY_NAME)) and name not in (
            "default",
            "const",
        ):
            continue
        if name in _ONE:
            made[name] = _modern(value)
        elif name in _SEVERAL and isinstance(value, list):
            made[name] = [_modern(part) for part in value]
        elif name in _BY_NAME and isinstance(value, dict):
            made[name] = {key: _modern(part) for key, part in value.items()}
        elif name not in ("required", "exclusiveMinimum", "exclusiveMaximum") or not (
            isinstance(value, bool)  # as the oldest drafts have them
        ):
            made[name] = value
    if "array" in made.get("type", ""):
        made.setdefault("items", {})
    return made
