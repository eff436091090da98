"""Where the front matter of a markdown file starts and ends."""

import re

_OPENING = re.compile(r"\s*-{3,}[^\S\n]*\n")
_CLOSING = re.compile(r"^(?:-{3,}|\.{3})[^\S\n]*$", re.MULTILINE)


class Unclosed(ValueError):
    """Front matter starts on this line, and nothing ends it."""

    def __init__(self, line: int) -> None:
        self.line = line


def split_front_matter(text: str) -> tuple[str | None, str]:
    """The front matter, if there is any, and the body. Raises `Unclosed`.

    Blank lines before the front matter make a parser's line numbers those of the file.
    """
    if not (opening := _OPENING.match(text)):
        return None, text.strip()
    line = text.count("\n", 0, opening.end())
    if not (closing := _CLOSING.search(text, opening.end())):
        raise Unclosed(line)
    return "\n" * line + text[opening.end() : closing.start()], text[closing.end() :].strip()
