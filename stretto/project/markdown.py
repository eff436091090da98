"""A markdown file as its front matter and its body."""

import re
from dataclasses import dataclass

from stretto.project.sources import Place, check_size
from stretto.project.yaml_tree import Table, read_yaml

_OPENING = re.compile(r"\s*-{3,}[ \t]*\n")
_CLOSING = re.compile(r"^(?:-{3,}|\.{3})[ \t]*$", re.MULTILINE)
_FIELD = r"(?:name|description|model|tools|stages):"
_UNOPENED = re.compile(rf"\A\s*{_FIELD}|^[ \t]*(?:[-\u2013\u2014+]+|```\w*)[ \t]*\n{_FIELD}", re.M)


@dataclass(frozen=True)
class Document:
    place: Place
    fields: Table
    body: str


def parse_markdown(text: str, place: Place) -> Document:
    check_size(len(text), place)
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if not (opening := _OPENING.match(text)):
        if stray := _UNOPENED.search(text):
            raise Place(place.file, text.count("\n", 0, stray.end()) + 1).error(
                "this looks like front matter, but the file doesn't start with a line `---`. "
                "Put the fields at the very top, between two such lines."
            )
        return Document(place, Table(), text.strip())
    before = text.count("\n", 0, opening.end())
    if not (closing := _CLOSING.search(text, opening.end())):
        raise Place(place.file, before).error(
            "the front matter is never closed. Put a line `---` after its last field."
        )
    # Blank lines in front make the parser's line numbers those of the file.
    fields = read_yaml("\n" * before + text[opening.end() : closing.start()], place)
    return Document(place, fields, text[closing.end() :].strip())
