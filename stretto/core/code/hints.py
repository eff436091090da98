"""What a type hint is made of: its fields, its validators and the classes that it reaches."""

import contextlib
import dataclasses
import dis
import functools
import typing
from collections.abc import Callable, Iterator
from types import CodeType, NoneType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PlainValidator,
    PydanticUserError,
    TypeAdapter,
    WrapValidator,
)
from pydantic_core import SchemaValidator, core_schema
from typing_extensions import is_typeddict  # which also knows its own `TypedDict`

from stretto.core.data.errors import DefinitionError
from stretto.core.data.origins import class_name
from stretto.core.data.plain import Data

VALIDATORS = AfterValidator | BeforeValidator | PlainValidator | WrapValidator


def _by_type[Found](find: Callable[[Any], Found]) -> Callable[[Any], Found]:
    cached = functools.lru_cache(maxsize=1024)(find)
    return lambda kind: cached(kind) if _can_hash(kind) else find(kind)


def _can_hash(kind: Any) -> bool:
    try:
        hash(kind)
    except TypeError:
        return False
    return True


def hashable(kind: Any) -> Any:
    """The type in a form that can stand in a union. `Annotated[int, {"unit": "cm"}]` can't."""
    alias: Any = typing.TypeAliasType
    return kind if _can_hash(kind) else alias("value", kind)


@contextlib.contextmanager
def building(kind: Any) -> Iterator[None]:
    """Around making a pydantic type from users' hints."""
    try:
        yield
    except PydanticUserError:
        raise DefinitionError(
            f"values of type {type_name(kind)} can't travel between steps. "
            "Use JSON values, pydantic models, dataclasses or File."
        ) from None


@_by_type
def adapter(kind: Any) -> TypeAdapter[Any]:
    with building(kind):
        return TypeAdapter(kind)


@_by_type
def sparing_instances(kind: Any) -> SchemaValidator:
    """Pydantic's own validator runs a class's model validators even on an instance of it."""

    def spared(schema: Any) -> Any:
        if type(schema) is list:
            return [spared(each) for each in schema]
        if type(schema) is not dict:
            return schema
        inner = schema = {k: part if k == "default" else spared(part) for k, part in schema.items()}
        while inner.get("type") in ("function-after", "function-wrap"):
            inner = inner["schema"]
        if inner is schema or "ref" not in schema or "cls" not in inner:
            return schema
        return core_schema.no_info_wrap_validator_function(
            lambda value, validate: value if isinstance(value, inner["cls"]) else validate(value),
            schema,
            ref=schema.pop("ref"),
        )

    return SchemaValidator(spared(adapter(kind).core_schema), _use_prebuilt=False)


def type_name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)


def unwrapped(kind: Any) -> Any:
    """Without an alias, a `NewType` or a `TypedDict`'s `Required` around it."""
    if getattr(get_origin(kind), "_name", None) in ("Required", "NotRequired", "ReadOnly"):
        return unwrapped(get_args(kind)[0])
    alias = get_origin(kind) or kind
    if type(alias).__name__ == "TypeAliasType" and "ForwardRef" not in repr(alias.__value__):
        value, given = alias.__value__, zip(alias.__type_params__, get_args(kind), strict=False)
        return kind if isinstance(value, str) else unwrapped(_filled(value, dict(given)))
    return unwrapped(kind.__supertype__) if isinstance(kind, typing.NewType) else kind


def is_union(kind: Any) -> bool:
    return get_origin(kind) is Union


