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
from stretto.core.data.plain import Json

_FIELDS = ("key", "status", "output", "error")
_NONE = -1


class Results:
    """Holds only where each row's line is. A CSV is made from lines in a hidden file beside it."""

    def __init__(self, path: Path, rows: int, unchanged: Mapping[str, int]) -> None:
        """Of what the file has, keeps the completed lines of the `unchanged` rows."""
        self._csv = path if path.suffix.lower() == ".csv" else None
        self._path = path.with_name(f".{path.name}.jsonl") if self._csv else path
        self._stamp = self._path.with_suffix(".sha256")
        filled = self._csv and path.exists() and path.stat().st_size
        if filled and not (self._stamp.exists() and self._stamp.read_text() == _hash(path)):
            raise UsageError(
                f"{path} has been edited, and the edits would be lost. Move the file away, "
                "or choose another --out."
            )
        self._places = array("q", [_NONE]) * rows
        self.expected: Collection[int] = range(rows)
        """The rows that the run is to tell of."""
        self._file = self._path.open("a+b")
        try:
            for place, row in self._written():
                if (index := unchanged.get(str(row["key"]))) is not None:
                    self._places[index] = place if row["status"] == "completed" else _NONE
            self._unconfirmed = set(filter(self.has, range(rows)))
            if self._file.tell():
                self.tidy()
        except BaseException:
            self._file.close()
            raise

    @property
    def missing(self) -> int:
        return sum(not self.has(index) for index in self.expected)

    def has(self, index: int) -> bool:
        return self._places[index] != _NONE

    def add(self, index: int, row: Mapping[str, Json]) -> bool:
        """Whether it is news. A resumed run tells of its reused rows again."""
        line = _one_line(pydantic_core.to_json({field: row[field] for field in _FIELDS}))
        same, earlier = self.has(index) and self._line(index) == line, index in self._unconfirmed
        self._unconfirmed.discard(index)
        if same:
            return False
        if earlier:  # it ran again, so something that the rows depend on has changed
            self.forget_earlier()
        self._places[index] = self._file.seek(0, os.SEEK_END)
        self._file.write(line)
        self._file.flush()
        return True

    def forget_earlier(self) -> None:
        """Drops the lines of earlier runs. Those that this run reuses, it tells of again."""
        if self._unconfirmed:
            while self._unconfirmed:
                self._places[self._unconfirmed.pop()] = _NONE
            self.tidy()

    def tidy(self) -> None:
        """Leaves one line for each row that has any, in order. A crash leaves the old file."""
        with _replacing(self._path) as draft:
            for index in filter(self.has, range(len(self._places))):
                line = self._line(index)
                self._places[index] = draft.tell()
                draft.write(line)
        self._file.close()
        self._file = self._path.open("a+b")
        if self._csv:
            self._csv.touch()
            with _replacing(self._csv) as draft:
                write_csv(lambda: (row for _, row in self._written()), draft)
            self._stamp.write_text(_hash(self._csv))

    def close(self) -> None:
        self._file.close()

    def _line(self, index: int) -> bytes:
        """As it was written, whatever an editor has made of its ends."""
        self._file.seek(self._places[index])
        return self._file.readline().removeprefix(b"\xef\xbb\xbf").strip() + b"\n"

    def _written(self) -> Iterator[tuple[int, dict[str, Json]]]:
        place = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if line.strip(b"\0 \r\n"):
                try:
                    row = json.loads(line)
                except ValueError:
                    if set(line).isdisjoint(b"\r\n") and b'{"key":'.startswith(line[:7]):
                        return  # a crash has cut it short
                    row = None
                if not isinstance(row, dict) or row.keys() != set(_FIELDS):
                    raise UsageError(
                        f"{self._path}, line {number} is not a result of this run, and would be "
                        "lost. Move the file away, or choose another --out."
                    )
                yield place, row
            place += len(line)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
