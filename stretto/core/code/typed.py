"""Reads the JSON that travels as a Python type.

Plain data is validated. A part whose origin says that it has been is only put together again.
"""

import contextlib
import dataclasses
from collections import abc, deque
from collections.abc import Iterator
from typing import Annotated, Any, get_args, get_origin

from annotated_types import BaseMetadata, GroupedMetadata
from pydantic import BaseModel, RootModel, ValidationError
from pydantic.fields import FieldInfo

from stretto.core.code.hints import (
    VALIDATORS,
    adapter,
    fields_of,
    has_own_code,
    is_required,
    is_union,
    reach,
    sparing_instances,
    type_name,
    unwrapped,
    validator_name,
)
from stretto.core.code.plain_data import validated
from stretto.core.data.errors import DefinitionError, ErrorKind, StepError, problems
from stretto.core.data.origins import NOT_FINITE, UNSET, Origin, names_class, names_in, part_of
from stretto.core.data.plain import Json
from stretto.core.data.results import Result
from stretto.core.data.round_trip import private_defaults, written

_LISTS = (list, tuple, set, frozenset, deque, abc.Sequence, abc.MutableSequence, abc.Set)
_DICTS = (dict, frozendict, abc.Mapping, abc.MutableMapping)
_UNREADABLE = (ValidationError, DefinitionError)


def restore(
    data: Json, kind: Any, fault: ErrorKind = "invalid_input", origin: Origin = None
) -> Any:
    """The JSON value as an instance of `kind`. Raises a `StepError` of the kind `fault`."""
    try:
        if kind is Any:
            return _read(data, origin, kind) if NOT_FINITE in names_in(origin) else data
        if origin and not (known := reach(kind)).code and not known.choice:
            origin = None if names_in(origin) <= known.classes else origin  # the same, but faster
        return _read(data, origin, kind)
    except ValidationError as error:
        place = "".join(f"{key}." for key in reversed(getattr(error, "__notes__", [])))
        faults = "; ".join(place + each for each in problems(error)).replace(".value: ", ": ")
        what = "input" if fault == "invalid_input" else "output"
        raise StepError(f"the {what} is not a valid {type_name(kind)}: {faults}", fault) from None
    except StepError as error:
        raise StepError(str(error), fault) from None


def _read(data: Json, origin: Origin, kind: Any, inside: bool = False) -> Any:
    """`inside` is for the fields of an instance, which have passed all that their hints ask."""
    if kind is type(data) and kind in (str, int, float, bool) and not origin:
        return data
    if not origin and not inside:
        return data if kind is Any else validated(data, kind)
    origin, kind = origin or {}, unwrapped(kind)
    if origin.get("is") == NOT_FINITE and data in ("NaN", "Infinity", "-Infinity"):
        data = float(data)
    cls, hints = get_origin(kind) or kind, get_args(kind)
    if cls is Annotated:
        return _annotated(data, origin, kind, inside)
    if is_union(kind):
        return _member(data, origin, kind, inside)
    fields = fields_of(kind)
    if "root" in origin and not (fields and issubclass(cls, RootModel)):
        return _read(data, origin["root"], kind, inside)
    if fields and not issubclass(cls, tuple):
        return _record(data, origin, kind, inside)
    if isinstance(data, list) and (cls is Any or cls in _LISTS or fields):
        each = [hint for hint, _ in fields.values()] if fields else list(hints)
        if not fields and (cls is not tuple or not hints or hints[-1] is ...):
            each = [hints[0] if hints else Any] * len(data)
        if len(each) == len(data):
            items = [_part(data, origin, at, hint, inside) for at, hint in enumerate(each)]
            return cls(*items) if fields else adapter(cls).validate_python(items)
    if isinstance(data, dict) and (cls is Any or cls in _DICTS):
        keys, values = hints or (Any, Any)
        by = {"by": origin["by"]} if "by" in origin else None
        read = {_read(k, by, keys, inside): _part(data, origin, k, values, inside) for k in data}
        return frozendict(read) if cls is frozendict else read
    return data if kind is Any else validated(data, kind)


def _part(data: Json, origin: Origin, key: str | int, kind: Any, inside: bool) -> Any:
    try:
        return _read(data[key], part_of(origin, key), kind, inside)
    except ValidationError as error:
        error.add_note(str(key))
        raise


def _annotated(data: Json, origin: dict[str, Any], kind: Any, inside: bool) -> Any:
    bare, *given = get_args(kind)
    notes = [n for note in given for n in (note.metadata if type(note) is FieldInfo else [note])]
    validators = [note for note in notes if isinstance(note, VALIDATORS)]
    done = [each for each in validators if inside or validator_name(each) in origin.get("by", ())]
    if done or inside:  # limits were met too, and a validator may since have moved the value
        limits = BaseMetadata | GroupedMetadata
        notes = [note for note in notes if note not in done and not isinstance(note, limits)]
    try:
        if isinstance(data, dict | list) and (reach(bare).code or names_in(origin)):
            value = _read(data, origin, bare, inside)
            due = [n for n in notes if isinstance(n, VALIDATORS) or "Len" in type(n).__name__]
            return adapter(Annotated[Any, *due]).validate_python(value) if due else value
        if not notes:
            return _read(data, origin, bare, inside)
        return validated(data, Annotated[bare, *notes])
    except _UNREADABLE:
        if inside:
            raise
        return validated(data, kind)  # its validators may be what makes this type of the data


