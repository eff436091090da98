"""The file that `stretto export` writes: a ZIP of a manifest and of contents named by their hash.

Histories, blobs and receipts are all such contents. No name in the ZIP is ever used as a path.
With a key or a codec, each is sealed and named as in the blob store, and the manifest is sealed.
"""

import asyncio
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from google.protobuf.message import DecodeError
from pydantic import Field, ValidationError
from temporalio.api.history.v1 import History, HistoryEvent
from temporalio.converter import DataConverter

from stretto.activities.storage.blobs import Blobs
from stretto.activities.storage.sealing import Sealing
from stretto.core.data import files
from stretto.core.data.errors import RunNotFound, UsageError, problems
from stretto.core.data.plain import Data, blob_id
from stretto.workers.storage import with_blobs

VERSION = 1
MAX_PART_BYTES = 512 * 2**20
MAX_EXPORT_BYTES = 16 * 2**30
_MANIFEST = "manifest.json"

RECEIPT = r"^([0-9a-zA-Z]{1,64}|batches/[0-9a-z]{1,64}/[0-9a-z-]{1,64}\.json)$"
Hash = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]


class Listed(Data):
    id: str
    run_id: str
    history: Hash
    """Temporal's `History` message, in protobuf's binary form."""


class Manifest(Data):
    format: Literal["stretto-export"]
    version: Literal[1]
    id: str
    run_ids: list[str] = Field(min_length=1)
    """The runs under `id`, oldest first."""
    workflows: list[Listed]
    blobs: list[Hash]
    receipts: dict[Annotated[str, Field(pattern=RECEIPT)], Hash]
    """By the key of the call, or the name of a note about a provider's batch."""
    missing: list[Hash]
    """Blobs that the run needs, and that its store no longer had."""


class Draft:
    """An export that is being written."""

    def __init__(self, archive: zipfile.ZipFile, sealing: Sealing) -> None:
        self._archive, self._sealing = archive, sealing
        self._added: set[str] = set()
        self._bytes = 0

    async def add(self, content: bytes) -> str:
        name = blob_id(content)
        if name not in self._added:
            self._added.add(name)
            self._bytes += len(content)
            _check_size("this run", len(content), self._bytes)
            await self._write(_members(name, self._sealing)[0], content)
        return name

    async def finish(self, manifest: Manifest) -> None:
        await self._write(_MANIFEST, manifest.model_dump_json(indent=1).encode())

    async def _write(self, member: str, content: bytes) -> None:
        await asyncio.to_thread(lambda: self._archive.writestr(member, self._sealing.seal(content)))


@contextmanager
def writing(path: Path, sealing: Sealing) -> Iterator[Draft]:
    """`path` gets the whole file or stays as it was. Only its owner can read it."""
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
            draft = Path(folder, "draft")
            draft.touch(0o600)
            with draft.open("wb") as file:
                with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                    yield Draft(archive, sealing)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror}. Choose another place.") from None


@contextmanager
def reading(
    path: str | os.PathLike[str], codec_of: DataConverter | None = None
) -> Iterator[Export]:
    """Raises `UsageError` for a file that is damaged, too large or of a later format."""
    with _reported(Path(path)):
        archive = zipfile.ZipFile(path)
    with archive:
        export = Export(Path(path), archive, codec_of)
        try:
            yield export
        finally:
            files.readers.pop(export.blobs.location, None)


class Export:
    """The `Histories` of an exported run, with its `blobs`."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, given: DataConverter | None) -> None:
        self.path = path
        self._archive = archive
        sizes = [0, *(member.file_size for member in archive.infolist())]
        _check_size(str(path), max(sizes), sum(sizes))
        self.blobs = Blobs(_Contents(self))
        files.readers.pop(self.blobs.location)  # until it has proved whole
        codec = given.payload_codec if given else None
        self.converter = with_blobs(DataConverter(payload_codec=codec), self.blobs)
        self.manifest = manifest = self._read_manifest()
        self.names = set(manifest.blobs)
        self._histories = {(each.id, each.run_id): each.history for each in manifest.workflows}
        for name in {*self._histories.values(), *manifest.blobs, *manifest.receipts.values()}:
            self.content(name)  # so that damage shows before anything is started
        files.readers[self.blobs.location] = self.blobs.read

    def content(self, name: str) -> bytes:
        *sealed, plain = _members(name, self.blobs.sealing)
        member = next((each for each in sealed if each in self._archive.NameToInfo), plain)
        content = self._read(member, sealed=member != plain)
        if blob_id(content) != name:
            raise _damaged(self.path, f"{member} does not match its hash")
        return content

    async def events(
        self, id: str, run_id: str | None, *, page: int = 0
    ) -> AsyncIterator[HistoryEvent]:
        name = self._histories.get((id, run_id or self.manifest.run_ids[-1]))
        if name is None:
            raise RunNotFound(f'{self.path} holds no run "{id}".')
        with _reported(self.path):
            events = History.FromString(self.content(name)).events
        if not events or not events[0].HasField("workflow_execution_started_event_attributes"):
            raise _damaged(self.path, f'the history of "{id}" has no start')
        for event in events:
            yield event

    async def stop(self, id: str, run_id: str | None) -> None:
        """A file can't reach the server that it came from."""

    def _read_manifest(self) -> Manifest:
        text = self._read(_MANIFEST, sealed=True)
        with _reported(self.path):
            fields = json.loads(text)
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise UsageError(
                f"{self.path} is an export of format {version}, and this Stretto reads up to "
                f"format {VERSION}. Upgrade Stretto."
            )
        try:
            return Manifest.model_validate(fields)
        except ValidationError as error:
            raise _damaged(self.path, "; ".join(problems(error)[:3])) from None

    def _read(self, member: str, *, sealed: bool) -> bytes:
        with _reported(self.path):
            info = self._archive.getinfo(member)
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it uses another compression")  # those unpack without a bound
            with self._archive.open(info) as file:
                content = file.read(info.file_size + 1)
        return self.blobs.sealing.open(content) or b"" if sealed else content


class _Contents:
    """An export's blobs, as a store that can only be read."""

    remote, write_gap = False, 0.0

    def __init__(self, export: Export) -> None:
        self.location = f"{export.path} ({id(export)})"
        self._export = export

    def read(self, key: str) -> bytes | None:
        name = f"sha256:{key.rpartition('/')[2]}"
        return (
            self._export.content(name)
            if name in self._export.names and key.count("/") == 2
            else None
        )

    def write(self, key: str, content: bytes, *, durably: bool) -> None:
        """A replay stores its payloads again, and nothing reads them."""

    def list(self, prefix: str) -> dict[str, float]:
        return {}

    def remove(self, key: str, *, unused_since: float | None = None) -> bool:
        return False


def _members(name: str, sealing: Sealing) -> list[str]:
    return [*sealing.names(name)[:-1], name.replace(":", "/")]


def _check_size(what: str, largest: int, total: int) -> None:
    if largest > MAX_PART_BYTES or total > MAX_EXPORT_BYTES:
        raise UsageError(
            f"{what} is larger than an export may be: {MAX_EXPORT_BYTES // 2**30} GiB unpacked, "
            f"and {MAX_PART_BYTES // 2**20} MiB in one part. Resume the run on its own server."
        )


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UsageError(f"can't read {path}: {error.strerror}.") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        DecodeError,
        EOFError,
        KeyError,
        OSError,
        RuntimeError,  # an encrypted member, or JSON nested too deep
        ValueError,
    ) as error:
        raise _damaged(path, str(error)[:200]) from None


def _damaged(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"{path} is not a Stretto export, or it is damaged: {cause}. Copy it or export it again."
    )
