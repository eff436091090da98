"""One map of a file, checked against the fields that the plans' own models declare."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from stretto.core.data.errors import suggest
from stretto.project.sources import Place
from stretto.project.yaml_tree import QUOTE_IT, Text, as_json, is_null

_FREE_FORM = ("output", "options", "budget", "compact")
_ITEM = re.compile(r"(?:\([^()]*+\)|[^,])++")
_ADVICE = {
    "budget": "Give USD as a bare number, or {usd: 2, tokens: 50000}.",
    "cache": "Give true, false or always.",
    "compact": "Give true, false, or {at: 50000, model: openai:gpt-6-luna}.",
    "timeout": "Give seconds as a bare number.",
    "stagger": "Give seconds as a bare number.",
    "prompt": QUOTE_IT,
}


def names_in(model: type[BaseModel], *without: str) -> list[str]:
    return [name for name in model.model_fields if name not in ("kind", *without)]


class Fields:
    """A field that is left empty counts as not given."""

    def __init__(self, table: Mapping[str, Any], place: Place) -> None:
        self.table = dict(table)
        self.place = place

    def allow(self, known: Collection[str]) -> None:
        for key in (key for key in self.table if key not in known):
            raise self.place.at(key).which(f'has the unknown field "{key}".{suggest(key, known)}')

    def get(self, name: str) -> Any:
        value = self.table.get(name)
        return None if is_null(value) else value

    def need(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise self.place.which(f"has no `{name}`. Add it.")
        return value

    def split(self, names: Iterable[str]) -> Fields:
        """Takes these fields out, as a map of their own."""
        return Fields({n: self.table.pop(n) for n in names if n in self.table}, self.place)

    def listed(self, name: str) -> list[Any]:
        """A list, which may also be written `a` or `a, b`."""
        value = self.get(name)
        if isinstance(value, Text):
            return [value.part(word.strip()) for word in _ITEM.findall(value) if word.strip()]
        if isinstance(value, dict):
            raise self.place.at(value).error(f'`{name}` must be a list. Start each item with "- ".')
        return [item for item in value or () if item != ""]

    def mapped(self, name: str) -> dict[str, Any]:
        value = self.need(name)
        if not isinstance(value, dict) or not value:
            raise self.place.at(value).error(f"`{name}` must be lines of `name: step`.")
        return value

    def text(self, name: str) -> str | None:
        value = self.get(name)
        if isinstance(value, dict | list):
            raise self.place.at(value).error(f"`{name}` must be text. {QUOTE_IT}")
        return None if value is None else str(value)

    def values(self, model: type[BaseModel], names: Iterable[str]) -> dict[str, Any]:
        """Those of these fields that are given, each as the type that `model` declares."""
        return {name: self._typed(model, name) for name in names if self.get(name) is not None}

    def _typed(self, model: type[BaseModel], name: str) -> Any:
        value = self.table[name]
        if getattr(model.model_fields[name].annotation, "__origin__", None) is list:
            value = self.listed(name)
        try:
            return _adapter(model, name).validate_python(
                as_json(value) if name in _FREE_FORM else value
            )
        except ValidationError as error:
            fault = error.errors()[0]
            path = ".".join(map(str, [name, *fault["loc"]]))
            raise self.place.at(self.table[name]).error(
                f"`{path}` can't be {_shown(fault['input'])}: {fault['msg']}. "
                f"{_ADVICE.get(name, '')}".rstrip()
            ) from None


@functools.cache
def _adapter(model: type[BaseModel], name: str) -> TypeAdapter[Any]:
    field: Any = model.model_fields[name]
    kind: Any = Annotated[field.annotation, None, *field.metadata]
    return TypeAdapter(kind)


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a map" if isinstance(value, dict) else "a list"
    return repr(value)[:60]
