"""The blob store: large values, files and transcripts, named by their content.

It also holds receipts, which are small notes named by the call that wrote them.
"""

import asyncio
import os
import tempfile
from pathlib import Path
from typing import Any, Protocol

from stretto.core import files
from stretto.core.data import blob_id
from stretto.core.files import File, FoundFiles
from stretto.core.values import Value


class Store(Protocol):
    """Bytes by key. Every method blocks."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, content: bytes, *, durably: bool) -> None: ...


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def read(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, key: str, content: bytes, *, durably: bool) -> None:
        target = self.root / key
        if durably and target.exists():
            target.touch()  # clean-up spares what was used lately
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if not durably:
            target.write_bytes(content)
            return
        with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as draft:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
        os.replace(draft.name, target)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Blobs:
    def __init__(self, location: str | Path) -> None:
        self.location = str(location)
        self.store: Store = Folder(Path(location))
        files.readers[self.location] = self.read

    def read(self, blob: str) -> bytes | None:
        return self.store.read(_key(blob))

    async def get(self, blob: str) -> bytes:
        content = await asyncio.to_thread(self.read, blob)
        if content is None:
            raise files.missing_blob(blob)
        return content

    async def put(self, content: bytes) -> str:
        """Returns once the bytes would survive a power cut."""
        return await asyncio.to_thread(self._put, content)

    def _put(self, content: bytes) -> str:
        blob = blob_id(content)
        self.store.write(_key(blob), content, durably=True)
        return blob

    async def put_file(self, file: File, source: str | None = None) -> File:
        """The file as a bare reference, its content being in the store."""
        if file.unstored:
            await self.put(file.read_bytes())
        fields = {"path": file.path, "media_type": file.media_type, "size": file.size}
        return File.model_validate({**fields, "blob": file.blob, "source": file.source or source})

    async def put_value(self, given: Any, source: str | None = None) -> Value:
        """Anything that a user gave or returned, with the files in it stored."""
        value = Value.of(given, FoundFiles(storing=True))
        if not value.files:
            return value
        stored = [await self.put_file(file, source) for file in value.files]
        return value.model_copy(update={"files": stored})

    async def put_receipt(self, name: str, content: bytes) -> None:
        # Inline, so that nothing else runs between a call's end and its receipt.
        self.store.write(f"receipts/{name}", content, durably=False)

    async def get_receipt(self, name: str) -> bytes | None:
        return self.store.read(f"receipts/{name}")


def _key(blob: str) -> str:
    digits = bytes.fromhex(blob.removeprefix("sha256:")).hex()  # nothing but hex reaches a path
    return f"blobs/{digits[:2]}/{digits}"
