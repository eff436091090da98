"""Stretto's messages as Temporal payloads: plain JSON, whatever converter the client has."""

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from stretto.core.data.errors import DefinitionError
from stretto.core.data.files import missing_blob
from stretto.core.data.plain import whole_text

INLINE = "stretto-inline"
"""Metadata: the size up to which this payload stays in history rather than in a blob."""
MISSING = "stretto-missing"
"""Metadata of the stand-in for a payload whose blob is gone."""
SEALED = b"binary/stretto-sealed"
"""The encoding of an encrypted payload."""
KEY_VARIABLE = "STRETTO_ENCRYPTION_KEY"

SMALL = 4096
"""Hundreds of calls are scheduled in one message to Temporal, which must stay under 4 MB."""
FOREIGN = 256 * 1024
"""The SDK's own threshold, for payloads that name none."""
MEDIUM = 16_384
"""For a few calls in a short history, where a blob would only cost two writes to disk."""
LARGE = 1_500_000
"""A run's input and result stay readable to plain clients up to nearly Temporal's 2 MB."""


def pack(model: BaseModel, *, inline: int = SMALL, whole: bool = False) -> RawValue:
    """Leaves out fields that have their default, unless `whole`."""
    try:
        data = model.__pydantic_serializer__.to_json(model, exclude_defaults=not whole)
    except PydanticSerializationError:  # half a character, as in instructions read from a file
        data = to_json(whole_text(model.model_dump(mode="json", exclude_defaults=not whole)))
    return payload_of(data, inline)


def payload_of(json: bytes, inline: int = SMALL) -> RawValue:
    payload = encoded_as(b"json/plain", json)
    payload.metadata[INLINE] = b"%d" % inline
    return RawValue(payload)


def encoded_as(encoding: bytes, data: bytes) -> Payload:
    payload = Payload(data=data)
    payload.metadata["encoding"] = encoding  # the constructor is three times slower at this
    return payload


def is_packed(*arguments: object) -> bool:
    """Whether these are one payload of ours, and not something that a person typed."""
    match arguments:
        case [RawValue(payload=payload)]:
            return INLINE in payload.metadata or MISSING in payload.metadata
    return False


def can_be_stored(given: object) -> bool:
    """Other clients can send what we couldn't write again, such as half a surrogate pair."""
    try:
        to_json(given)
    except ValueError:
        return False
    return True


def content(payload: Payload | RawValue) -> bytes:
    payload = payload.payload if isinstance(payload, RawValue) else payload
    if MISSING in payload.metadata:
        raise missing_blob(payload.metadata[MISSING].decode())
    if payload.metadata.get("encoding") == SEALED:
        raise missing_key()
    return payload.data


def missing_key() -> DefinitionError:
    return DefinitionError(
        f"this run is encrypted with a key that is not in {KEY_VARIABLE}. Add its key there, "
        "for every client and worker; several are separated by commas, newest first."
    )


def unpack[Model: BaseModel](kind: type[Model], payload: Payload | RawValue) -> Model:
    return kind.model_validate_json(content(payload))
