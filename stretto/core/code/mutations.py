"""Finds the counters, logs and caches that functions change."""

import functools
from collections.abc import Mapping, MutableMapping, MutableSequence, MutableSet, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from stretto.core.code.objects import MISSING, cells, content, defaults, layers, member, variable
from stretto.core.code.ownership import Project
from stretto.core.code.summaries import Chain, summary_of

Place = tuple[int, Any]
"""The id of an object, and one of its attributes or keys, or `...` for all of its content."""

COLLECTIONS = (MutableSequence, MutableMapping, MutableSet)


class Mutations:
    def __init__(self, project: Project) -> None:
        self.places: set[Place] = set()
        self._project = project

    def of_call(
        self, callee: Any, given: Sequence[Any] = (), named: Any = (), depth: int = 0
    ) -> None:
        """Notes what a call with these arguments would change."""
        for layer in layers(callee):
            if isinstance(layer, MethodType):
                given = [layer.__self__, *given]
            elif isinstance(layer, functools.partial):
                given, named = [*layer.args, *given], dict(layer.keywords, **dict(named))
        if isinstance(layer, FunctionType) and self._project.has(layer):
            by_place = dict(zip(layer.__code__.co_varnames, given, strict=False))
            self.of(layer, by_place | dict(named), depth)

    def of(self, function: FunctionType, given: Mapping[str, Any], depth: int = 0) -> None:
        summary, given = summary_of(function), {**defaults(function), **given}
        for chain in summary.changed:
            if place := self._find(function, chain, given)[0]:
                self.places.add(place)
        for called, at, argument in summary.passes if depth < 4 else ():
            value = self._find(function, summary.through(argument)[-1], given)[1]
            if isinstance(value, COLLECTIONS) or self._project.has(type(value)):
                callee = self._find(function, called, given)[1]
                by_place = [*[None] * at, value] if isinstance(at, int) else []
                self.of_call(callee, by_place, {} if by_place else {at: value}, depth + 1)

    def _find(self, function: Any, chain: Chain, given: Mapping[str, Any]) -> tuple[Any, Any]:
        """The place that the chain names, as far as that can be told, and what is there."""
        summary, home, (name, *path) = summary_of(function), function.__globals__, chain
        place: Place | None = None
        if how := summary.imports.get(name):
            value, path = self._project.imported(home, *how), [*filter(None, how[2:]), *path]
        elif name in summary.locals or not name:
            value = given.get(name, MISSING)
        elif cell := cells(function).get(name):
            place, value = (id(cell), name), content(cell)
        else:
            place, value = (id(home), name), variable(home, name)
        for key in path:
            if value is MISSING or value is None or key is ...:
                return (id(value), ...) if isinstance(value, COLLECTIONS) else None, MISSING
            value = vars(value) if isinstance(value, ModuleType) else value
            place, value = (id(value), key), member(value, key)
        return place, value