@_by_type
def fields_of(kind: Any) -> dict[str, tuple[Any, tuple[Any, ...]]] | None:
    """Of a model, dataclass, `TypedDict` or named tuple: each field's hint and possible keys."""
    cls = get_origin(kind) or kind
    if not isinstance(cls, type) or issubclass(cls, Data):
        return None
    found: dict[str, tuple[Any, tuple[Any, ...]]] = {}
    if (fields := getattr(cls, "__pydantic_fields__", None)) is not None:
        for name, field in fields.items():
            aliases = [field.serialization_alias, field.validation_alias]
            keys = (*(alias for alias in aliases if isinstance(alias, str)), name)
            found[name] = field.rebuild_annotation(), keys
    elif dataclasses.is_dataclass(cls) or is_typeddict(cls) or hasattr(cls, "_fields"):
        try:
            hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
        except NameError:
            return None
        names = (
            [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else hints
        )
        found = {name: (hints[name], (name,)) for name in names}
    if not found:
        return None
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(kind), strict=False))
    return {name: (_filled(hint, given), keys) for name, (hint, keys) in found.items()}


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    if given and get_origin(hint) and (free := hint.__parameters__):
        return hint[tuple(given.get(each, each) for each in free)]
    return given.get(hint, hint) if isinstance(hint, TypeVar) else hint


def is_required(cls: Any, name: str) -> bool:
    if issubclass(cls, dict):
        return name in getattr(cls, "__required_keys__", ())
    if field := getattr(cls, "__dataclass_fields__", {}).get(name):
        return bool(field.default is field.default_factory)  # both are missing
    return bool(cls.model_fields[name].is_required())


def has_own_code(cls: Any) -> bool:
    """Whether making an instance does more than check each field against its hint."""
    marked = getattr(cls, "__pydantic_decorators__", None)
    if dataclasses.is_dataclass(cls):
        return bool(marked or hasattr(cls, "__post_init__"))
    kinds = ("validators", "field_validators", "root_validators", "model_validators")
    return bool(
        any(getattr(marked, kind, None) for kind in kinds)
        or getattr(cls, "__pydantic_post_init__", None)
        or getattr(cls, "__pydantic_custom_init__", None)
    )


def validator_name(validator: Any) -> str:
    function = getattr(validator.func, "func", validator.func)
    name = getattr(function, "__qualname__", type(function).__name__)
    return name + _gist(function.__code__) if name.endswith("<lambda>") else name


@functools.lru_cache(maxsize=1024)
def _gist(code: CodeType) -> str:
    """A lambda's names, constants and operators, which outlast its bytecode and its place."""
    found: list[Any] = [*code.co_names]
    for step in dis.get_instructions(code):
        if step.opname in ("BINARY_OP", "COMPARE_OP"):
            found.append(step.argrepr)
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) is not frozenset:
            found.append(_gist(step.argval) if type(step.argval) is CodeType else step.argval)
    return ascii(found)


class Reach(NamedTuple):
    classes: set[str]
    validators: set[str]
    """Those in `Annotated`, at any depth."""
    loose: set[str]
    """Those of them that are outside any model or dataclass, so that no instance vouches."""
    code: bool
    """Whether validating runs users' code."""
    choice: bool
    """Whether there is a union, other than with None."""


@_by_type
def reach(whole: Any) -> Reach:
    classes, validators, loose, code, choice = set(), set(), set(), False, False
    waiting, seen = [(whole, True)], []
    while waiting:
        kind, outside = waiting.pop()
        if ((kind := unwrapped(kind)), outside) in seen:
            continue
        seen.append((kind, outside))
        cls, inner = get_origin(kind) or kind, list(get_args(kind))
        if cls is Annotated:
            names = {validator_name(each) for each in inner[1:] if isinstance(each, VALIDATORS)}
            validators |= names
            loose |= names if outside else set()
            del inner[1:]
        elif is_union(kind):
            choice |= len(inner) - (NoneType in inner) > 1
        elif isinstance(cls, type):
            classes.add(class_name(cls))
            if fields := fields_of(kind):
                code |= has_own_code(cls)
                inner = [hint for hint, _ in fields.values()]
                outside &= issubclass(cls, dict | tuple)
        waiting += [(each, outside) for each in inner]
    return Reach(classes, validators, loose, code or bool(validators), choice)
