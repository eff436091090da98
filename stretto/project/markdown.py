"""A markdown file as its front matter and its body."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from stretto.core.data.front_matter import Unclosed, split_front_matter
from stretto.project.sources import Place, Placed, check_size
from stretto.project.yaml_tree import Table, Text, read_yaml

_LAYOUT = re.compile(r"^[ \xa0-]*(?:[\w-]+:[ \xa0]*)?", re.MULTILINE)
"""Where text that was copied from a web page has no-break spaces that YAML would misread."""
_FIELD = r"(?:name|description|model|tools|stages):"
_UNOPENED = re.compile(
    rf"\A\s*(?:```\w*\n)?{_FIELD}|^[ \t]*[-\u2013\u2014+]+[ \t]*\n{_FIELD}", re.M
)
_DESCRIPTION = re.compile(
    r"^description:[ \t]++([^|>\n].*+"
    r"(?:(?:\n(?!(?!user:|assistant:)[a-z][\w-]*+:).*+)+(?<=</example>))?)",
    re.M,
)
"""Its line, and the lines of the examples that Claude Code's files have after it."""


@dataclass(frozen=True)
class Document:
    place: Place
    fields: Table
    body: str


def parse_markdown(text: str, place: Place) -> Document:
    check_size(len(text), place)
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if not text.strip():
        raise place.error("this is empty. Write the step, or remove the file.")
    try:
        front, body = split_front_matter(text)
    except Unclosed as unclosed:
        raise Place(place.file, unclosed.line).error(
            "the front matter is never closed. Put a line `---` after its last field."
        ) from None
    if front is None:
        if stray := _UNOPENED.search(text):
            raise Place(place.file, text.count("\n", 0, stray.end()) + 1).error(
                "this looks like front matter, but the file doesn't start with a line `---`. "
                "Put the fields at the very top, between two such lines."
            )
        return Document(place, Table(), body)
    front = _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), front)
    front = _DESCRIPTION.sub(lambda found: _quoted(found, place), front, count=1)
    return Document(place, read_yaml(front, place), body)


def _quoted(found: re.Match[str], place: Place) -> str:
    """People write a description as prose, in which YAML would take ": " and " #" for its own."""
    text = found[1].strip()
    with suppress(Placed):
        value, *others = read_yaml(found[0], place).values()
        cut = isinstance(value, Text) and value.plain and re.match(r" +#\S", text[len(value) :])
        if isinstance(value, Text) and not cut and not others:
            return found[0]
    if re.fullmatch(r"""\*[\w-]+|"(?:[^"\\]|\\.?)*+|'(?:[^']|'')*+""", text):
        return found[0]  # an alias, or quotes that go on
    prose = json.dumps(text.replace("\\n", "\n"), ensure_ascii=False)
    return f"description: {prose}" + "\n" * found[0].count("\n")
