"""The one type for inputs, tool results and artifacts."""

import base64
import mimetypes
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from stretto.core.data.errors import DefinitionError, StepError
from stretto.core.data.plain import Data, blob_id, whole_text

MAX_FILE_BYTES = 256 * 2**20

readers: dict[str, Callable[[str], bytes | None]] = {}
"""The blob stores that this process has opened, by location. Any that has a blob will do."""


def relative_path(path: str) -> str:
    """The path with forward slashes. Refuses one that could leave its folder."""
    parsed = PureWindowsPath(path)  # knows both kinds of slash, and drives
    if parsed.anchor or not parsed.parts or ".." in parsed.parts or not path.isprintable():
        raise DefinitionError(
            f"{path!r} is not a path inside a folder. Use a relative path such as 'EU/report.md'."
        )
    return parsed.as_posix()


RelativePath = Annotated[str, AfterValidator(relative_path)]


def inside(folder: Path, path: str) -> Path:
    """Where `path` lies in `folder`. Refuses one that leads out of it, also through a link."""
    target = (folder / relative_path(path)).resolve()
    if not target.is_relative_to(folder.resolve()):
        raise DefinitionError(f"{path!r} leads out of its folder through a link. Use a real file.")
    return target


class File(Data):
    """A named file. Only this reference travels through history; the bytes are in a blob.

    `source` is the path of the step that made it.
    """

    path: RelativePath
    media_type: str
    size: int
    blob: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    source: str | None = None
    base64: str | None = Field(default=None, repr=False)
    _content: bytes | None = PrivateAttr(default=None)

    @classmethod
    def from_bytes(cls, path: str, content: bytes, media_type: str | None = None) -> File:
        _check_size(path, len(content))
        file = cls(
            path=relative_path(path),
            media_type=media_type or mimetypes.guess_type(path)[0] or "application/octet-stream",
            size=len(content),
            blob=blob_id(content),
        )
        file._content = content
        return file

    @classmethod
    def from_text(cls, path: str, text: str) -> File:
        content = whole_text(text).encode()
        return cls.from_bytes(path, content, mimetypes.guess_type(path)[0] or "text/plain")

    @classmethod
    def from_path(cls, source: str | os.PathLike[str], path: str | None = None) -> File:
        """Read a file on this machine. It goes by its own name unless `path` gives another."""
        source = Path(source)
        _check_size(str(source), source.stat().st_size)
        return cls.from_bytes(path or source.name, source.read_bytes())

    @property
    def unstored(self) -> bool:
        """Whether the content is still carried here rather than in a blob."""
        return self._content is not None or self.base64 is not None

    def read_bytes(self) -> bytes:
        """The content. This blocks, so read files in a step rather than in a flow."""
        if self._content is not None:
            return self._content
        if self.base64 is not None:
            return base64.b64decode(self.base64)
        failures = []
        for read in reversed(list(readers.values())):
            try:
                if (content := read(self.blob)) is not None:
                    return content
            except StepError as failure:  # it may be some other client's store that is broken
                failures.append(failure)
        raise failures[0] if failures else missing_blob(self.blob)

    def read_text(self) -> str:
        return self.read_bytes().decode("utf-8-sig")

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the file at its path under `folder`, and return where it went."""
        target = inside(Path(folder), self.path)
        content = self.read_bytes()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        return target

    def at(self, path: str) -> File:
        """The same content under another path."""
        return self.model_copy(update={"path": relative_path(path)})

    @model_serializer(mode="wrap")
    def _hand_over(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """Give new content to whoever will store it. Where nobody can, it travels inline."""
        fields = dump(self)
        if isinstance(info.context, FoundFiles):
            info.context.files.append(self)
        if isinstance(info.context, FoundFiles) and info.context.storing:
            fields["base64"] = None
        elif self._content is not None:
            fields["base64"] = base64.b64encode(self._content).decode()
        if fields.get("base64") is None:
            fields.pop("base64", None)
        return fields


class FoundFiles:
    """A serialisation context that collects the files in a value, to store them if `storing`."""

    def __init__(self, *, storing: bool) -> None:
        self.storing = storing
        self.files: list[File] = []


def missing_blob(blob: str) -> StepError:
    return StepError(
        f"blob {blob} is not in the blob store. Give every client and worker of this run "
        "the same STRETTO_BLOBS and any STRETTO_ENCRYPTION_KEY, or restore it from an export.",
        "missing_blob",
    )


def _check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DefinitionError(
            f"{name} has {size:,} bytes; a file may have {MAX_FILE_BYTES:,}. Split it."
        )
