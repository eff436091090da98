"""A folder or a glob, each of whose files is a row."""

import contextlib
import glob
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from stretto.batch.columns import Columns
from stretto.core.data.errors import UsageError
from stretto.core.data.files import File
from stretto.core.data.values import Input


def is_many(path: Path) -> bool:
    return path.is_dir() or (glob.has_magic(str(path)) and not path.exists())


def files_of(path: Path) -> dict[str, Path]:
    """By their paths below the folder, in order. Hidden files and Office's locks are left out."""
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = "**" if root == path else str(path.relative_to(root))
    names = sorted(glob.glob(pattern, root_dir=root, recursive=True))
    found = {Path(name).as_posix(): root / name for name in names}
    return {
        name: file
        for name, file in found.items()
        if file.is_file() and not file.name.startswith(("~$", "Thumbs.db", "desktop.ini"))
    }


def would_hold(path: Path, file: Path) -> bool:
    if path.is_dir():
        return file.is_relative_to(path)
    return fnmatch(str(file), str(path).replace("**/", "*")) and (
        "**" in path.parts or len(file.parts) == len(path.parts)
    )


def file_row(name: str, path: Path, columns: Columns, longest: int) -> Any:
    """Its text, or its value if it is `.json`. A `File` if the step takes one, or it is no text."""
    file, text, takes = File.from_path(path, name), None, columns.input_type
    if takes not in (File, Input) and file.media_type != "application/pdf":
        with contextlib.suppress(UnicodeDecodeError):
            text = file.read_text().replace("\r\n", "\n")
        if text is not None and "\0" not in text and len(text) <= longest:
            return columns.parse(text, str(path)) if path.suffix.lower() == ".json" else text
        if takes is not Any or (file.media_type.startswith("text/") and file.size <= longest):
            raise UsageError(
                f"{path} is not UTF-8 text of at most {longest:,} characters. Save it as that, "
                "leave it out with a glob, or let the step take a File."
            )
    return file
