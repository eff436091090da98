"""Rows from `.xlsx` and `.parquet`, whose libraries are extras."""

import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from stretto.batch.cells import Exact
from stretto.batch.columns import bare
from stretto.batch.tables import Record
from stretto.core.data.errors import UsageError, suggest
from stretto.core.data.plain import Json, as_text
from stretto.core.data.values import to_json


def sheet_records(path: Path, name: str, wanted: set[str], most_bytes: int) -> Iterator[Record]:
    """As a CSV would have them. Without a `name`, of the one sheet with the `wanted` columns."""
    with _reading(path, "xlsx"):
        from openpyxl import load_workbook

        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > most_bytes:
                raise UsageError(f"{path} unpacks to over {most_bytes // 2**30} GB. Split it.")
        with (
            closing(load_workbook(path, read_only=True, data_only=True)) as book,
            closing(load_workbook(path, read_only=True)) as formulas,
        ):
            for sheet in (*book.worksheets, *formulas.worksheets):
                sheet.reset_dimensions()  # some programs state a wrong size
            shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            filled = [sheet for sheet in shown if any(map(any, sheet.values))]
            used = [sheet.title for sheet in [s for s in filled if _has(s, wanted)] or filled]
            if name and name not in book.sheetnames:
                raise UsageError(f'{path} has no sheet "{name}".{suggest(name, book.sheetnames)}')
            if not name and len(used) > 1:
                raise UsageError(
                    f'{path} has the sheets {", ".join(used)}. Choose one: "{path}#{used[0]}"'
                )
            for title in [name] if name else used:
                again = enumerate(formulas[title].rows, 1)  # parsed only as far as it is needed
                for number, row in enumerate(book[title].rows, 1):
                    # A cell that the file leaves out has no `row`, and so no formula.
                    blank = any(cell.value is None and hasattr(cell, "row") for cell in row)
                    written = next(each for n, each in again if n == number) if blank else row
                    cells = zip(row, written, strict=True)
                    yield Record(number, [_text(path, *each) for each in cells])


def _has(sheet: Any, wanted: set[str]) -> bool:
    return any(wanted <= {bare(str(cell)) for cell in row} for row in islice(sheet.values, 100))


def _text(path: Path, cell: Any, formula: Any) -> str:
    value = cell.value
    if cell.data_type == "e" or (value is None and formula.value and cell.data_type == "n"):
        raise UsageError(
            f"{path}, cell {cell.coordinate} has {value or 'a formula without a result'}. "
            "Open the file in a spreadsheet, mend that, and save it."
        )
    if value is None or isinstance(value, str):
        return (value or "").strip()
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, float):  # to the 15 digits that a spreadsheet shows
        value = int(value) if value.is_integer() else float(f"{value:.15g}")
    if type(value) is int and not cell.number_format.strip("0"):  # as in a postal code
        return Exact(str(value).zfill(len(cell.number_format)))
    return Exact(value.isoformat() if isinstance(value, date) else as_text(to_json(value)))


def parquet_rows(path: Path) -> Iterator[dict[str, Json]]:
    with _reading(path, "parquet"):
        from pyarrow.parquet import ParquetFile

        with ParquetFile(path) as file:
            for batch in file.iter_batches(1000):
                for row in batch.to_pylist():  # pandas writes NaN for a number that is missing
                    yield to_json({name: None if v != v else v for name, v in row.items()})


@contextmanager
def _reading(path: Path, extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise UsageError(f"to read {path}, run: pip install 'stretto[{extra}]'") from None
    except UsageError:
        raise
    except Exception as error:  # these libraries raise a dozen kinds for a damaged file
        raise UsageError(
            f"{path} can't be read as .{extra} ({error}). Save it again, without a password."
        ) from None
