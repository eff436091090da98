"""Looks inside functions and objects without running any of their code."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

MISSING: Any = object()

_MANGLED = re.compile(r"^_[A-Z]\w*?(?=__\w)")


def layers(function: Any) -> Iterator[Any]:
    """From the outermost partial, method, property or decorator to the function inside them."""
    for _ in range(20):
        yield function
        if isinstance(function, MethodType | classmethod | staticmethod):
            function = function.__func__
        elif isinstance(function, functools.partial | functools.cached_property):
            function = function.func
        elif isinstance(function, property):
            function = function.fget
        elif (function := state(function).get("__wrapped__")) is None:
            return


def state(thing: Any) -> dict[str, Any]:
    """Its own attributes, by the names that its code gives them."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(thing, "__dict__"))
    for kind in type(thing).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if inspect.ismemberdescriptor(slot) and name != "__pydantic_fields_set__":
                with contextlib.suppress(AttributeError):
                    value = slot.__get__(thing)
                    found.update(value or {} if name.startswith("__pydantic") else {name: value})
    return {_MANGLED.sub("", str(name)): value for name, value in found.items()}


def member(thing: Any, key: str) -> Any:
    if isinstance(thing, dict):
        return dict.get(thing, key, MISSING)
    found = inspect.getattr_static(thing, key, MISSING)
    if isinstance(found, FunctionType | classmethod | staticmethod):
        return getattr(thing, key)
    return state(thing).get(key, found)


def cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is assigned later
        return MISSING


def defaults(function: FunctionType) -> dict[str, Any]:
    code, given = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(given) : code.co_argcount]
    return {**dict(zip(names, given, strict=False)), **(function.__kwdefaults__ or {})}
