"""A request that is turned down, and the checks that the APIs share."""

import functools
import json
from collections.abc import Iterator

from stretto.core.data.plain import Json


class Refusal(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        self.message, self.param, self.code = message, param, code


def require(met: object, message: str, param: str | None = None, code: str | None = None) -> None:
    if not met:
        raise Refusal(message, param, code)


def parts_of(schema: Json) -> Iterator[dict[str, Json]]:
    """A JSON Schema and each schema inside it."""
    if isinstance(schema, dict):
        yield schema
        inner = [schema.get("items"), schema.get("additionalProperties")]
        for name in ("anyOf", "oneOf", "allOf", "prefixItems"):
            inner += schema.get(name) or ()
        for name in ("properties", "$defs", "definitions"):
            inner += (schema.get(name) or {}).values()
        for part in inner:
            yield from parts_of(part)


def schema_fault(schema: Json) -> str | None:
    """Why this is no JSON Schema of draft 2020-12."""
    return _schema_fault(json.dumps(schema))


@functools.lru_cache(maxsize=256)
def _schema_fault(schema_json: str) -> str | None:
    from jsonschema import Draft202012Validator as Validator

    faults = Validator(Validator.META_SCHEMA).iter_errors(json.loads(schema_json))
    return next((fault.message for fault in faults), None)
