"""All that could change a function's answer, by name, and whether it plainly can't act."""

import annotationlib
import builtins
import contextlib
import dataclasses
import datetime
import hashlib
import inspect
import json
import numbers
import os
import re
import string
import sys
import typing
from collections import deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from string import templatelib
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from stretto.core.code import purity
from stretto.core.code.mutations import COLLECTIONS, Mutations, Place
from stretto.core.code.objects import MISSING, cells, content, defaults, layers, state, variable
from stretto.core.code.origins import PLACES, Origin, is_volatile, origin_of, results, words
from stretto.core.code.ownership import Project
from stretto.core.code.signatures import Signature
from stretto.core.code.sources import Namespace, source_of
from stretto.core.code.summaries import MUTATORS, Summary, summary_of
from stretto.core.data.secrets import HIDDEN, without_credentials

OWN_CODE = "its code"

_PRINTED = (
    numbers.Number,
    Decimal,
    UUID,
    bytes,
    range,
    slice,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    datetime.tzinfo,
)
_NOTHING = {id(MISSING), id(dataclasses.MISSING), id(...)}
_MAKING = {"__init__", "__new__", "__post_init__", "model_post_init"}
_BY_NAME = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller"}
_TEMPLATES = {*_BY_NAME, "format", "format_map", "render"}
_CALLED_BACK = {"read", "write", "keys", "items", "model_post_init", "_missing_"}
_PLAIN_BASES = ("builtins", "abc", "enum", "typing", "pydantic.main")
_FIELDS = (
    "model_config",
    "__pydantic_fields__",
    "__private_attributes__",
    "__dataclass_fields__",
    "_field_defaults",
    "_member_map_",
)
_HELD = {
    "FieldInfo": "annotation default default_factory metadata validation_alias "
    "serialization_alias exclude discriminator",
    "Field": "default default_factory",
    "ModelPrivateAttr": "default default_factory",
    "property": "fget fset",
    "cached_property": "func",
    "partialmethod": "func args keywords",
    "Interpolation": "value expression conversion format_spec",
    "sentinel": "__name__",
    "TypeAdapter": "_type",
    "TypeAliasType": "__value__",
    "NewType": "__supertype__",
    "TypeVar": "__bound__",
}
"""The attributes in which libraries' objects keep what the project gave them."""


@dataclasses.dataclass(frozen=True)
class Dependencies:
    parts: dict[str, str]
    """A short digest for each name, nearest first."""
    read_only: bool


def dependencies(function: Any, version: str | None = None) -> Dependencies:
    """Of a callable, a `Signature` or a type, with today's values. It may import project code."""
    takes = None
    if isinstance(function, Signature):
        function, takes, version = function.function, function.untyped, version or function.version
    *outer, inner = layers(function)
    walk = _Walk(Project(inner))
    # What is found late, such as that a list is a log, changes what counted earlier.
    while not (found := walk.start(outer, inner, version, takes)):
        pass
    return found


