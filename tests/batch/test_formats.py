import json
import random
import sys
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Literal

import openpyxl
import pyarrow.parquet
import pytest
from pydantic import BaseModel, BeforeValidator, Field, field_validator

from stretto import File, UsageError
from stretto.batch.columns import Columns
from stretto.batch.reading import read_rows


class Payment(BaseModel):
    amount: float = 0
    day: date | None = None
    at: datetime | None = None
    count: int = Field(0, ge=0)
    exact: Decimal = Decimal(0)
    kind: Literal["in", "out"] = "in"
    first_name: str = Field("", alias="given")


def rows_of(path, takes=Payment, key=None):
    return [row for _, _, row in read_rows(path, key, Columns(takes))]


@pytest.fixture
def column(tmp_path):
    def read(name, cells, separator=",", takes=Payment):
        lines = [f"id{separator}{name}", *(f'1{separator}"{cell}"' for cell in cells)]
        (tmp_path / "a.csv").write_text("\n".join(lines))
        return [row.get(name) for row in rows_of(tmp_path / "a.csv", takes)]

    return read


@pytest.mark.parametrize(
    ("name", "cells", "read"),
    [
        ("amount", ["1.234", "1.234,50", "-0,5", ""], ["1234", "1234.50", "-0.5", None]),
        ("amount", ["1.234", "1,234.50", "1,234"], ["1.234", "1234.50", "1234"]),
        ("amount", ["1.234,50", "1,234.50", "1 234,5"], ["1234.50", "1234.50", "1234.5"]),
        ("amount", ["1.234", "12", "1e3"], ["1.234", "12", "1e3"]),
        ("exact", ["1'234.10", "1,23,456.70"], ["1234.10", "123456.70"]),
        ("count", ["1,234", "1.000", "7.0"], ["1234", "1.000", "7.0"]),
        ("day", ["03 Jan 2026", "January 3rd, 2026", "3.1.2026", "20260103"], ["2026-01-03"] * 4),
        ("day", ["01/02/2026", "13/02/2026"], ["2026-02-01", "2026-02-13"]),
        (
            "day",
            ["01/02/2026", "02/13/2026", "2026-01-03"],
            ["2026-01-02", "2026-02-13", "2026-01-03"],
        ),
        (
            "at",
            ["1/31/2026 12:05 AM", "2026-01-03T10:00Z"],
            ["2026-01-31T00:05", "2026-01-03T10:00Z"],
        ),
    ],
)
def test_a_cell_is_read_as_its_column_shows(column, name, cells, read):
    assert column(name, cells) == read


@pytest.mark.parametrize(
    ("name", "cells", "separator", "message"),
    [
        ("amount", ["1.234,50", "1,234.50", "1.234"], ",", "line 4, .*could be 1.234 or 1234"),
        ("amount", ["5", "1.234"], ";", 'line 3, column "amount": "1.234" could be'),
        ("amount", ["1,234"], ",", "could be 1234 or 1.234"),
        ("amount", ["5", "n/a"], ",", 'line 3, column "amount": "n/a" can\'t be read'),
        ("amount", ["5", "NaN"], ",", 'line 3, column "amount": "NaN" is no number'),
        ("count", ["1.000"], ",", "could be"),
        ("count", ["-1"], ",", "greater than or equal to 0"),
        ("kind", ["sideways"], ",", "'in' or 'out'"),
        ("day", ["01/02/2026"], ",", "could be 2026-02-01 or 2026-01-02"),
        ("day", ["30 Feb 2026"], ",", "can't be read"),
        ("at", ["46025"], ",", "a number, not a date"),
    ],
)
def test_a_cell_in_doubt_refuses_the_file(column, name, cells, separator, message):
    with pytest.raises(UsageError, match=message):
        column(name, cells, separator)


def test_numbers_in_any_style_read_back(column):
    chance = random.Random(3)
    for _ in range(200):
        marks = str.maketrans(dict(zip(",.", chance.choice([",.", ".,", " ,", "'."]), strict=True)))
        numbers = [Decimal(chance.randint(-(10**9), 10**9)).scaleb(-n) for n in (2, 3, 0, 6)]
        cells = [f"{number:,f}".translate(marks) for number in numbers]
        assert list(map(Decimal, column("exact", cells, chance.choice(",;")))) == numbers


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "rows/a.json"])
def test_a_decimal_keeps_every_digit_of_a_json_number(tmp_path, name):
    long = "1.000000000000000001"
    row = f'{{"exact": {long}, "amount": {long}, "other": [{long}]}}'
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text(f"[{row}]" if name == "a.json" else row)
    rows = rows_of(path.parent if "/" in name else path)
    assert json.dumps(rows) == json.dumps([{"exact": long, "amount": 1.0, "other": [1.0]}])


def test_a_validator_that_reads_its_own_cells_gets_them_as_they_are(column):
    class Own(BaseModel):
        a: float = 0
        b: Annotated[float, BeforeValidator(len)] = 0
        _a = field_validator("a", mode="before")(len)

    assert [column(name, ["1,234 EUR"], takes=Own) for name in "ab"] == [["1,234 EUR"]] * 2


