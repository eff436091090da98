"""What a JSON value was in Python. It travels beside the value, as a tree of the same shape.

`is` names the class, and `by` the `Annotated` validators that the value and its parts have passed.
`in` has the origins of parts, by key or index; `all` the one that every part has; `root` that of a
`RootModel`'s content. `as` gives the keys of aliased fields, `more` tells of state outside the
fields, `unset` lists the fields that were left at their defaults, and `blank` marks a model's
empty answer.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from stretto.core.data.plain import Json, digest

Origin = dict[str, Any] | None
"""None for plain data."""

NOT_FINITE, UNSET = "float", "unset"


def _class_name(kind: Any) -> str:
    """The same on a worker that imports the module as in a script or a project that runs it."""
    module = re.sub(r"^stretto_project_\w+\.", "", kind.__module__ or "")
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", "")).stem
    return f"{module}.{kind.__qualname__.partition('[')[0]}"


class_name: Callable[[Any], str] = functools.lru_cache(maxsize=4096)(_class_name)


def names_class(name: str | None, kind: type) -> bool:
    """A module may also be imported with the packages above it, or without."""
    given, own = f".{name}", f".{class_name(kind)}"
    return given.endswith(own) or own.endswith(given)


def part_of(origin: Origin, key: str | int) -> Origin:
    if not origin:
        return None
    part = origin.get("all") or origin.get("in", {}).get(str(key))
    return passed(part or part_of(origin.get("root"), key), origin.get("by", ()))


def passed(origin: Origin, validators: Iterable[str]) -> Origin:
    if not validators:
        return origin
    return {**(origin or {}), "by": sorted({*validators, *(origin or {}).get("by", ())})}


def joined(parts: Iterable[tuple[str | int, Origin]], size: int) -> Origin:
    """The origin of a list or dict of `size` parts."""
    known = {str(key): part for key, part in parts if part}
    if not known:
        return None
    first = next(iter(known.values()))
    alike = len(known) == size > 1 and all(part == first for part in known.values())
    return {"all": first} if alike else {"in": known}


def names_in(origin: Origin) -> set[str]:
    """Its classes, and `UNSET` if any part has that."""
    if not origin:
        return set()
    inner = map(names_in, [origin.get("all"), origin.get("root"), *origin.get("in", {}).values()])
    return ({origin["is"]} if "is" in origin else set()).union(origin.keys() & {UNSET}, *inner)


def field_key(data: Json, origin: Origin, name: str) -> str:
    """The key under which a field stands, which may be its alias."""
    if not isinstance(data, dict) or name in data:
        return name
    camel = re.sub(r"_(\w)", lambda found: found[1].upper(), name)  # plain data names no aliases
    return (origin or {}).get("as", {}).get(name) or (camel if camel in data else name)


class Handed:
    """What a function or flow was given. A part that it hands on unchanged keeps its origin."""

    def __init__(self, data: Json, origin: Origin) -> None:
        self._given: list[tuple[Json, Origin]] = []
        self._origins: dict[str, Origin] = {}
        self.validators: set[str] = set()
        self.add(data, origin)

    def add(self, data: Json, origin: Origin) -> None:
        if origin:
            self._given.append((data, origin))
            self.validators.update(origin.get("by", ()))

    def recognise(self, data: Json, origin: Origin) -> Origin:
        if origin and "is" in origin:
            return origin
        while self._given:
            given, known = self._given.pop()
            if known and ("by" in known or ("is" in known and isinstance(given, dict))):
                self._origins[digest(given)] = known
            for key, part in parts_of(given):
                self.add(part, part_of(known, key))
        if not self._origins:
            return origin
        inner = [(key, self.recognise(part, part_of(origin, key))) for key, part in parts_of(data)]
        return self._origins.get(digest(data)) or joined(inner, len(inner)) or origin


def parts_of(data: Json) -> Iterator[tuple[str | int, Json]]:
    if isinstance(data, dict | list):
        yield from data.items() if isinstance(data, dict) else enumerate(data)
