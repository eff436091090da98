"""CSV as spreadsheets save it and as people type it."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from stretto.batch.columns import Columns, bare
from stretto.core.data.errors import UsageError, suggest
from stretto.core.data.plain import Json

_SEPARATORS = ",;\t|"
_SAMPLE = 100
_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
"""Excel's way of naming the separator, on the first line."""


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def width(self) -> int:
        return max((place for place, cell in enumerate(self.cells, 1) if cell), default=0)


def csv_rows(
    lines: Iterator[str], path: Path, key: str | None, columns: Columns, longest: int
) -> Iterator[tuple[int, Json, Json]]:
    csv.field_size_limit(max(csv.field_size_limit(), longest))
    sample, separators = list(islice(lines, _SAMPLE)), _SEPARATORS
    if sample and (hint := _HINT.fullmatch(sample[0])):
        sample[0], separators = "\n", hint[1]
    separator, start = _layout(sample, separators, path, key)
    columns.decimal_point = separator != ";"
    records = _records(chain(sample, lines), separator, path)
    return _rows(records, start, separator, path, key, columns)


def sheet_rows(
    records: Iterator[Record], path: Path, key: str | None, columns: Columns
) -> Iterator[tuple[int, Json, Json]]:
    """A sheet's table may stand anywhere on it, and its rows end at their last cell."""
    sample = list(islice(records, _SAMPLE))
    width = max((record.width for record in sample), default=0)
    margin = next((n for n in range(width) if any(any(r.cells[n : n + 1]) for r in sample)), 0)

    def trimmed(line: int, cells: list[str]) -> Record:
        if any(cells[:margin]):
            raise UsageError(f"{path}, line {line} has a cell to the left of the table. Remove it.")
        return Record(line, (cells + [""] * width)[margin : max(width, len(cells))])

    sample = [trimmed(*record) for record in sample]
    header, rest = _header(sample, key), (trimmed(*record) for record in records)
    return _rows(chain(sample, rest), header.line if header else 1, "", path, key, columns)


def _rows(
    records: Iterator[Record],
    start: int,
    separator: str,
    path: Path,
    key: str | None,
    columns: Columns,
) -> Iterator[tuple[int, Json, Json]]:
    records = (record for record in records if record.line >= start and record.filled)
    if (header := next(records, None)) is None:
        return
    names = _names(header, path, columns)
    keys = [name for name in names if key and bare(name) in (bare(key), bare(columns.name(key)))]
    if key and not keys:
        raise UsageError(
            f'{path}, line {header.line}: the header has no column "{key}".{suggest(key, names)}'
        )
    # A first column without a name is how pandas and R write their row numbers.
    unnamed = [name for name, cell in zip(names[1:], header.cells[1:], strict=False) if not cell]
    for record in records:
        if record.cells == header.cells and len(names) > 1:  # as in files that were joined
            continue
        _check_width(record, header, path, separator)
        cells = dict(zip(names, record.cells, strict=False))
        for name in unnamed:
            if cells.pop(name):
                raise UsageError(
                    f"{path}, line {record.line}: {name} has a value, but no name on line "
                    f"{header.line}. Give the file a header of one line that names each column."
                )
        yield record.line, cells[keys[0]] if key else None, columns.fit(cells)


def _records(lines: Iterable[str], separator: str, path: Path) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield Record(line, [cell.strip() for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: a cell is too long, or its quotes don't pair up ({error}). "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from None


def _layout(sample: list[str], separators: str, path: Path, key: str | None) -> tuple[str, int]:
    """The separator under which most rows fit a header, and that header's line."""
    best, found = (-1.0, 0, 0), (separators[0], 1)
    for separator in separators:
        records: list[Record] = []
        with contextlib.suppress(UsageError):  # the sample may end inside a cell
            records.extend(_records(sample, separator, path))
        if header := _header(records, key):
            below = [r for r in records if r.line >= header.line and r.filled]
            fitting = sum(len(record.cells) == len(header.cells) for record in below)
            score = (fitting / len(below) if header.filled > 1 else 0, -header.line, header.filled)
            if score > best:
                best, found = score, (separator, header.line)
    return found


def _header(records: list[Record], key: str | None) -> Record | None:
    """Rows above it are passed over only where they can't be the header themselves."""
    filled = [record for record in records if record.filled]
    if key and (named := [r for r in filled if bare(key) in map(bare, r.cells)]):
        return named[0]
    if not filled:
        return None
    usual = Counter(record.width for record in reversed(filled)).most_common(1)[0][0]
    first = next(record for record in filled if record.width >= usual)
    above = records[: records.index(first)]
    padded = all(r.filled == 1 and len(r.cells) == len(first.cells) for r in above if r.filled)
    return first if padded or not above[-1].filled else filled[0]


def _names(header: Record, path: Path, columns: Columns) -> list[str]:
    headings = header.cells[: header.width]
    names = [columns.name(cell or f"column {n}") for n, cell in enumerate(headings, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(
                f'{path}, line {header.line}: {count} columns are named "{name}". '
                "Give the file a header in which each has a name of its own."
            )
    return names


def _check_width(record: Record, header: Record, path: Path, separator: str) -> None:
    if record.width > header.width:
        move = (
            f"Put quotes around a cell that contains {separator!r}. "
            * bool(separator)
            + "If the header is further down, leave an empty line above it, or name one of its "
            "columns with --key."
        )
    elif len(record.cells) < header.width:
        move = f"End it with a {separator!r} for each empty cell, or remove it if it is no row."
    else:
        return
    cells = min(len(record.cells), max(record.width, header.width))
    raise UsageError(
        f"{path}, line {record.line} has {cells} cell{'s' * (cells != 1)}, but the header on "
        f"line {header.line} has {header.width}. {move}"
    )
