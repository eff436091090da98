"""Keeps large payloads out of history, in the blob store."""

import asyncio
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    ExternalStorage,
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverSelectContext,
    StorageDriverStoreContext,
)

from stretto.activities.blobs import Blobs
from stretto.core.payloads import INLINE, MISSING, SMALL
from stretto.core.settings import default_home
from stretto.workers.server import private_home

_FOREIGN = 256 * 1024
"""The SDK's own threshold, for payloads that aren't Stretto's or that a codec has wrapped."""


def open_blobs(location: str | Path | None = None, home: Path | None = None) -> Blobs:
    """The store at `location`, or else at STRETTO_BLOBS, or else in the home folder."""
    location = location or os.environ.get("STRETTO_BLOBS")
    return Blobs(location or private_home(home or default_home()) / "store")


def with_blobs(converter: DataConverter, blobs: Blobs) -> DataConverter:
    """A converter that already has external storage keeps its own."""
    if converter.external_storage:
        return converter
    driver = _Driver(blobs)

    def select(context: StorageDriverSelectContext, payload: Payload) -> StorageDriver | None:
        limit = int(payload.metadata[INLINE]) if INLINE in payload.metadata else _FOREIGN
        return driver if payload.ByteSize() > limit else None

    storage = ExternalStorage([driver], driver_selector=select, payload_size_threshold=SMALL)
    return dataclasses.replace(converter, external_storage=storage)


class _Driver(StorageDriver):
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def name(self) -> str:
        return "stretto"

    async def store(
        self, context: StorageDriverStoreContext, payloads: Sequence[Payload]
    ) -> list[StorageDriverClaim]:
        stored = (payload.SerializeToString(deterministic=True) for payload in payloads)
        return [StorageDriverClaim({"blob": await self._blobs.put(each)}) for each in stored]

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        return [await self._payload(claim.claim_data["blob"]) for claim in claims]

    async def _payload(self, blob: str) -> Payload:
        stored = await asyncio.to_thread(self._blobs.read, blob)
        if stored is None:
            # Raising here would have Temporal retry the workflow task for ever.
            metadata = {"encoding": b"json/plain", MISSING: blob.encode()}
            return Payload(metadata=metadata, data=b"null")
        return Payload.FromString(stored)
