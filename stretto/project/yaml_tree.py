"""YAML as a tree that knows its lines, and whose scalars are still the text that was typed.

The field that takes a scalar gives it its type, so `no` or `007` can be a name or a case.
"""

import re
from collections.abc import Iterator
from typing import Any

from stretto.core.data.plain import Json
from stretto.project.sources import Place

MAX_NESTING = 50
MAX_VALUES = 20_000
"""Counting an alias as all that it stands for."""

QUOTE_IT = 'Put text that starts with "{" or holds ": " in quotes, as in prompt: "{previous}".'

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_NUMBER = re.compile(r"[-+]?(\.[0-9]+|(0|[1-9][0-9]{0,99})(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?")


class Text(str):
    line: int
    plain: bool
    """Written without quotes."""

    def part(self, text: str) -> Text:
        """Text that was made from this one, and so has its line."""
        made = Text(text)
        made.line, made.plain = self.line, False
        return made


class Items(list[Any]):
    line: int


class Table(dict[str, Any]):
    line: int


def read_yaml(text: str, place: Place) -> Table:
    import yaml

    lines = text.split("\n")
    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        fields = _Reader(events, lines, place).document()
    except yaml.MarkedYAMLError as error:
        marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
        line, hint = _likely_cause(lines, marks)
        raise Place(place.file, line + 1).error(
            f"the front matter is not valid YAML: {error.problem}. {hint}"
        ) from None
    except yaml.YAMLError:
        raise place.error("the front matter holds a control character. Remove it.") from None
    if not isinstance(fields, Table):
        raise place.at(fields).error("the front matter must be lines of `field: value`.")
    return fields


def as_json(value: Any) -> Json:
    """For free-form fields: bare `true`, `false`, `null` and numbers, as YAML 1.2 has them."""
    match value:
        case dict():
            return {str(key): as_json(item) for key, item in value.items()}
        case list():
            return [as_json(item) for item in value]
        case Text(plain=True) if value.lower() in _WORDS:
            return _WORDS[value.lower()]
        case Text(plain=True) if _NUMBER.fullmatch(value):
            return int(value) if _WHOLE.fullmatch(value) else float(value)
    return str(value)


def is_null(value: Any) -> bool:
    return isinstance(value, Text) and as_json(value) is None


def _likely_cause(lines: list[str], marks: list[int]) -> tuple[int, str]:
    for number in marks:
        line = "".join(lines[number : number + 1])
        if re.match(r"[ -]*\t", line):
            return number, "Indent with spaces, not tabs."
        if re.search(r"prompt: +[^\s\"'|>]|^[ -]*\w+: +[^\s\"'{\[].*: ", line):
            return number, QUOTE_IT
    return marks[0], "Check the indentation, brackets and quotes on this line and those above it."


class _Reader:
    """Reads the parser's events, so that a limit stops it before the work is done."""

    def __init__(self, events: Iterator[Any], lines: list[str], place: Place) -> None:
        self._events, self._lines, self._file = events, lines, place.file
        self._anchors: dict[str, Any] = {}
        self._values = 0

    def document(self) -> Any:
        next(self._events)
        if _kind(next(self._events)) == "StreamEnd":
            return Table()
        root = self._value(next(self._events), 0)
        list(self._events)  # an error may follow the first value
        return root

    def _value(self, event: Any, depth: int) -> Any:
        place = Place(self._file, event.start_mark.line + 1)
        if _kind(event) == "Alias":
            if event.anchor not in self._anchors:
                raise place.error(f"*{event.anchor} has no complete &{event.anchor} above it.")
            self._count(self._anchors[event.anchor], depth, place)
            return self._anchors[event.anchor]
        if event.tag and not (_kind(event) == "Scalar" and event.tag.endswith(":str")):
            raise place.error("YAML tags are not read. Put text that starts with ! in quotes.")
        self._count(None, depth, place)
        value: Any
        if _kind(event) == "Scalar":
            value = Text(event.value)
            value.plain = not event.style and not event.tag
        elif _kind(event) == "SequenceStart":
            value = Items(self._value(item, depth + 1) for item in self._members())
        else:
            value = self._table(depth + 1, place)
        value.line = place.line
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _members(self) -> Iterator[Any]:
        while not _kind(event := next(self._events)).endswith("End"):
            yield event

    def _table(self, depth: int, place: Place) -> Table:
        table = Table()
        for event in self._members():
            key = self._value(event, depth)
            if not isinstance(key, Text):
                raise place.at(key).error(f"a key must be text. {QUOTE_IT}")
            if key in table:
                first = place.at(next(earlier for earlier in table if earlier == key))
                raise place.at(key).error(
                    f'"{key}" is given twice, here and on line {first.line}. Remove one, '
                    'or start a new item with "- ".'
                )
            table[key] = self._value(last := next(self._events), depth)
            if key in ("prompt", "instructions") and self._is_cut_short(last):
                raise place.at(key).error(f'" #" starts a comment. Put the {key} in quotes.')
        merged = table.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, Table):
                raise place.at(other).error("<< takes an alias of a map, as in <<: *defaults.")
            table.update({key: value for key, value in other.items() if key not in table})
        return table

    def _is_cut_short(self, event: Any) -> bool:
        if _kind(event) != "Scalar" or event.style:
            return False
        return bool(re.match(r" +#\S", self._lines[event.end_mark.line][event.end_mark.column :]))

    def _count(self, value: Any, depth: int, place: Place) -> None:
        self._values += 1
        if depth > MAX_NESTING:
            raise place.error(f"this is nested over {MAX_NESTING} deep. Give a part its own file.")
        if self._values > MAX_VALUES:
            raise place.error(
                f"the front matter has over {MAX_VALUES:,} values, counting what its aliases "
                "stand for. Give a part its own file."
            )
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._count(item, depth + 1, place)


def _kind(event: Any) -> str:
    return type(event).__name__.removesuffix("Event")
