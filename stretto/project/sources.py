"""Reading a project's files, and saying where in them something is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from stretto.core.data.errors import DefinitionError

MAX_FILE_BYTES = 1_000_000


class Placed(DefinitionError):
    """Its message already starts with the file."""


@dataclass(frozen=True)
class Place:
    """A file, a line, and the way to a part of a definition, such as `stage 2, race`."""

    file: str
    line: int | None = None
    trail: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def at(self, value: object, part: str = "") -> Place:
        """The place of a value that was read from this file."""
        trail = ", ".join(filter(None, [self.trail, part]))
        return replace(self, line=getattr(value, "line", self.line), trail=trail)

    def error(self, message: str) -> Placed:
        return Placed(f"{self}: {self.trail}: {message}" if self.trail else f"{self}: {message}")

    def which(self, message: str) -> Placed:
        """An error whose subject is this part, as in `stage 2 names …`."""
        return Placed(f"{self}: {self.trail or 'it'} {message}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts this place before a builder's error."""
        try:
            yield
        except Placed:
            raise
        except DefinitionError as error:
            raise self.error(str(error)) from None


def place_of(path: str | Path, line: int | None = None) -> Place:
    """A file as the user would type it from the current folder."""
    path, here = Path(path), Path.cwd()
    return Place(str(path.relative_to(here) if path.is_relative_to(here) else path), line)


def read_text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise place_of(path).error("this is not a regular file.")
        check_size(path.stat().st_size, place_of(path))
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise place_of(path).error(f"can't be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise place_of(path).error("this is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise place_of(path, line).error("this line holds a NUL byte. Save the file as UTF-8 text.")
    return text


def check_size(size: int, place: Place) -> None:
    if size > MAX_FILE_BYTES:
        raise place.error(
            f"this has over {MAX_FILE_BYTES:,} bytes, the limit for a project file. "
            "Pass long texts as input, or put them in a skill."
        )
