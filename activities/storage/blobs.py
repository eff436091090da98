"""The blob store: large values, files and transcripts, named by their content.

It also holds receipts, which are small notes named by the call that wrote them.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from temporalio import activity

from stretto.activities.storage.stores import Folder, Store, StoreFailed
from stretto.core.data import files
from stretto.core.data.errors import DefinitionError
from stretto.core.data.files import File, FoundFiles
from stretto.core.data.limits import check_depth
from stretto.core.data.plain import blob_id, digest
from stretto.core.data.values import Value
from stretto.core.wire.outages import Outage

_T = TypeVar("_T")

COMMAND_PATIENCE = 10.0
WORKER_PATIENCE = 600.0
"""Seconds of an outage that are waited out. A worker may be holding answers that were paid for."""

log = logging.getLogger("stretto")


class Blobs:
    def __init__(self, location: str | Path | Store) -> None:
        self.store = open_store(location) if isinstance(location, str | Path) else location
        self.location = self.store.location
        self.patience = COMMAND_PATIENCE
        self.namespaces: set[str] = set()
        """Those that this process has entered in the store's list of its users."""
        self._outage, self._quiet_until = Outage(), 0.0
        files.readers.pop(self.location, None)  # the latest to be opened is asked first
        files.readers[self.location] = self.read

    def read(self, blob: str) -> bytes | None:
        """Blocks. A damaged blob counts as missing."""
        content = self.store.read(blob_key(blob))
        if content is not None and blob_id(content) != blob:
            log.warning("blob %s in %s is damaged", blob, self.location)
            return None
        return content

    async def find(self, blob: str) -> bytes | None:
        return await self.patiently(self.read, blob)

    async def get(self, blob: str) -> bytes:
        content = await self.find(blob)
        if content is None:
            raise files.missing_blob(blob)
        return content

    async def put(self, content: bytes) -> str:
        """Returns once the bytes would survive a power cut."""
        return await self.patiently(self._put, content)

    def _put(self, content: bytes) -> str:
        blob = blob_id(content)
        self.store.write(blob_key(blob), content, durably=True)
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
        check_depth(value.data)
        if not value.files:
            return value
        stored = [await self.put_file(file, source) for file in value.files]
        return value.model_copy(update={"files": stored})

    def note_now(self, key: str, content: bytes) -> bool:
        """Writes a receipt before anything else can run, if that needs no waiting."""
        if self.store.remote:
            return False
        try:
            self.store.write(key, content, durably=False)
        except StoreFailed:
            return False
        return True

    async def note(self, key: str, content: bytes) -> None:
        if not self.note_now(key, content):
            await self.patiently(self.store.write, key, content, durably=False)

    async def noted(self, key: str) -> bytes:
        """Empty if there is no such note. From a folder, a thread would cost more than the read."""
        if not self.store.remote:
            with contextlib.suppress(StoreFailed):
                return self.store.read(key) or b""
        return await self.patiently(self.store.read, key) or b""

    async def patiently(self, operation: Callable[..., _T], *arguments: Any, **options: Any) -> _T:
        """Carries out a blocking operation of the store, and waits out an outage."""
        work, began = functools.partial(operation, *arguments, **options), time.monotonic()
        # Temporal repeats a workflow task that waits, so those share the outage's clock.
        outage = Outage() if activity.in_activity() else self._outage
        while True:
            try:
                done = await asyncio.get_running_loop().run_in_executor(_threads(), work)
            except StoreFailed as failure:
                if not (failure.passing or activity.in_activity()):
                    raise
                if not outage.ongoing and time.monotonic() > self._quiet_until:
                    self._quiet_until = time.monotonic() + 60
                    if failure.passing and self.patience > COMMAND_PATIENCE:
                        log.warning("waiting up to %g s: %s", self.patience, failure)
                await outage.wait(failure, self.patience, began)
            else:
                self._outage.end()
                return done


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """Apart from asyncio's own few, which a slow store would take from name look-ups."""
    return ThreadPoolExecutor(32, "stretto-blobs")


def blob_key(blob: str) -> str:
    digits = bytes.fromhex(blob.removeprefix("sha256:")).hex()  # nothing but hex reaches a path
    return f"blobs/{digits[:2]}/{digits}"


@functools.lru_cache(maxsize=256)
def receipts_folder(lineage: str) -> str:
    return f"receipts/{digest(lineage)}"  # hashed, since whoever starts a run chooses it


def receipt_key(lineage: str, call: str) -> str:
    return f"{receipts_folder(lineage)}/{call if call.isalnum() else digest(call)}"


def open_store(location: str | Path) -> Store:
    if isinstance(location, Path) or "://" not in location:
        return Folder(Path(location))
    url = urlsplit(location)
    if url.scheme != "file":
        from stretto.activities.storage.buckets import Bucket

        return Bucket(location)
    if url.netloc not in ("", "localhost"):
        raise DefinitionError("a blob store's file URL needs three slashes: file:///mnt/blobs")
    return Folder(Path(unquote(url.path)))
