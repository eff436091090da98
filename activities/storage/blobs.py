"""The blob store: large values, files and transcripts, named by their content.

It also holds receipts, which are small notes named by the call that wrote them.
"""

import asyncio
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakValueDictionary

from temporalio import activity

from stretto.activities.storage.sealing import Sealing
from stretto.activities.storage.stores import Folder, Store, StoreFailed
from stretto.core.data import files
from stretto.core.data.errors import DefinitionError
from stretto.core.data.files import File, FoundFiles
from stretto.core.data.limits import check_depth
from stretto.core.data.plain import Json, blob_id, digest
from stretto.core.data.secrets import Secrets
from stretto.core.data.values import Value
from stretto.core.wire.outages import Outage

COMMAND_PATIENCE = 10.0
WORKER_PATIENCE = 600.0
"""Seconds of an outage that are waited out. A worker may be holding answers that were paid for."""

_SYNC_AFTER, _WARN_AFTER = 0.2, 3

log = logging.getLogger("stretto")
in_call = ContextVar("stretto_in_call", default=False)
"""Also true in a call that has started ahead of its activity."""


class _Writes(asyncio.Lock):
    """Those to one key."""

    next_at = 0.0


class Blobs:
    def __init__(self, location: str | Path | Store) -> None:
        self.store = open_store(location) if isinstance(location, str | Path) else location
        self.location = self.store.location
        self.sealing = Sealing()
        self.patience = COMMAND_PATIENCE
        self.namespaces: set[str] = set()
        """Those that this process has entered in the store's list of its users."""
        self._outage, self._quiet_until = Outage(), 0.0
        self._writes: WeakValueDictionary[object, _Writes] = WeakValueDictionary()
        self._unsynced: list[str] = []
        self._listing, self._syncing = threading.Lock(), threading.Lock()
        files.readers.pop(self.location, None)  # the latest to be opened is asked first
        files.readers[self.location] = self.read

    def read(self, blob: str) -> bytes | None:
        """Blocks. A damaged blob counts as missing."""
        for key in self.keys_of(blob):
            if (content := self.read_at(key)) is not None:
                if blob_id(content) == blob:
                    return content
                log.warning("blob %s in %s is damaged", blob, self.location)
        return None

    def read_at(self, key: str) -> bytes | None:
        """Blocks. A plain blob is never opened, since a user's file may look like a sealed one."""
        content = self.store.read(key)
        plain = key.startswith("blobs/") and key.count("/") == 2
        return content if plain or content is None else self.sealing.open(content) or b""

    def keys_of(self, blob: str) -> list[str]:
        return [f"blobs/{name}" for name in self.sealing.names(blob)]

    async def find(self, blob: str) -> bytes | None:
        return await self.patiently(self.read, blob)

    async def get(self, blob: str) -> bytes:
        content = await self.find(blob)
        if content is None:
            raise files.missing_blob(blob)
        return content

    async def put(self, content: bytes) -> str:
        """Returns once the bytes would survive a power cut."""
        blob = blob_id(content) if len(content) < 2**16 else await self.patiently(blob_id, content)
        await self._write(self.keys_of(blob)[0], content, unchanging=True)
        return blob

    async def put_file(
        self, file: File, source: str | None = None, secrets: Secrets | None = None
    ) -> File:
        """The file as a bare reference, its content being in the store without `secrets`."""
        if file.unstored:
            if secrets and secrets.distinctive:
                file = await self.patiently(_scrubbed, file, secrets)
            await self.put(file.read_bytes())
        fields = {"path": file.path, "media_type": file.media_type, "size": file.size}
        return File.model_validate({**fields, "blob": file.blob, "source": file.source or source})

    async def put_value(
        self, given: Any, source: str | None = None, secrets: Secrets | None = None
    ) -> Value:
        """Anything that a user gave or returned, with the files in it stored."""
        value = Value.of(given, FoundFiles(storing=True))
        check_depth(value.data)
        if not value.files:
            return value
        stored = [await self.put_file(file, source, secrets) for file in value.files]
        pairs = zip(value.files, stored, strict=True)
        scrubbed = {old.blob: new for old, new in pairs if old.blob != new.blob}
        data = _renamed(value.data, scrubbed) if scrubbed else value.data
        return value.model_copy(update={"files": stored, "data": data})

    def note_now(self, key: str, content: bytes) -> bool:
        """Writes a receipt before anything else can run, if that needs no waiting.

        History is about to hold the same, so the receipt reaches the disk in the background.
        """
        if self.store.remote or self.sealing.codec:
            return False
        try:
            self.store.write(key, self.sealing.seal(content), durably=False)
        except StoreFailed:
            return False
        with self._listing:
            self._unsynced.append(key)
            if len(self._unsynced) == 1:
                (timer := threading.Timer(_SYNC_AFTER, self.sync)).daemon = True
                timer.start()
        return True

    def sync(self) -> None:
        """Blocks until all that `note_now` wrote would survive a power cut."""
        with self._syncing:
            with self._listing:
                keys, self._unsynced = self._unsynced, []
            if isinstance(self.store, Folder):
                self.store.sync(keys)

    async def note(self, key: str, content: bytes) -> None:
        """Returns once the note would survive a power cut."""
        await self._write(key, content, unchanging=False)

    async def _write(self, key: str, content: bytes, *, unchanging: bool) -> None:
        """Keeps to the store's gap between writes to one key."""
        loop = asyncio.get_running_loop()
        async with (writes := self._writes.setdefault((loop, key), _Writes())):
            if (wait := writes.next_at - loop.time()) > 0:
                if unchanging:
                    return
                await asyncio.sleep(wait)
            seal = self.sealing.seal
            await self.patiently(lambda: self.store.write(key, seal(content), durably=True))
            if gap := self.store.write_gap:
                writes.next_at = loop.time() + gap
                loop.call_later(gap, lambda: writes)  # remembered for that long

    async def noted(self, key: str) -> bytes:
        """Empty if there is no such note. From a folder, a thread would cost more than the read."""
        if not self.store.remote and not self.sealing.codec:
            with contextlib.suppress(StoreFailed):
                return self.read_at(key) or b""
        return await self.patiently(self.read_at, key) or b""

    async def patiently[T](self, operation: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Carries out a blocking operation of the store, and waits out an outage."""
        work, began = functools.partial(operation, *arguments, **options), time.monotonic()
        if not (self.sealing.loop and self.sealing.loop.is_running()):
            self.sealing.loop = asyncio.get_running_loop()
        # Temporal repeats a workflow task that waits, so those share the outage's clock.
        working = in_call.get() or activity.in_activity()
        outage = Outage() if working else self._outage
        while True:
            try:
                done = await asyncio.get_running_loop().run_in_executor(threads(), work)
            except StoreFailed as failure:
                if not (failure.passing or working):
                    raise
                # Not at once: a bucket may refuse a write for following another worker's.
                lasts = time.monotonic() > max(began + _WARN_AFTER, self._quiet_until)
                if lasts and failure.passing and self.patience > COMMAND_PATIENCE:
                    self._quiet_until = time.monotonic() + 60
                    log.warning("waiting up to %g s: %s", self.patience, failure)
                await outage.wait(failure, self.patience, began)
            else:
                self._outage.end()
                return done


def _scrubbed(file: File, secrets: Secrets) -> File:
    clean = secrets.scrub_file(content := file.read_bytes())
    return file if clean == content else File.from_bytes(file.path, clean, file.media_type)


def _renamed(data: Json, files: dict[str, File]) -> Json:
    """With each reference to one of these blobs pointing to its file instead."""
    if isinstance(data, list):
        return [_renamed(each, files) for each in data]
    if not isinstance(data, dict):
        return data
    if isinstance(blob := data.get("blob"), str) and blob in files:
        return data | {"blob": files[blob].blob, "size": files[blob].size}
    return {name: _renamed(each, files) for name, each in data.items()}


@functools.cache
def threads() -> ThreadPoolExecutor:
    """Apart from asyncio's own few, which a slow store would take from name look-ups."""
    return ThreadPoolExecutor(32, "stretto-blobs")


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
