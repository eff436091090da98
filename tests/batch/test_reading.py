import csv
import io
import random

import pytest
from pydantic import BaseModel

from stretto import StrettoError
from stretto.batch.columns import Columns
from stretto.batch.reading import read_rows

CLEAN = 'id,text\n1,"Zoë, again"\n2,"two\nlines"\n'
ROWS = [{"id": "1", "text": "Zoë, again"}, {"id": "2", "text": "two\nlines"}]


@pytest.fixture
def read(tmp_path):
    def rows(content, key=None, name="rows.csv", takes=dict):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row for _, _, row in read_rows(path, key, Columns(takes))]

    return rows


@pytest.mark.parametrize("key", [None, "id"])
@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        'id;text\n1;Zoë, again\n2;"two\nlines"\n',
        'sep=;\nid;text\n1;Zoë, again\n2;"two\nlines"\n',
        'ID \t Text\n1\tZoë, again\n2\t"two\nlines"\n',
        '\nid, text,\n\n1, "Zoë, again",\n,,\n2,"two\nlines",\n \n',
        "Tickets of March\n\n" + CLEAN,
        "Tickets of March,\n" + CLEAN,
        CLEAN.replace("\n2,", "\n\ufeffid,text\n2,"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content, key):
    assert read(content, key) == ROWS


def test_the_key_shows_where_a_title_ends(read):
    assert read("Tickets, March\n" + CLEAN, "id") == ROWS


def test_whatever_a_csv_writer_wrote_reads_back(read):
    chance = random.Random(7)
    for _ in range(300):
        names = ["a", "b", "c", "d"][: chance.randint(1, 4)]
        cells = ["x", "é,y", 'say "no"', "a;b", "1\n2", "p|q", "t\tu", "=1+1"]
        rows = [{n: chance.choice(cells) for n in names} for _ in range(chance.randint(1, 6))]
        text = io.StringIO()
        separator = chance.choice(",;\t") if len(names) > 1 else ","
        writer = csv.DictWriter(text, names, delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
        assert read(text.getvalue(), chance.choice([None, "a"])) == rows


def test_columns_are_fitted_to_the_steps_input_type(read):
    class Ticket(BaseModel):
        ticketId: str
        due_date: str | None
        priority: int = 3

    content = "Ticket ID,Due date,PRIORITY\nT-1,,\n"
    assert read(content, "ticket_id", takes=Ticket) == [{"ticketId": "T-1", "due_date": None}]


def test_json_lines_may_come_from_windows(read):
    assert read('\ufeff{"a": 1}\r\n\r\n"two"\r\n', name="rows.jsonl") == [{"a": 1}, "two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3 has 3 cells, but the header on line 1 has 2"),
        ("a.csv", "id,text\n1,a\nTotal\n", "line 3 has 1 cell,"),
        ("a.csv", "text\nHello, you\nBye, now\n", "line 2 has 2 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: .* quotes don't pair up"),
        ("a.csv", "Ticket,,Notes\nid,text,more\n", "column 2 has a value, but no name on line 1"),
        ("a.csv", "id,ID\n1,2\n", '2 columns are named "id"'),
        ("a.csv", "id,text\n1,Zoë\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", "id,text\n1,a\n".encode("utf-16"), "line 1: this is not UTF-8"),
        ("a.jsonl", '{"a": 1}\n{"a": }\n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"a": NaN}\n', "NaN is not JSON"),
        ("a.json", '{\n"rows": [1]\n}\n', "not a list of rows"),
        ("a.json", '[\n{"a": 1},\n]\n', "trailing comma.* line 2"),
        ("a.xlsx", "id,text\n", "can't be read as .xlsx"),
        ("a.parquet", "id,text\n", "can't be read as .parquet"),
        ("a.jsonl", '[\n{"a": 1}\n]\n', "one whole row on each line"),
        ("a.jsonl", '[{"a": 1}, {"a": 2}]', "is one list"),
        pytest.param("a.jsonl", "[" * 5000 + "]" * 5000, "nested over 100", id="deep"),
        pytest.param("a.jsonl", '"' + "x" * 1_100_000, "over 1,000,000 characters", id="long"),
    ],
)
def test_a_fault_is_named_with_its_line(read, name, content, message):
    with pytest.raises(StrettoError, match=message):
        read(content, name=name)
