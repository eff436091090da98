"""Results as CSV, in which no cell becomes a formula."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import IO

from stretto.core.data.plain import Json, as_text

# Where the list separator is a semicolon, a spreadsheet also starts cells inside our quotes.
_FORMULA = re.compile(r'^(?=\s*[-=+@\uff1d])|(?<=[;\t\r\n])(?="*(?:=|[-+@](?=.{0,99}[(|!])\S))')


def write_csv(rows: Callable[[], Iterator[dict[str, Json]]], file: IO[bytes]) -> None:
    """An output that is an object gets a column for each of its fields."""
    names = {name: None for row in rows() for name in _outputs(row)} or {"output": None}
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # by that mark Excel knows UTF-8
    writer = csv.writer(text)
    writer.writerow(map(_cell, ["key", "status", *names, "error"]))
    for row in rows():
        outputs, error = _outputs(row), row["error"] and row["error"]["message"]
        writer.writerow(map(_cell, [row["key"], row["status"], *map(outputs.get, names), error]))
    text.detach()


def _outputs(row: dict[str, Json]) -> dict[str, Json]:
    if isinstance(output := row["output"], dict):
        return {f"output.{name}": field for name, field in output.items()}
    return {} if output is None else {"output": output}


def _cell(value: Json) -> str:
    text = "" if value is None else as_text(value)
    return text if isinstance(value, int | float) else _FORMULA.sub("'", text)
