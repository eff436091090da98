"""A markdown file as its front matter and its body."""

import re
from dataclasses import dataclass

from stretto.project.sources import Place, check_size
from stretto.project.yaml_tree import Table, read_yaml

_OPENING = re.compile(r"\s*-{3,}[ \t]*\n")
_CLOSING = re.compile(r"^(?:-{3,}|\.{3})[ \t]*$", re.MULTILINE)
_LAYOUT = re.compile(r"^[ \xa0-]*(?:[\w-]+:[ \xa0]*)?", re.MULTILINE)
"""Where text that was copied from a web page has no-break spaces that YAML would misread."""
_FIELD = r"(?:name|description|model|tools|stages):"
_UNOPENED = re.compile(
    rf"\A\s*(?:```\w*\n)?{_FIELD}|^[ \t]*[-\u2013\u2014+]+[ \t]*\n{_FIELD}", re.M
)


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
    front = "\n" * before + text[opening.end() : closing.start()]
    fields = read_yaml(_LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), front), place)
    return Document(place, fields, text[closing.end() :].strip())
