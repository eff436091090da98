"""The registry of what a plan can only name: functions, flows, output types and skill folders.

A name is `label@fingerprint`. Nothing is ever imported by name.
"""

import ast
import contextlib
import functools
import inspect
import json
import sys
import textwrap
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import pydantic_core

from stretto.core.data import Json, digest
from stretto.core.errors import StepError


@dataclass(eq=False)
class Code:
    """Stays registered as long as the step that owns it is alive."""

    name: str
    target: Any
    transient: bool


_registry: WeakValueDictionary[str, Code] = WeakValueDictionary()
_lock = threading.Lock()
# A workflow may be evicted, and its steps collected, before their activities start.
_made_in_workflows: deque[Code] = deque(maxlen=10_000)
_imported_again: WeakKeyDictionary[ModuleType, Counter[str]] = WeakKeyDictionary()


def register(label: str, fingerprint: str, target: Any) -> Code:
    """Twins, such as two closures over different clients, are told apart by `#2`, `#3`…"""
    workflow = sys.modules.get("temporalio.workflow")
    transient = bool(workflow and (workflow.in_workflow() or workflow.unsafe.in_sandbox()))
    name = stem = f"{label}@{fingerprint}"
    with _lock:
        if workflow and workflow.unsafe.in_sandbox() and not workflow.in_workflow():
            # Temporal's sandbox, known by its own `__main__`, is importing a module again.
            # Twins come in the same order as they did outside it.
            seen = _imported_again.setdefault(sys.modules["__main__"], Counter())
            seen[stem] += 1
            if twin := _registry.get(f"{stem}#{seen[stem]}"):
                return twin
        twins = 1
        while (taken := _registry.get(name)) is not None:
            if taken.target is target or transient:
                return taken
            twins += 1
            name = f"{stem}#{twins}"
        code = _registry[name] = Code(name, target, transient)
    if transient:
        _made_in_workflows.append(code)
    return code


def version_of(name: str) -> str:
    """The name without its twin number: the same in every process that has this source."""
    label, _, rest = name.rpartition("@")
    return f"{label}@{rest.partition('#')[0]}"


def find(name: str) -> Any:
    """The registered thing. A run that outlives a deployment gets today's version of it."""
    if code := _registry.get(name) or _registry.get(version_of(name)):
        return code.target
    label = name.rpartition("@")[0]
    with _lock:
        today = [
            code
            for code in _registry.values()
            if not code.transient and code.name.rpartition("@")[0] == label
        ]
    if len(today) == 1:
        return today[0].target
    raise StepError(
        f'"{label}" is not defined on this worker. Define it at the top level of a module '
        "that every worker loads, then resume.",
        "config",
    )


def fingerprint(function: Callable[..., Any], version: str | None = None) -> str:
    """Changes with the source, with JSON values that the function captured, and with `version`."""
    bound: list[Any] = []
    while isinstance(function, functools.partial):
        bound += [*function.args, *sorted(function.keywords.items())]
        function = function.func
    plain = inspect.unwrap(function)
    code = getattr(plain, "__code__", None) or getattr(type(plain).__call__, "__code__", None)
    for cell in getattr(plain, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # a variable that is assigned later
            bound.append(cell.cell_contents)
    bound += getattr(plain, "__defaults__", None) or ()
    bound += (getattr(plain, "__kwdefaults__", None) or {}).items()
    source = _source(code) if code else getattr(plain, "__qualname__", "")
    return digest(source, [_captured(value) for value in bound], version)[:12]


def _source(code: CodeType) -> Json:
    """Without comments, layout and decorators, so that a new timeout doesn't redo paid work."""
    try:
        text = textwrap.dedent(inspect.getsource(code))
    except OSError:  # typed at a prompt
        return _compiled(code)
    if code.co_name == "<lambda>":  # its line may hold other lambdas
        return [text.strip(), _compiled(code)[1:]]
    try:
        definition = ast.parse(text).body[0]
    except SyntaxError:  # a string in it is indented less than the function
        return text
    if isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        definition.decorator_list = []
    return ast.unparse(definition)


def _compiled(code: CodeType) -> list[Json]:
    constants = [
        _compiled(c)[1:] if isinstance(c, CodeType) else _captured(c) for c in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]


def _captured(value: Any) -> Json:
    if isinstance(value, set | frozenset):
        return sorted(map(str, map(_captured, value)))
    if inspect.isfunction(value):
        return _source(value.__code__)
    if hasattr(value, "__pydantic_serializer__") and not isinstance(value, type):
        with contextlib.suppress(ValueError):
            value = pydantic_core.to_jsonable_python(value)
    try:
        return json.dumps(value, sort_keys=True)
    except (TypeError, ValueError):
        return None