def _member(data: Json, origin: dict[str, Any], kind: Any, inside: bool) -> Any:
    """The member that the value was: by its classes, or else the one that gives this JSON back."""
    members = [each for each in get_args(kind) if each is not type(None)]
    if len(members) == 1 and data is not None:
        return _read(data, origin, members[0], inside)
    names = {name.rpartition(".")[2] for name in names_in(origin)}

    def fit(member: Any) -> tuple[bool, bool, int]:
        cls = unwrapped(member)
        cls = get_args(cls)[0] if get_origin(cls) is Annotated else cls
        cls = get_origin(cls) or cls
        name = origin.get("is")
        exact = names_class(name, cls) if name and isinstance(cls, type) else cls is type(data)
        known = {name.rpartition(".")[2] for name in reach(member).classes}
        return exact, _class_named(cls, name) is not None, len(names & known)

    for member in sorted(members, key=fit, reverse=True):
        if data is not None and (any(fit(member)) or inside or "by" in origin):
            with contextlib.suppress(*_UNREADABLE):
                value = _read(data, origin, member, inside)
                if any(fit(member)) or written(value)[0] == data:
                    return value
    return validated(_read(data, origin, Any), kind)


def _class_named(cls: Any, name: str | None) -> Any:
    """This class, or the subclass that the value was."""
    if name is None or not fields_of(cls):
        return None
    if names_class(name, cls):
        return cls
    return next(filter(None, (_class_named(each, name) for each in cls.__subclasses__())), None)


def _record(data: Json, origin: dict[str, Any], kind: Any, inside: bool) -> Any:
    cls = get_origin(kind) or kind
    rooted = issubclass(cls, RootModel)
    made = _class_named(cls, origin.get("is"))
    if made and not issubclass(cls, Result):  # whose output may not have been typed yet
        instance = _instance(data, origin, kind if made is cls else made)
        if UNSET in origin and isinstance(instance, BaseModel):
            instance.model_fields_set.difference_update(origin[UNSET])
        return instance
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    if not rooted and not isinstance(data, dict):
        return validated(data, kind)
    if rooted or has_own_code(cls) or config.keys() - {"extra", "frozen"}:
        # Its own code must see the data, so pydantic is handed the parts that are ready.
        ready = {key: value for _, key, value in _readable(data, origin, kind, only_known=True)}
        if not ready:
            return validated(data, kind)
        whole = ready["root"] if rooted else {**data, **ready}
        return sparing_instances(kind).validate_python(whole, strict=False, by_name=True)
    keys = dict(_keys(data, kind))
    fields = fields_of(kind) or {}
    others = {key: part for key, part in data.items() if key not in keys.values()}
    absent = any(is_required(cls, name) for name in fields.keys() - keys.keys())
    if absent or (others and config.get("extra") == "forbid"):
        return validated(data, kind)
    inside &= issubclass(cls, dict)
    values = {name: _part(data, origin, key, fields[name][0], inside) for name, key in keys.items()}
    values |= others if config.get("extra") == "allow" else {}
    return cls.model_construct(**values) if issubclass(cls, BaseModel) else cls(**values)


def _keys(data: Json, kind: Any) -> Iterator[tuple[str, str]]:
    for name, (_, keys) in (fields_of(kind) or {}).items():
        if key := next((key for key in keys if key in data), None):
            yield name, key


def _readable(
    data: Json, origin: Origin, kind: Any, *, only_known: bool = False
) -> Iterator[tuple[str, str, Any]]:
    """The name, key and value of each field that can be read without its class's validators."""
    if issubclass(get_origin(kind) or kind, RootModel):
        data, origin = {"root": data}, {"in": {"root": (origin or {}).get("root", origin)}}
    fields = fields_of(kind) or {}
    for name, key in _keys(data if isinstance(data, dict) else {}, kind):
        if not only_known or names_in(part_of(origin, key)):
            with contextlib.suppress(*_UNREADABLE):
                yield name, key, _part(data, origin, key, fields[name][0], inside=True)


def _instance(data: Json, origin: dict[str, Any], kind: Any) -> Any:
    """What was an instance of this class, made again without running the class's code."""
    cls = get_origin(kind) or kind
    read = list(_readable(data, origin, kind))
    values, config = {name: value for name, _, value in read}, getattr(cls, "model_config", {})
    whole = len(values) == len(fields_of(kind) or ()) and "more" not in origin
    if whole and not config.get("use_enum_values"):
        instance, state = cls.__new__(cls), values
        if not dataclasses.is_dataclass(cls):
            taken = {key for _, key, _ in read}
            allows = config.get("extra") == "allow"
            extra = {key: data[key] for key in data if key not in taken} if allows else None
            state = {
                "__dict__": values,
                "__pydantic_fields_set__": {*values, *(extra or ())},
                "__pydantic_extra__": extra,
                "__pydantic_private__": private_defaults(cls)
                if cls.__private_attributes__
                else None,
            }
        for name, value in state.items():
            object.__setattr__(instance, name, value)
        with contextlib.suppress(DefinitionError):
            if written(instance)[0] == data:
                return instance
    # Only its validators can undo a serializer, or derive what is outside the fields.
    instance = validated(data, kind)
    again = written(instance)[0]
    for name, key, value in read:
        if isinstance(again, dict) and key in again and again[key] != data.get(key):
            if "more" in origin:
                raise StepError(
                    f"a {cls.__name__} has attributes that are not fields, and making them again "
                    f'would change "{name}". Declare them as fields.'
                )
            object.__setattr__(instance, name, value)
    return instance
