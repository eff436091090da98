"""The rows of a CSV or JSON Lines file, each with its line number."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

import pydantic_core

from stretto.batch.columns import Columns
from stretto.batch.tables import table_rows
from stretto.core.data.errors import UsageError
from stretto.core.data.limits import parse_json
from stretto.core.data.plain import Json
from stretto.core.wire.shards import Names

MAX_FILE_BYTES = 2**30
MAX_ROW_LENGTH = 1_000_000

_NOT_UTF8 = re.compile("[\x00\udc80-\udcff]")


def read_rows(path: Path, key: str | None, columns: Columns) -> Iterator[tuple[int, Json, Json]]:
    """The line, the key's value and the row. Raises a `StepError` or a `UsageError`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over {MAX_FILE_BYTES // 2**30} GB. Split it.")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            lines, start = _lines(stream, path), []
            for line in lines:
                start.append(line)
                if line.strip():
                    break
            lines = chain(start, lines)
            named_so = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
            if named_so or "".join(start).lstrip().startswith('{"'):
                yield from _json_rows(lines, path, key)
            else:
                yield from table_rows(lines, path, key, columns, MAX_ROW_LENGTH)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}. Check the path.") from None


def _lines(stream: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_LENGTH + 2), ""), 1):
        if _NOT_UTF8.search(line):
            raise UsageError(
                f"{path}, line {number}: this is not UTF-8 text, or has a NUL in it. Save the "
                'file as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
            )
        if len(line) > MAX_ROW_LENGTH + 1:
            raise UsageError(
                f"{path}, line {number} has over {MAX_ROW_LENGTH:,} characters. "
                "Put each row on a line of its own, and long texts in files that the step reads."
            )
        yield line.removeprefix("\ufeff")  # files that were joined have one each


def _json_rows(
    lines: Iterator[str], path: Path, key: str | None
) -> Iterator[tuple[int, Json, Json]]:
    names, listed = Names("line"), False
    rows = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    for count, (number, line) in enumerate(rows, 1):
        place = f"{path}, line {number}"
        if line in ("[", "{") or line.endswith(","):
            raise UsageError(
                f"{place}: JSON Lines has one whole row on each line, with no comma after it. "
                "Convert a list with: jq -c '.[]'"
            )
        row = parse_json(line, place)
        if "\\u" in line:
            try:
                pydantic_core.to_json(row)
            except ValueError:
                raise UsageError(f"{place} has half of a \\u pair. Correct it.") from None
        listed = count == 1 and isinstance(row, list)
        yield number, None if key is None else names.field(row, key, number), row
    if listed:
        raise UsageError(f"{path} is one list. Put each row on a line of its own: jq -c '.[]'")
