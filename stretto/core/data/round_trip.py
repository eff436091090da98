"""Writes a value as JSON that reads back as that value, or refuses it."""

import copy
import dataclasses
import json
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic_core
from pydantic import RootModel, Secret, SecretBytes, SecretStr

from stretto.core.data.errors import DefinitionError
from stretto.core.data.files import File, FoundFiles
from stretto.core.data.limits import check_depth
from stretto.core.data.origins import NOT_FINITE, UNSET, Origin, class_name, joined
from stretto.core.data.plain import Data, Json, whole_text
from stretto.core.data.results import Attempt, Result, Row

_PLAIN = {str, int, bool, type(None)}


def written(value: Any, found: FoundFiles | None = None) -> tuple[Json, Origin]:
    """Models, dataclasses, dates and the like as plain JSON values, and what they were."""
    try:
        try:
            data = _dumped(value, found)
        except UnicodeEncodeError:  # a key has half a character
            data = _dumped(value := whole_text(value), found)
        data, origin = _mended(value, data)
        try:
            pydantic_core.to_json(data)
        except pydantic_core.PydanticSerializationError:
            data = whole_text(data)
        return data, origin
    except (pydantic_core.PydanticSerializationError, ValueError) as error:
        check_depth(value)
        raise DefinitionError(
            f"a value of type {type(value).__name__} can't travel between steps ({error}). "
            "Use JSON values, pydantic models, dataclasses or File."
        ) from None


def private_defaults(kind: type) -> dict[str, Any]:
    return {
        name: each.default_factory() if each.default_factory else copy.deepcopy(each.default)
        for name, each in getattr(kind, "__private_attributes__", {}).items()
        if each.default_factory or each.default is not pydantic_core.PydanticUndefined
    }


def _dumped(value: Any, found: FoundFiles | None) -> Json:
    return pydantic_core.to_jsonable_python(
        value, context=found, by_alias=True, round_trip=True, fallback=_from_numpy
    )


def _from_numpy(value: Any) -> Any:
    if type(value).__module__ == "numpy" and value.dtype.kind in "biufUO":
        return value.tolist()  # which would make integers of its dates
    raise ValueError(f"{class_name(type(value))} has no JSON form")


def _mended(value: Any, data: Json) -> tuple[Json, Origin]:
    """`data` is what pydantic wrote for `value`, and may be changed in place."""
    kind = type(value)
    if kind in (dict, list):  # the usual case, spared the slow checks below
        if _PLAIN.issuperset(map(type, value.values() if kind is dict else value)):
            return data, None
    elif kind.__module__ == "numpy":
        return _mended(value.tolist(), data)
    elif isinstance(value, RootModel):
        data, origin = _mended(value.root, data)
        return data, {"is": class_name(kind), "root": origin or {}}
    elif isinstance(value, Data):
        return data, {"is": class_name(File)} if kind is File else None
    number = value if data is None else data  # inside a model, pydantic writes NaN as null
    if isinstance(number, float) and not math.isfinite(number):
        return json.dumps(number), {"is": NOT_FINITE}
    origin = None
    if isinstance(data, list):
        if isinstance(value, list | tuple | set | frozenset | deque) and len(value) == len(data):
            if isinstance(value, set | frozenset):  # its order differs between processes
                pairs = sorted(
                    map(_mended, value, data, strict=True), key=lambda pair: json.dumps(pair[0])
                )
                data = [pair[0] for pair in pairs]
                origin = joined(enumerate(pair[1] for pair in pairs), len(data))
            else:
                origin = _mend(data, enumerate(value))
    elif isinstance(data, dict):
        if not isinstance(value, Mapping):
            origin = _record(value, data)
        elif len(value) == len(data):
            origin = _mend(data, zip(list(data), value.values(), strict=True))
        elif kind is dict and len({str(key) for key in value}) < len(value):
            raise ValueError('two of its keys, such as 1 and "1", are one key in JSON')
    elif isinstance(value, SecretStr | SecretBytes | Secret) and data == "**********":
        raise ValueError("a secret in it would arrive as asterisks, so let the step look it up")
    if kind in (dict, list, float, *_PLAIN):
        return data, origin
    return data, {**(origin or {}), "is": class_name(kind)}


def _mend(data: Json, parts: Iterable[tuple[Any, Any]]) -> Origin:
    origins = {}
    for key, part in parts:
        if type(part) not in _PLAIN:
            data[key], origins[key] = _mended(part, data[key])
    return joined(origins.items(), len(data))


def _record(value: Any, data: dict[str, Json]) -> Origin:
    """A field goes by its name where its class wouldn't read the alias that it writes."""
    kind, keys = type(value), {}
    if fields := getattr(kind, "__pydantic_fields__", None):
        for name, field in fields.items():
            key = field.serialization_alias or name
            if key not in (name, field.validation_alias) and key in data and name not in data:
                data[name], key = data.pop(key), name
            if not (field.exclude or field.exclude_if) or key in data:
                keys[name] = key
    elif dataclasses.is_dataclass(value):
        keys = {field.name: field.name for field in dataclasses.fields(value)}
    own = getattr(getattr(kind, "__pydantic_decorators__", None), "model_serializers", None)
    if (lost := [name for name, key in keys.items() if key not in data]) and not own:
        raise ValueError(
            f'a {kind.__name__} in a field of its base class would lose "{lost[0]}", so give that '
            "field a union of the classes, or SerializeAsAny"
        )
    parts = {key: getattr(value, name, None) for name, key in keys.items() if key in data}
    origin = _mend(data, parts.items()) or {}
    if isinstance(value, Result) and data.pop("origin", None):  # its output may still be JSON
        origin = {"in": {"output": value.origin, **origin.get("in", {})}}
    if aliases := {name: key for name, key in keys.items() if name != key}:
        origin["as"] = aliases
    given = getattr(value, "__pydantic_fields_set__", keys)
    if (unset := keys.keys() - given) and not isinstance(value, Result | Row | Attempt):
        origin[UNSET] = sorted(unset)
    others = getattr(value, "__dict__", {}).keys() - (fields or keys).keys() - {"__orig_class__"}
    if any(not hasattr(kind, name) for name in others) or _has_private_state(value):
        origin["more"] = True
    return origin


def _has_private_state(value: Any) -> bool:
    if not (private := getattr(value, "__pydantic_private__", None)):
        return False
    try:
        return bool(private != private_defaults(type(value)))
    except TypeError, ValueError:  # as an array's comparison is
        return True
