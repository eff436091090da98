"""An output's schema in the subset that both OpenAI's and Anthropic's strict modes take.

Every object is closed, and every field is required. Limits such as `minimum` are left out: the
model reads them in its instructions, and the answer is checked against the real schema.
"""

import functools
import json

from stretto.activities.models.structured import WRAPPER, is_object
from stretto.core.data.plain import Json, Schema

_KEPT = ("type", "description", "enum", "const")
_INEXPRESSIBLE = {"allOf", "not", "if", "prefixItems", "patternProperties", "dependentSchemas"}


class _Inexpressible(Exception):
    """The subset would forbid answers that the user wants, such as a dict's free keys."""


def strict_schema(schema: Schema) -> Schema | None:
    """None where the subset can't say it. The result is shared, so don't change it."""
    return _converted(json.dumps(schema))


@functools.lru_cache(maxsize=256)
def _converted(schema_json: str) -> Schema | None:
    schema = json.loads(schema_json)
    root = schema
    if not is_object(schema):
        root = {"type": "object", "properties": {WRAPPER: schema}}
    try:
        strict = _strict(root)
        if "$defs" in schema:
            strict["$defs"] = {name: _strict(part) for name, part in schema["$defs"].items()}
    except _Inexpressible:
        return None
    return strict


def _strict(schema: Json) -> Schema:
    if not isinstance(schema, dict) or _INEXPRESSIBLE & schema.keys():
        raise _Inexpressible
    if reference := schema.get("$ref"):
        if not reference.startswith("#/$defs/"):
            raise _Inexpressible
        return {"$ref": reference}
    strict = {name: schema[name] for name in _KEPT if name in schema}
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        if "type" in schema:
            raise _Inexpressible
        return {**strict, "anyOf": [_strict(choice) for choice in choices]}
    if not strict.keys() - {"description"}:
        raise _Inexpressible
    kinds = schema.get("type", ())
    if "array" in kinds:
        strict["items"] = _strict(schema.get("items"))
    if "object" in kinds:
        fields = schema.get("properties")
        if not fields or schema.get("additionalProperties"):
            raise _Inexpressible
        if not fields.keys() >= set(schema.get("required", ())):
            raise _Inexpressible
        strict["properties"] = {name: _strict(part) for name, part in fields.items()}
        strict |= {"required": list(fields), "additionalProperties": False}
    return strict
