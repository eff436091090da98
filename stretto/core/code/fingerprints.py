"""A function's name in the registry, as a short hash that is the same in every process.

Format 1 made its call keys from it, so its values must never change, nor its rule for credentials.
What a resume goes by is in `dependencies.py`.
"""

import ast
import contextlib
import dataclasses
import datetime
import functools
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import CodeType
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from stretto.core.code.objects import signature_of
from stretto.core.data.plain import Json, digest

_SCALARS = (datetime.date, datetime.time, datetime.timedelta, Decimal, Enum, PurePath, UUID, bytes)
_CREDENTIAL = re.compile(r"api_?key|secret|password|credential|headers|(^|_)token$", re.I)
"""Mending a key must not redo the calls that had finished."""
_MAX_DEPTH = 12


def fingerprint(function: Callable[..., Any], version: str | None = None) -> str:
    """Changes with the source, with plain data that the function carries, and with `version`."""
    return digest(*_Reader().function(function), version)[:12]


class _Reader:
    def __init__(self) -> None:
        self._within: list[int] = []

    def function(self, function: Any) -> list[Json]:
        bound: list[Any] = []
        while isinstance(function, functools.partial):
            bound += [*function.args, *sorted(function.keywords.items())]
            function = function.func
        if inspect.ismethod(function):
            bound.append(_settings(function.__self__))
        wrappers: list[object] = []
        plain = inspect.unwrap(function, stop=wrappers.append)
        code = getattr(plain, "__code__", None)
        if code is None and (code := getattr(type(plain).__call__, "__code__", None)):
            bound.append(_settings(plain))
        for cell in getattr(plain, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # a variable that is assigned later
                bound.append(cell.cell_contents)
        bound += getattr(plain, "__defaults__", None) or ()
        bound += (getattr(plain, "__kwdefaults__", None) or {}).items()
        name = getattr(plain, "__qualname__", "")
        source = _source(code, id(code), len(wrappers)) if code else name
        return [source, [self.value(each) for each in bound]]

    def value(self, value: Any) -> Json:
        """None for anything that isn't data, such as a client or a connection."""
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            return json.dumps(value, sort_keys=True)
        if id(value) in self._within or len(self._within) > _MAX_DEPTH:
            return None
        self._within.append(id(value))
        try:
            return self._parts(value)
        finally:
            self._within.pop()

    def _parts(self, value: Any) -> Json:
        if isinstance(value, _SCALARS):
            return str(value)
        if isinstance(value, re.Pattern):
            return [str(value.pattern), value.flags]
        if isinstance(value, set | frozenset):
            return sorted(str(self.value(each)) for each in value)
        if isinstance(value, list | tuple):
            return [self.value(each) for each in value]
        if isinstance(value, dict):
            return sorted(str(self.value(pair)) for pair in value.items())
        if inspect.isfunction(value) or inspect.ismethod(value) or type(value) is functools.partial:
            return self.function(value)
        if isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value)):
            return self.value(_settings(value))
        return None


def _settings(thing: Any) -> dict[str, Any]:
    """The attributes that it was made with, and so neither its counters nor its caches."""
    names: Iterable[str] = ()
    if isinstance(thing, BaseModel):
        names = type(thing).model_fields
    elif inspect.isfunction(initialise := type(thing).__init__):
        names = list(signature_of(initialise).parameters)[1:]
    return {
        name: inspect.getattr_static(thing, f"_{name}", None)
        if isinstance(inspect.getattr_static(thing, name, property()), property)
        else getattr(thing, name, None)
        for name in names
        if not _CREDENTIAL.search(name)
    }


# Cached, also because a flow defines its functions on every replay, and their file may change.
@functools.lru_cache(maxsize=4096)
def _source(code: CodeType, _identity: int, wrappers: int) -> Json:
    """Without comments, layout and `@step(...)`, so that a new timeout doesn't redo paid work."""
    try:
        if code.co_name == "<lambda>":
            found = lambda_in("".join(inspect.findsource(code)[0]), code)
            return ast.unparse(found) if found else compiled(code)
        text = textwrap.dedent(inspect.getsource(code))
    except OSError:  # typed at a prompt
        return compiled(code)
    try:
        definition = ast.parse(text).body[0]
    except SyntaxError:  # a string in it is indented less than the function
        return text
    if isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        definition.decorator_list = definition.decorator_list[-wrappers:] if wrappers else []
    return ast.unparse(definition)


def lambda_in(module: str, code: CodeType) -> ast.Lambda | None:
    """Its line holds other code too, and perhaps other lambdas."""
    spans = [
        ((line, column), (last, end))
        for line, last, column, end in code.co_positions()
        if line and last and column is not None and end
    ]
    around = [
        node
        for node in _lambdas(module)
        if node.lineno == code.co_firstlineno
        and all((node.lineno, node.col_offset) <= start for start, _ in spans)
        and all(end <= (node.end_lineno, node.end_col_offset) for _, end in spans)
    ]
    return around[-1] if spans and around else None


@functools.lru_cache(maxsize=8)
def _lambdas(module: str) -> list[ast.Lambda]:
    """Outer ones first."""
    try:
        return [node for node in ast.walk(ast.parse(module)) if isinstance(node, ast.Lambda)]
    except SyntaxError:
        return []


def compiled(code: CodeType) -> list[Json]:
    constants = [
        compiled(c) if isinstance(c, CodeType) else _Reader().value(c) for c in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]
