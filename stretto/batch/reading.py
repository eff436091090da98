"""The rows of a file or a folder, each with its number there."""

import contextlib
import pickle
import re
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from stretto.batch.columns import Columns, bare
from stretto.batch.folders import file_row, files_of, is_many
from stretto.batch.sheets import parquet_rows, sheet_records
from stretto.batch.tables import csv_rows, sheet_rows
from stretto.core.data.errors import StepError, UsageError
from stretto.core.data.limits import parse_json
from stretto.core.data.plain import Json, whole_text
from stretto.core.wire.shards import MAX_ROWS, Names

MAX_FILE_BYTES = 2**30
MAX_LIST_BYTES = 100 * 2**20
MAX_ROW_LENGTH = 1_000_000

_NOT_UTF8 = re.compile("[\x00\udc80-\udcff]")


_SHEET = re.compile(r"(.*\.xls[xm])(?:#(.+))?", re.IGNORECASE)

Rows = Iterator[tuple[int, Json, Any]]


def read_rows(path: Path, key: str | None, columns: Columns) -> Rows:
    """The number, key and input of each row, once all are found to fit the step's type.

    A row has no key unless `key` names one, or it is a file. Raises `UsageError`.
    """
    try:
        rows, unit = _limited(_rows(path, key, columns), path), unit_of(path)
        for number, name, row in _seen(rows, columns) if columns.typed else rows:
            place = f"{path}, {unit} {number}" + f" ({name})" * (unit == "file")
            yield number, name, columns.read(row, place)
    except OSError as error:
        name = error.filename or path
        raise UsageError(f"can't read {name}: {error.strerror}. Check the path.") from None
    except StepError as error:
        raise UsageError(f"{path}, {error}") from None


def exists(path: Path) -> bool:
    return bool(files_of(path)) if is_many(path) else _file(path)[0].is_file()


def unit_of(path: Path) -> str:
    """What the numbers of its rows count."""
    units = {".json": "item", ".parquet": "row"}
    return "file" if is_many(path) else units.get(path.suffix.lower(), "line")


def _file(path: Path) -> tuple[Path, str]:
    """The file, and the sheet that `book.xlsx#March` names."""
    found = _SHEET.fullmatch(str(path))
    return (Path(found[1]), found[2] or "") if found else (path, "")


def _rows(path: Path, key: str | None, columns: Columns) -> Rows:
    names = Names(unit_of(path))
    if is_many(path):
        for number, (name, file) in enumerate(files_of(path).items(), 1):
            row = whole_text(file_row(name, file, columns, MAX_ROW_LENGTH))
            yield number, name if key is None else names.field(row, key, number), row
        return
    path, sheet = _file(path)
    suffix = path.suffix.lower()
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES // 2**30} GB. Split it.")
    if suffix in (".xls", ".ods", ".numbers"):
        raise UsageError(f"{path} can't be read. Save it as .xlsx or .csv.")
    if suffix in (".xlsx", ".xlsm"):
        wanted = {bare(name) for name in [key, *(keys[0] for keys in columns.needed)] if name}
        records = sheet_records(path, sheet, wanted, MAX_FILE_BYTES)
        yield from sheet_rows(records, path, key, columns)
    elif suffix == ".parquet":
        for number, given in enumerate(parquet_rows(path), 1):
            row = {columns.name(name): cell for name, cell in given.items()}
            if len(row) < len(given):
                raise UsageError(f"{path} has two columns of one name. Rename one.")
            yield number, key and names.field(row, columns.name(key), number), columns.fit(row)
    elif suffix == ".json" and (listed := _list(path, columns)) is not None:
        for number, row in enumerate(listed, 1):
            yield number, key and names.field(row, key, number), row
    else:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            lines, start = _lines(stream, path), []
            for line in lines:
                start.append(line)
                if line.strip():
                    break
            lines = chain(start, lines)
            if suffix in (".jsonl", ".ndjson", ".json") or "".join(start).lstrip()[:2] == '{"':
                yield from _json_rows(lines, path, key, columns)
            else:
                yield from csv_rows(lines, path, key, columns, MAX_ROW_LENGTH)


def _limited(rows: Rows, path: Path) -> Rows:
    for count, row in enumerate(rows):
        if count == MAX_ROWS:
            place = f"{unit_of(path)} {row[0]}"
            raise UsageError(f"{path} has over {MAX_ROWS:,} rows. Split it at {place}.")
        yield row


def _seen(rows: Rows, columns: Columns) -> Rows:
    """Goes through them twice, as a cell's last neighbour may say how it is to be read."""
    with tempfile.TemporaryFile() as spool:
        count = 0
        for row in rows:
            count += 1
            pickle.dump(row, spool)
            for name, column in columns.typed.items() if isinstance(row[2], dict) else ():
                column.see(row[2].get(name))
        spool.seek(0)
        yield from (pickle.load(spool) for _ in range(count))


def _list(path: Path, columns: Columns) -> list[Json] | None:
    """None for JSON Lines, which many programs also name `.json`."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        first = next(filter(str.strip, iter(lambda: stream.readline(MAX_LIST_BYTES), "")), "")
        with contextlib.suppress(UsageError):
            if not isinstance(parse_json(first, ""), list) or stream.read(4096).strip():
                return None
    if path.stat().st_size > MAX_LIST_BYTES:
        raise UsageError(f"{path} is over 100 MB. Make it JSON Lines with: jq -c '.[]'")
    if _NOT_UTF8.search(text := path.read_text("utf-8-sig", "surrogateescape")):
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not isinstance(listed := columns.parse(text, str(path)), list):
        raise UsageError(f"{path} is not a list of rows. Take the list out with: jq '.NAME'")
    return list(whole_text(listed))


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


def _json_rows(lines: Iterator[str], path: Path, key: str | None, columns: Columns) -> Rows:
    listed, names = False, Names(unit_of(path))
    rows = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    for count, (number, line) in enumerate(rows, 1):
        place = f"{path}, line {number}"
        if line in ("[", "{") or line.endswith(","):
            raise UsageError(
                f"{place}: JSON Lines has one whole row on each line, with no comma after it. "
                "If the file is one list, name it .json."
            )
        row = columns.parse(line, place)
        row = whole_text(row) if "\\u" in line else row
        listed = count == 1 and isinstance(row, list)
        yield number, None if key is None else names.field(row, key, number), row
    if listed:
        raise UsageError(f"{path} is one list. Name it .json.")
