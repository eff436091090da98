"""Keeps large payloads out of history, in the blob store."""

import dataclasses
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from temporalio.api.common.v1 import Payload
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.converter import (
    DataConverter,
    ExternalStorage,
    PayloadCodec,
    SerializationContext,
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverSelectContext,
    StorageDriverStoreContext,
    WithSerializationContext,
)
from temporalio.service import RPCError, RPCStatusCode

from stretto.activities.storage.blobs import Blobs
from stretto.core.data.errors import ServerError
from stretto.core.data.plain import digest
from stretto.core.data.settings import default_home
from stretto.core.wire.payloads import FOREIGN, INLINE, MISSING, SMALL
from stretto.workers.home import private_home

NAMESPACES = "namespaces"
TOO_LARGE = 2 * 2**20
"""Temporal refuses a payload above this. In an application's client, smaller ones stay its own."""


def open_blobs(location: str | Path | None = None, home: Path | None = None) -> Blobs:
    """The store at `location`, or else at STRETTO_BLOBS, or else in the home folder."""
    location = location or os.environ.get("STRETTO_BLOBS")
    return Blobs(location or private_home(home or default_home()) / "store")


async def enrol(blobs: Blobs, temporal: Client) -> None:
    """Notes in the store that this namespace uses it, for clean-up to spare what it needs."""
    name = temporal.namespace
    if name not in blobs.namespaces:
        await blobs.note(await namespace_key(temporal, name), name.encode())
        blobs.namespaces.add(name)


async def namespace_key(temporal: Client, name: str) -> str:
    """By its id, since every cluster has a "default"."""
    try:
        request = DescribeNamespaceRequest(namespace=name)
        found = await temporal.workflow_service.describe_namespace(request, retry=True)
    except RPCError as error:
        missing = error.status == RPCStatusCode.NOT_FOUND
        raise ServerError(
            f"can't use Temporal's namespace \"{name}\": {error.message.rstrip('.')}. "
            + ("Create it, or set TEMPORAL_NAMESPACE." if missing else "Check Temporal's settings.")
        ) from None
    return f"{NAMESPACES}/{digest(found.namespace_info.id)}"


def with_blobs(converter: DataConverter, blobs: Blobs, foreign: int = FOREIGN) -> DataConverter:
    """A converter that already has external storage keeps its own."""
    if converter.external_storage:
        return converter
    driver = _Driver(blobs)

    def select(context: StorageDriverSelectContext, payload: Payload) -> StorageDriver | None:
        limit = int(payload.metadata[INLINE]) if INLINE in payload.metadata else foreign
        return driver if payload.ByteSize() > limit else None

    storage = ExternalStorage([driver], driver_selector=select, payload_size_threshold=SMALL)
    if converter is DataConverter.default:
        return _Plain(external_storage=storage)
    codec = converter.payload_codec and _KeepingLimits(converter.payload_codec)
    return dataclasses.replace(converter, external_storage=storage, payload_codec=codec)


class _Plain(DataConverter):
    """The default converter with our driver, neither of which reads a context.

    The SDK would rebuild it for each payload, which is a tenth of a worker's CPU time.
    """

    def with_context(self, context: SerializationContext) -> Self:
        return self if self._is_unchanged else super().with_context(context)

    def _with_store_context(self, store_ctx: StorageDriverStoreContext) -> DataConverter:
        return self if self._is_unchanged else super()._with_store_context(store_ctx)

    @cached_property
    def _is_unchanged(self) -> bool:
        """A later plugin may have made a copy with parts of its own."""
        storage, default = self.external_storage, DataConverter.default
        return (
            self.payload_codec is None
            and self.payload_converter_class is default.payload_converter_class
            and self.failure_converter_class is default.failure_converter_class
            and (storage is None or all(type(each) is _Driver for each in storage.drivers))
        )


class _KeepingLimits(PayloadCodec, WithSerializationContext):
    """Storage sees only what a codec gives out, so each payload's limit is copied onto that."""

    def __init__(self, codec: PayloadCodec) -> None:
        self._codec = codec

    def with_context(self, context: SerializationContext) -> Self:
        if isinstance(self._codec, WithSerializationContext):
            return type(self)(self._codec.with_context(context))
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        encoded = await self._codec.encode(payloads)
        for plain, wrapped in zip(payloads, encoded, strict=False):
            if INLINE in plain.metadata:
                wrapped.metadata[INLINE] = plain.metadata[INLINE]
        return encoded

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self._codec.decode(payloads)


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
        stored = await self._blobs.find(blob)
        if stored is None:
            # Raising here would have Temporal retry the workflow task for ever.
            metadata = {"encoding": b"json/plain", MISSING: blob.encode()}
            return Payload(metadata=metadata, data=b"null")
        return Payload.FromString(stored)
