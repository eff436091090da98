"""The out file: lines are added as rows finish, and put in the input's order at the end."""

import hashlib
import json
import os
import shutil
import tempfile
from array import array
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pydantic_core

from stretto.batch.spreadsheet import write_csv
from stretto.core.data.errors import UsageError
from stretto.core.data.plain import Json, as_text

_FIELDS = ("key", "status", "output", "error")


class Results:
    """Holds only a mark of each row's line. A CSV is made from lines in a hidden file beside it.

    `ledger` has the marks of all that was written. Anything else is a person's, and is never lost.
    """

    def __init__(self, path: Path, ledger: Path, rows: int, unchanged: Mapping[str, int]) -> None:
        """Of what the file has, keeps the completed lines of the `unchanged` rows."""
        self._csv = path if path.suffix.lower() == ".csv" else None
        self._path = path.with_name(f".{path.name}.jsonl") if self._csv else path
        self._ledger, self._marks = ledger, array("Q", [0]) * rows
        self.expected: Collection[int] = range(rows)
        """The rows that the run is to tell of."""
        self._path.open("ab").close()
        if not (ledger.exists() and (_filled(path) or _filled(self._path))):  # format 1 had none
            ledger.write_text("".join(f"{mark}\n" for _, mark, _ in self._written()))
        for _, mark, row in self._written():
            if (index := unchanged.get(str(row["key"]))) is not None:
                self._marks[index] = mark if row["status"] == "completed" else 0
        self._unconfirmed = set(filter(self.has, range(rows)))
        if _filled(path) or _filled(self._path):
            self.tidy()

    @property
    def missing(self) -> int:
        return sum(not self.has(index) for index in self.expected)

    def has(self, index: int) -> bool:
        return bool(self._marks[index])

    def add(self, index: int, row: Mapping[str, Json]) -> bool:
        """Whether it is news. A resumed run tells of its reused rows again."""
        line = _one_line(pydantic_core.to_json({field: row[field] for field in _FIELDS}))
        earlier = index in self._unconfirmed
        self._unconfirmed.discard(index)
        if self._marks[index] == _mark(line):
            return False
        if earlier:  # it ran again, so something that the rows depend on has changed
            self.forget_earlier()
        self._marks[index] = self._enter(line)
        with self._path.open("ab") as file:  # anew, since an editor may have replaced it
            file.write(line)
        return True

    def forget_earlier(self) -> None:
        """Drops the lines of earlier runs. Those that this run reuses, it tells of again."""
        if self._unconfirmed:
            while self._unconfirmed:
                self._marks[self._unconfirmed.pop()] = 0
            self.tidy()

    def tidy(self) -> None:
        """Leaves one line for each row that has any, in order. A crash leaves the old file."""
        places = dict.fromkeys(map(int, self._ledger.read_text().split()), -1)
        if self._csv and _filled(self._csv) and _mark(self._csv.read_bytes()) not in places:
            raise _edited(self._csv)
        self._path.touch()
        for place, mark, row in self._written():
            if mark not in places:
                raise _edited(f"{self._path}, row {as_text(row['key'])}")
            places[mark] = place
        with self._path.open("rb") as file, _replacing(self._path) as draft:
            for mark in filter(None, self._marks):
                if places.get(mark, -1) < 0:
                    raise UsageError(f"{self._path} lost lines during the run. Resume to get them.")
                file.seek(places[mark])
                draft.write(_bare(file.readline()) + b"\n")
        if self._csv:
            self._csv.touch()
            with _replacing(self._csv) as draft:
                write_csv(lambda: (row for _, _, row in self._written()), draft)
                draft.seek(0)
                self._enter(draft.read())

    def _enter(self, content: bytes) -> int:
        with self._ledger.open("a") as ledger:
            ledger.write(f"{(mark := _mark(content))}\n")
        return mark

    def _written(self) -> Iterator[tuple[int, int, dict[str, Json]]]:
        """Each line's place, mark and row."""
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.strip(b"\0 \r\n"):
                    continue
                try:
                    row = json.loads(line)
                except ValueError:
                    ended = line.endswith((b"\r", b"\n", b'"error":null}'))
                    if not ended and b'{"key":'.startswith(line[:7]):
                        return  # a crash has cut it short
                    row = None
                if not isinstance(row, dict) or row.keys() != set(_FIELDS):
                    raise _edited(f"{self._path}, line {number}")
                yield file.tell() - len(line), _mark(line), row


def _edited(place: object) -> UsageError:
    return UsageError(
        f"{place} has been edited, and the edit would be lost. Move the file away or choose "
        "another --out, and resume."
    )


def _filled(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _bare(line: bytes) -> bytes:
    """As it was written, whatever an editor has made of its ends."""
    return line.removeprefix(b"\xef\xbb\xbf").strip()


def _mark(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(_bare(content)).digest()[:8])


def _one_line(text: bytes) -> bytes:
    """Some readers also end a line at these, which JSON allows inside a string."""
    for mark in "\x85\u2028\u2029":
        text = text.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return text + b"\n"


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".stretto-", delete=False) as draft:
        try:
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
            shutil.copymode(path, draft.name)
            os.replace(draft.name, path)
        except BaseException:
            os.unlink(draft.name)
            raise