class _Walk:
    def __init__(self, project: Project) -> None:
        self._project, self._mutations = project, Mutations(project)
        self._named: set[str] = set()
        self._called: set[str] = set()
        """Named outside constructors, whose changes to an object are its settings."""
        self._large: dict[int, str] = {}

    def start(self, outer: Any, inner: Any, version: Any, takes: Any) -> Dependencies | None:
        self._queue: deque[tuple[str, Callable[[], Any]]] = deque()
        self._seen: dict[Any, Any] = {}
        self._counted: set[Place] = set()
        self._unnamed, self._uncalled = set[str](), set[str]()
        self._methods, self._harmless = set[str](), set(purity.METHODS)
        self._acts = self._mutates = self._has_state = self._incomplete = self._moves = False
        self._within: list[int] = []
        self._described: dict[int, tuple[Any, Any]] = {}
        self._home: Namespace = {}
        is_ours = isinstance(inner, FunctionType) and self._project.has(inner)
        own = self._function(inner, apart=True) if is_ours else self._value(inner)
        parts = {OWN_CODE: _digest([own, version])}
        self._within.append(id(inner))  # so that an edit to it is not also one to its wrappers
        for layer in outer[:1]:
            name = "self" if isinstance(layer, MethodType) else "its decorators and arguments"
            self._queue.appendleft((name, partial(self._value, layer)))
        self._value(takes)
        while self._queue:
            stem, describe = self._queue.popleft()
            name, number = stem, 1
            while name in parts:
                name = f"{stem}#{(number := number + 1)}"
            if (found := describe()) is not None:
                parts[name] = _digest(found)
        if self._counted & self._mutations.places:
            self._named, self._called = set(), set()  # some came from the content of a cache
            return None
        if self._unnamed & self._named or self._uncalled & self._called:
            return None
        self._acts |= bool(self._mutations.places or self._methods - self._harmless)
        self._acts |= "deps" in self._named or (self._mutates and self._has_state)
        return Dependencies(parts, not self._acts)

    def _part(self, name: str, key: Any, describe: Callable[[], Any]) -> None:
        if key not in self._seen:
            self._seen[key] = describe  # keeps alive what the key's id names
            self._queue.append((name, describe))

    def _function(self, function: FunctionType, apart: bool = False, making: bool = False) -> Any:
        """With `apart`, each thing that it carries is a part with a name of its own."""
        summary, home, closure = summary_of(function), function.__globals__, cells(function)
        self._mutations.of(function, {})
        self._reach(summary, home, closure, making)
        carried = {n: partial(self._slot, id(c), n, content(c)) for n, c in closure.items()}
        carried |= {n: partial(self._value, each, n) for n, each in defaults(function).items()}
        for name in list(carried) if apart else ():
            self._part(name, (id(function), name), carried.pop(name))
        for name, each in vars(function).items():
            if name[0] != "_":
                carried[name] = partial(self._slot, id(function), name, each)
        found = [describe() for describe in carried.values()]
        return ["\0".join(summary.tokens), self._hints(function, home), found]

    def _hints(self, thing: Any, home: Namespace) -> Any:
        """With its docstring, if the code reads docstrings."""
        found = [thing.__doc__ if self._is_named("__doc__", "model_json_schema") else None]
        hints = annotationlib.get_annotations(thing, format=annotationlib.Format.FORWARDREF)
        return [*found, *((name, self._hint(hint, home)) for name, hint in hints.items())]

    def _hint(self, hint: Any, home: Namespace) -> Any:
        for _ in range(2):  # quoted, in a module that postpones its annotations
            with contextlib.suppress(Exception):
                hint = eval(hint, home) if isinstance(hint, str) else hint
        self._home = home
        return self._value(hint)

    def _reach(self, summary: Summary, home: Namespace, closure: Any, making: bool) -> None:
        self._named |= summary.attributes
        self._called |= set() if making else summary.attributes
        self._methods |= summary.methods
        self._acts |= not summary.exact
        self._mutates |= any(not making or len(c) > 2 or ... in c for c in summary.changed)
        for loaded in summary.loads:
            for name, module in self._project.loaded(home, loaded):
                self._follow(module, [], name)
        for name, *path in summary.reads:
            if how := summary.imports.get(name):
                module = self._project.imported(home, *how)
                self._follow(module, [*filter(None, how[2:]), *path], "" if how[2] else name)
            elif name in closure:
                if isinstance(module := content(closure[name]), ModuleType):
                    self._follow(module, path, name)
            elif name in summary.locals or name in ("__file__", "__name__", "__package__"):
                continue
            elif isinstance(module := variable(home, name), ModuleType):
                self._follow(module, path, name)
            elif name in home or not hasattr(builtins, name):
                self._part(name, (id(home), name), partial(self._variable, home, name))
            else:
                self._named.add(name)
                self._acts |= name not in purity.BUILTINS

    def _follow(self, module: Any, path: list[str], label: str) -> None:
        """`rates.tax.rate` reaches one variable of a module, and `rates` alone all of them."""
        self._harmless.update(path[:1])
        if not self._project.has(module):
            self._acts |= not (module and purity.is_pure_name(".".join([module.__name__, *path])))
            self._harmless.update(path)
            return
        home = vars(module)
        for name in path[:1] or [name for name in home if name[:2] != "__"]:
            longer = f"{label}.{name}".lstrip(".")
            if not isinstance(inner := variable(home, name), ModuleType):
                self._part(longer, (id(home), name), partial(self._variable, home, name))
            elif path:
                self._follow(inner, path[1:], longer)

    def _variable(self, home: Namespace, name: str) -> Any:
        """By its value. Where that is hidden, or differs in each process, by what made it."""
        value = variable(home, name)
        is_code = isinstance(value, type | FunctionType) and value.__name__ == name
        plain = is_code or source_of(home).spells_out(name, value)
        plain &= (id(home), name) not in self._mutations.places
        origin = None if plain else origin_of(home, name, self._project)
        used = words(origin, self._project)
        self._incomplete, self._moves = is_volatile(used), bool(used & PLACES)
        found = None if self._incomplete else self._slot(id(home), name, value)
        self._moves = False
        if "set" in used and "sorted" not in used and not isinstance(value, set | frozenset):
            found, self._incomplete = sorted(ascii(found)), True  # its order is chance
        if origin and self._incomplete:
            self._reach(origin.summary, origin.home, {}, making=True)
            return [found, origin.summary.tokens]
        return None if found == name and is_code and self._project.has(value) else found

    def _slot(self, holder: int, name: Any, value: Any) -> Any:
        if not self._counts((holder, name)):
            return None
        return self._value(value, name if isinstance(name, str) else "")

    def _counts(self, place: Place) -> bool:
        if place in self._mutations.places:
            self._incomplete = True
            return False
        self._counted.add(place)
        return True

    def _value(self, value: Any, name: str = "") -> Any:
        """None for what is no data, such as a client."""
        kind = type(value)
        if value is None or (kind is str and not value):  # perhaps a key that is not set yet
            return HIDDEN if name and without_credentials(name, "a1" * 16) == HIDDEN else [value]
        if kind in (int, float, bool):
            return hex(value) if kind is int else value
        if kind is str or isinstance(value, PurePath):
            self._acts |= kind is not str
            text = str(value).replace(self._project.folder, "") if self._moves else str(value)
            return without_credentials(name, text)
        if isinstance(value, type):
            return self._type(value)
        if id(value) in self._within or len(self._within) > 40:
            return "..."
        if id(value) in self._described:  # or a web of objects would take exponential time
            return (found := self._described[id(value)][1]) and _digest(found)
        self._within.append(id(value))
        try:
            found = self._object(value, name)
        except Exception:  # a proxy, say, that can't be looked at outside a request
            found, self._acts = None, True
        self._within.pop()
        if not isinstance(value, tuple | frozenset):  # Python shares equal ones as it likes
            self._described[id(value)] = value, found
        return found

    def _object(self, value: Any, name: str) -> Any:
        kind, found = type(value), None
        if kind is FunctionType and self._project.has(value):
            return self._function(value)
        if hasattr(kind, "_made_of"):
            return self._value(value._made_of())
        if isinstance(value, Signature):
            return self._value((value.function, value.version, value.untyped))
        if isinstance(value, MethodType):
            self._mutations.of_call(value)
            return self._value((value.__func__, value.__self__))
        if isinstance(value, partial):
            self._mutations.of_call(value)
            return self._value((value.func, *value.args, *value.keywords, value.keywords))
        if isinstance(value, Enum):
            return self._value((kind, value.name, value.value))
        if value is os.environ or (_is_client(kind) and not self._project.has(kind)):
            self._acts = True
            return None
        if isinstance(value, (*COLLECTIONS, tuple, frozenset, Mapping)):
            found = self._collection(value, name)
        elif isinstance(value, re.Pattern):
            found = [value.pattern, value.flags]
        elif isinstance(value, templatelib.Template):
            found = self._value(tuple(value))
        elif isinstance(value, (str, string.Template, *_PRINTED)):
            found = str(getattr(value, "template", value))
        whole = isinstance(value, BaseModel | SimpleNamespace) or dataclasses.is_dataclass(kind)
        if whole or self._project.has(kind):
            return [self._type(kind), found, self._attributes(value, whole)]
        return self._of_a_library(value) if found is None else found

    def _collection(self, value: Any, name: str) -> Any:
        self._has_state |= not isinstance(value, tuple | frozenset | frozendict)
        if isinstance(value, COLLECTIONS) and not self._counts((id(value), ...)):
            return []
        if len(value) > 1000:
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                known = self._large.get(id(value)) or _digest(json.dumps(value))
                return self._large.setdefault(id(value), known)
        if isinstance(value, Mapping):
            pairs = [(key, self._slot(id(value), key, each)) for key, each in list(value.items())]
            return [(self._value(key), each) for key, each in pairs if each is not None]
        if isinstance(value, set | frozenset):
            ordered = sorted(value, key=lambda each: str(getattr(each, "__qualname__", each)))
            return ["set", *sorted(ascii(self._value(each, name)) for each in ordered)]
        return [type(value).__name__, *(self._value(each, name) for each in list(value))]

    def _attributes(self, value: Any, whole: bool) -> Any:
        """Those that the code names, or of a record all that its own methods leave alone."""
        kind, project, found = type(value), self._project, []
        self._has_state, changing = True, set[str]()
        fields = getattr(kind, "__pydantic_fields__", getattr(kind, "__dataclass_fields__", {}))
        passing = {n for n, f in fields.items() if is_volatile(results(f.default_factory, project))}
        for name, member in (p for c in kind.__mro__ if project.has(c) for p in state(c).items()):
            *_, method = layers(member)
            if not (isinstance(method, FunctionType) and project.has(method)):
                continue
            if name in _MAKING:
                for chain, made in summary_of(method, True).assigned:
                    if is_volatile(words(Origin(made, method.__globals__), project)):
                        passing.update(chain[1:2])
                continue
            changing.update(key for chain in summary_of(method).changed for key in chain[1:2])
            passing.update([name] if isinstance(member, cached_property) else ())
            if name in self._called or name[:2] == "__":
                self._mutations.of_call(method, [kind if type(member) is classmethod else value])
            else:
                self._uncalled.add(name)
        for name, each in sorted(state(value).items()):
            if name in passing or (name[:1] == "_" and not project.has(kind)):
                self._incomplete = True
            elif (whole and name not in changing) or self._is_named(name, *_TEMPLATES):
                found.append((name, self._slot(id(value), name, each)))
        return [pair for pair in found if pair[1] is not None]

    def _is_named(self, *names: str) -> bool:
        if unnamed := self._named.isdisjoint(names):
            self._unnamed.update(names)
        return not unnamed

    def _of_a_library(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, ModuleType) or id(value) in _NOTHING:
            return None
        if origin := typing.get_origin(value):
            return self._value((origin, *typing.get_args(value)))
        if isinstance(value, typing.ForwardRef):
            return self._hint(value.__forward_arg__, self._home)
        self._acts |= not purity.is_pure(value)
        if held := _HELD.get(kind.__name__):
            return self._value(tuple(getattr(value, name, None) for name in held.split()))
        if wrapped := state(value).get("__wrapped__"):
            return self._value((wrapped, *state(value).get("registry", {}).values()))
        if inspect.isroutine(value):
            owner = getattr(value, "__self__", None)
            if isinstance(owner, COLLECTIONS) and value.__name__ in MUTATORS:
                self._mutations.places.add((id(owner), ...))
            inside = map(content, cells(value).values()) if isinstance(value, FunctionType) else ()
            return self._value(
                (getattr(value, "__name__", ""), owner, *filter(self._project.has, inside))
            )
        if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
            return self._value(value.tolist())
        self._incomplete = True
        if kind.__module__ in ("typing", "operator"):
            return repr(value)
        return [*map(self._value, filter(self._project.has, state(value).values()))] or None

    def _type(self, kind: type) -> Any:
        if (generic := getattr(kind, "__pydantic_generic_metadata__", None)) and generic["origin"]:
            return self._value((generic["origin"], *generic["args"]))
        if self._project.has(kind):
            self._part(kind.__name__, id(kind), partial(self._class, kind))
        else:
            self._acts |= not purity.is_pure(kind)
        return kind.__name__

    def _class(self, kind: type) -> Any:
        """Its fields and validators, and of its other members those that the code names."""
        own, has, home = state(kind), self._project.has, state(sys.modules.get(kind.__module__))
        fields = {name: self._value(own.pop(name)) for name in _FIELDS if name in own}
        groups = state(own.get("__pydantic_decorators__")).values()
        checks = {name: state(each.info) for group in groups for name, each in group.items()}
        called_back = not all(has(each) or each.__module__ in _PLAIN_BASES for each in kind.__mro__)
        for name, member in own.items():
            if any(isinstance(each, FunctionType) and has(each) for each in layers(member)):
                always = called_back or name[-2:] == "__" or name in {*_CALLED_BACK, *checks}
                counts = always or self._is_named(
                    name, *(_BY_NAME if callable(member) else _TEMPLATES)
                )
            else:
                is_data = name[-1] != "_" and not inspect.isdatadescriptor(member)
                is_data &= not isinstance(member, Enum) and not name.startswith("_abc")
                counts = is_data and self._is_named(name, *_TEMPLATES)
            if counts:
                self._harmless.add(name)
                describe = partial(self._member, kind, name, member, checks.get(name))
                self._part(f"{kind.__name__}.{name}", (id(kind), name), describe)
        return [self._value((type(kind), *kind.__bases__)), self._hints(kind, home), fields]

    def _member(self, kind: type, name: str, member: Any, check: Any) -> Any:
        if isinstance(member, classmethod | staticmethod):
            self._mutations.of_call(member, [kind] if isinstance(member, classmethod) else [])
            member = member.__func__
        if name in _MAKING and isinstance(member, FunctionType) and self._project.has(member):
            return self._function(member, making=True)
        return [self._slot(id(kind), name, member), self._value(check)]


def _is_client(kind: type) -> bool:
    closes = any(hasattr(kind, name) for name in ("close", "aclose", "addHandler"))
    return closes or kind.__name__.endswith("Client")


def _digest(described: Any) -> str:
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:8]
