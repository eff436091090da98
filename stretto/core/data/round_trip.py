"""Mends the JSON that pydantic writes, where it would not read back as the same value."""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import RootModel, Secret, SecretBytes, SecretStr

from stretto.core.data.plain import Data, Json

_PLAIN = {str, int, bool, type(None)}


def mended(value: Any, data: Json) -> Json:
    """`data` is `value` as JSON, and may be changed in place. Raises `ValueError`."""
    if type(value) in (dict, list):  # the usual case, spared the slow checks below
        if _PLAIN.issuperset(map(type, value.values() if type(value) is dict else value)):
            return data
    elif isinstance(value, RootModel):
        value = value.root
    if isinstance(data, float):
        return data if math.isfinite(data) else json.dumps(data)
    if isinstance(data, list):
        if isinstance(value, list | tuple | set | frozenset | deque) and len(value) == len(data):
            _mend(data, enumerate(value))
            if isinstance(value, set | frozenset):  # its order differs between processes
                data.sort(key=json.dumps)
    elif isinstance(data, dict):
        if isinstance(value, Mapping):
            if len(value) == len(data):
                _mend(data, zip(list(data), value.values(), strict=True))
        elif not isinstance(value, Data):
            _mend(data, [(key, part) for key, part in _fields(value, data) if key in data])
    elif isinstance(value, SecretStr | SecretBytes | Secret) and data == "**********":
        raise ValueError("a secret in it would arrive as asterisks, so let the step look it up")
    return data


def _mend(data: Json, parts: Iterable[tuple[Any, Any]]) -> None:
    for key, part in parts:
        if type(part) not in _PLAIN:
            data[key] = mended(part, data[key])


def _fields(value: Any, data: dict[str, Json]) -> Iterable[tuple[str, Any]]:
    """A field goes by its name where its class wouldn't read the alias that it writes."""
    if fields := getattr(type(value), "__pydantic_fields__", None):
        for name, field in fields.items():
            key = field.serialization_alias or name
            if key not in (name, field.validation_alias) and key in data and name not in data:
                data[name], key = data.pop(key), name
            yield key, getattr(value, name, None)
    elif dataclasses.is_dataclass(value):
        yield from ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
