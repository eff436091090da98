"""Keeps large payloads out of history, in the blob store, and seals what stays there."""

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
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes as _SealedFailures,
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
from stretto.activities.storage.sealing import Sealing
from stretto.core.data.errors import DefinitionError, ServerError
from stretto.core.data.plain import digest
from stretto.core.data.settings import default_home
from stretto.core.wire.payloads import (
    FOREIGN,
    INLINE,
    MISSING,
    SEALED,
    SMALL,
    encoded_as,
    missing_key,
)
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
        key = await namespace_key(temporal, name)  # never sealed: it is for all who clean up
        await blobs.patiently(blobs.store.write, key, name.encode(), durably=True)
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
    """Seals with the keys of `blobs`, which in turn gets this converter's codec.

    A converter that already has external storage keeps its own.
    """
    codec, failures = converter.payload_codec, converter.failure_converter_class
    blobs.sealing.codec = theirs = codec.theirs if isinstance(codec, _Codec) else codec
    codec = _Codec(theirs, blobs.sealing) if theirs or blobs.sealing.keys else None
    if blobs.sealing.keys and failures is DefaultFailureConverter:
        failures = _SealedFailures
    driver = _Driver(blobs)

    def select(context: StorageDriverSelectContext, payload: Payload) -> StorageDriver | None:
        limit = int(payload.metadata[INLINE]) if INLINE in payload.metadata else foreign
        return driver if payload.ByteSize() > limit else None

    storage = ExternalStorage([driver], driver_selector=select, payload_size_threshold=SMALL)
    return dataclasses.replace(
        _Plain() if converter is DataConverter.default else converter,
        external_storage=converter.external_storage or storage,
        payload_codec=codec,
        failure_converter_class=failures,
    )


class _Plain(DataConverter):
    """The default converter with our driver and codec, none of which reads a context.

    The SDK would rebuild it for each payload, which is a tenth of a worker's CPU time. It is also
    slow to find that a payload has nothing to do with the blob store.
    """

    def with_context(self, context: SerializationContext) -> Self:
        return self if self._is_unchanged else super().with_context(context)

    def _with_store_context(self, store_ctx: StorageDriverStoreContext) -> DataConverter:
        return self if self._is_unchanged else super()._with_store_context(store_ctx)

    async def _external_store_payload_sequence(self, payloads: Sequence[Payload]) -> list[Payload]:
        if self._is_unchanged and all(each.ByteSize() < SMALL for each in payloads):
            return list(payloads)
        return await super()._external_store_payload_sequence(payloads)

    async def _external_retrieve_payload_sequence(
        self, payloads: Sequence[Payload]
    ) -> list[Payload]:
        if all(each.metadata.get("encoding") in (b"json/plain", SEALED) for each in payloads):
            return list(payloads)
        return await super()._external_retrieve_payload_sequence(payloads)

    async def _decode_payload_sequence(self, payloads: Sequence[Payload]) -> list[Payload]:
        if not self.payload_codec and any(map(_is_sealed, payloads)):
            raise missing_key()
        return await super()._decode_payload_sequence(payloads)

    @cached_property
    def _is_unchanged(self) -> bool:
        """A later plugin may have made a copy with parts of its own."""
        storage, codec, default = self.external_storage, self.payload_codec, DataConverter.default
        return (
            (codec is None or (isinstance(codec, _Codec) and not codec.theirs))
            and self.payload_converter_class is default.payload_converter_class
            and self.failure_converter_class in (DefaultFailureConverter, _SealedFailures)
            and (storage is None or all(type(each) is _Driver for each in storage.drivers))
        )


class _Codec(PayloadCodec, WithSerializationContext):
    """The user's own codec, if any, and then our keys, if any."""

    def __init__(self, theirs: PayloadCodec | None, sealing: Sealing) -> None:
        self.theirs, self._sealing = theirs, sealing

    def with_context(self, context: SerializationContext) -> Self:
        if isinstance(self.theirs, WithSerializationContext):
            return type(self)(self.theirs.with_context(context), self._sealing)
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        encoded = await self.theirs.encode(payloads) if self.theirs else list(payloads)
        if self._sealing.keys:
            encoded = [self._seal(each) for each in encoded]
        for plain, wrapped in zip(payloads, encoded, strict=False):
            if inline := plain.metadata.get(INLINE):  # storage sees only what a codec gives out
                wrapped.metadata[INLINE] = inline
        return encoded

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        opened = [self._open(each) if _is_sealed(each) else each for each in payloads]
        return await self.theirs.decode(opened) if self.theirs else opened

    def _seal(self, payload: Payload) -> Payload:
        return encoded_as(SEALED, self._sealing.encrypt(payload.SerializeToString()))

    def _open(self, payload: Payload) -> Payload:
        if (plain := self._sealing.decrypt(sealed := payload.data)) is None or plain is sealed:
            raise DefinitionError("an encrypted payload is damaged. Resume an export of its run.")
        return Payload.FromString(plain)


def _is_sealed(payload: Payload) -> bool:
    return payload.metadata.get("encoding") == SEALED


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
