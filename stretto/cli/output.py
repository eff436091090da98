"""What a command writes: its output to stdout, and everything else to stderr."""

import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any, TextIO

# Control characters but tab and newline, those that reorder a line, and halves of a pair.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_reserved: TextIO | None = None
_question_open = False


def printable(text: str) -> str:
    """The text with whatever could steer a terminal written as an escape.

    Rich reads markup in a bare string, so give it `rich.text.Text(printable(text))`.
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def command(*words: object) -> str:
    """A `stretto` command that is safe to paste into a shell."""
    return shlex.join(["stretto", *map(str, words)])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def dollars(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    return "<$0.0001" if 0 < cost < 0.00005 else f"${cost:,.4f}"


def stdout() -> TextIO:
    """The real standard output, also after `reserve_stdout`."""
    return _reserved or sys.stdout


def reserve_stdout() -> None:
    """From now on only `emit` reaches stdout. What steps and their programs print is stderr."""
    global _reserved
    if _reserved is None:
        sys.stdout.flush()
        _reserved = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
        os.dup2(2, 1)
        sys.stdout = sys.stderr


def emit(text: str) -> None:
    """Write output that ends in a newline: exactly to a pipe or file, `printable` to a terminal."""
    stream = stdout()
    text = text if text.endswith("\n") else f"{text}\n"
    if stream.isatty():
        stream.buffer.write(printable(text).encode(stream.encoding, "backslashreplace"))
    else:
        stream.buffer.write(text.encode("utf-8", "backslashreplace"))
    stream.flush()


def emit_json(value: Any) -> None:
    """One line. Models, dataclasses and dates may be part of `value`."""
    text = json.dumps(value, ensure_ascii=False, default=_plain)
    emit(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def emit_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns, one line a row. Nothing is cut off, so ids can be copied."""
    from rich.cells import cell_len, set_cell_size

    lines = [[printable(cell).replace("\n", r"\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    emit(
        "\n".join(
            "  ".join(map(set_cell_size, line, widths, strict=True)).rstrip() for line in lines
        )
    )


def note(text: str) -> None:
    """Tell the user something. If nobody reads stderr any more, the command still goes on."""
    end_question()
    _tell(f"{printable(text)}\n")


def put_question(text: str) -> None:
    """Leaves the line open for the answer, until `end_question` or the next `note`."""
    global _question_open
    _question_open = True
    _tell(printable(text))


def end_question(*, entered: bool = False) -> None:
    """`entered` says that the user's Enter has ended the line already."""
    global _question_open
    was_open, _question_open = _question_open, False
    if was_open and not entered:
        _tell("\n")


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)


def _plain(value: object) -> Any:
    from stretto.core.data.values import to_json

    return to_json(value)
