"""Finds what a JSON Schema allows in one place."""

from collections.abc import Iterator

from stretto.core.data.plain import Json, Schema

_ANYTHING: Schema = {}


def choices(schemas: list[Json], root: Schema) -> Iterator[Schema]:
    """These, and all that they refer to or offer a choice of, each once."""
    waiting, seen = list(schemas), set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            if name := schema.get("$ref", "").rpartition("/")[2]:
                waiting.append(root.get("$defs", {}).get(name, _ANYTHING))
            waiting += [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
            yield schema


def is_leaf(schema: Schema) -> bool:
    return not any(map(schema.get, ("$ref", "anyOf", "oneOf")))
