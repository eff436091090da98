"""Looks inside functions, objects and modules, running none of their code but lazy imports."""

import contextlib
import functools
import inspect
import re
import sys
from annotationlib import Format
from collections.abc import Iterator
from types import FunctionType, LazyImportType, MethodType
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
    found.pop("__annotate_func__", None)  # Python makes it of a class's hints
    return {_MANGLED.sub("", str(name)): value for name, value in found.items()}


def variable(home: dict[str, Any], name: str, default: Any = MISSING) -> Any:
    """What a module's code would get by this name, whether or not a lazy import has happened."""
    value = dict.get(home, name, default)
    with contextlib.suppress(Exception):  # the code that uses it will say so
        if type(value) is LazyImportType:
            return value.resolve()
        if name not in home and "__path__" in home:  # perhaps a lazy submodule
            return getattr(sys.modules[home["__name__"]], name)
    return value


def member(thing: Any, key: str) -> Any:
    if isinstance(thing, dict):
        return variable(thing, key)
    found = inspect.getattr_static(thing, key, MISSING)
    if isinstance(found, FunctionType | classmethod | staticmethod):
        return getattr(thing, key)
    return state(thing).get(key, found)


def signature_of(function: Any) -> inspect.Signature:
    """Also where a hint names what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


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