def test_a_column_may_have_the_fields_name_or_alias_and_must_be_there(tmp_path):
    class Person(BaseModel):
        first_name: str = Field(alias="given")

    for heading in ("First name", "Given"):
        (tmp_path / "a.csv").write_text(f"{heading}\nAda\n")
        assert rows_of(tmp_path / "a.csv", Person, "first_name") == [{"given": "Ada"}]
    (tmp_path / "a.csv").write_text("giben\nAda\n")
    with pytest.raises(UsageError, match='line 2 has no "given"'):
        rows_of(tmp_path / "a.csv", Person)


def test_json_may_be_a_list_or_lines(tmp_path):
    rows = [{"id": 1, "amount": 1.234}, {"id": 2, "given": "\ud83d"}]
    for text in (json.dumps(rows), json.dumps(rows, indent=2), "\n".join(map(json.dumps, rows))):
        (tmp_path / "a.json").write_text("\ufeff" + text)
        assert rows_of(tmp_path / "a.json", key="id") == [rows[0], {"id": 2, "given": "\ufffd"}]
    (tmp_path / "a.json").write_text('[{"amount": 1}, {"amount": "x"}]')
    with pytest.raises(UsageError, match='item 2, column "amount"'):
        rows_of(tmp_path / "a.json")


def workbook(path, *rows, **others):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for title, cells in others.items():
        book.create_sheet(title).append(cells)
    book.save(path)
    return path


TABLE = [["ID", "Amount", "Day"], [7, 1.234, date(2026, 1, 3)], ["x ", "1.234,50", "3 Jan 2026"]]


@pytest.mark.parametrize(
    "rows",
    [
        TABLE,
        [["Payments"], [], *TABLE[:2], [], TABLE[2], [None, " "]],
        [[], [None, "Payments"], *([None, *row] for row in TABLE)],
    ],
)
def test_a_sheet_gives_the_rows_of_its_table(tmp_path, rows):
    assert rows_of(workbook(tmp_path / "a.xlsx", *rows, Empty=[])) == [
        {"id": "7", "amount": "1.234", "day": "2026-01-03"},
        {"id": "x", "amount": "1234.50", "day": "2026-01-03"},
    ]


def test_a_workbook_is_not_guessed_at(tmp_path):
    path = workbook(tmp_path / "a.xlsx", ["id"], [1], Notes=["Read me"])
    with pytest.raises(UsageError, match="has the sheets Sheet, Notes"):
        rows_of(path)
    assert rows_of(tmp_path / "a.xlsx#Sheet") == rows_of(path, key="id") == [{"id": "1"}]
    for cell, fault in [("=1+1", "a formula without a result"), ("#N/A", "#N/A")]:
        with pytest.raises(UsageError, match=f"cell B2 has {fault}"):
            rows_of(workbook(path, ["id", "note"], [1, cell]))
    with pytest.raises(UsageError, match="cell C5 has a formula without a result"):
        rows_of(workbook(path, ["id", "a", "b"], [1, None, 2], [], [2, 3, 4], [3, None, "=1+1"]))


def test_parquet_keeps_its_types_and_its_gaps(tmp_path):
    columns = {"Amount": [1.234, float("nan")], "Day": [date(2026, 1, 3), None], "Tags": [[1], []]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == [
        {"amount": 1.234, "day": "2026-01-03", "tags": [1]},
        {"tags": []},
    ]


@pytest.mark.parametrize(
    ("extra", "module"), [("xlsx", "openpyxl"), ("parquet", "pyarrow.parquet")]
)
def test_a_missing_library_is_named_with_its_command(tmp_path, monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    (path := tmp_path / f"a.{extra}").touch()
    with pytest.raises(UsageError, match=rf"pip install 'stretto\[{extra}\]'"):
        rows_of(path)


def test_each_file_of_a_folder_or_glob_is_a_row(tmp_path):
    folder = tmp_path / "in [1]"
    (folder / "sub").mkdir(parents=True)
    for name, content in {
        "b.md": b"\xef\xbb\xbfone\r\n",
        "a.json": b'{"n": 1}',
        "sub/c.md": b"two",
        "d.png": b"\x89PNG\0",
        ".DS_Store": b"\0",
        "~$b.docx": b"\0",
    }.items():
        (folder / name).write_bytes(content)
    rows = {key: row for _, key, row in read_rows(folder, None, Columns())}
    assert rows.pop("d.png").read_bytes() == b"\x89PNG\0"
    assert rows == {"a.json": {"n": 1}, "b.md": "one\n", "sub/c.md": "two"}
    assert rows_of(folder / "*.md", str) == ["one\n"]
    assert [file.path for file in rows_of(folder / "**/*.md", File)] == ["b.md", "sub/c.md"]
    with pytest.raises(UsageError, match=r"d\.png is not UTF-8 text"):
        rows_of(folder, str)


def test_a_class_that_takes_numbers_as_text_gets_them(tmp_path):
    class Loose(BaseModel, coerce_numbers_to_str=True):
        id: str
        other: str | None

    (path := tmp_path / "a.jsonl").write_text('{"id": 1, "other": 2}')
    assert rows_of(path, Loose) == [{"id": 1, "other": 2}]
