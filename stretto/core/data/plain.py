"""Plain data: the model that definitions and messages build on, JSON text and digests."""

import hashlib
import json
from typing import Any, TypeAlias

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field

Json: TypeAlias = Any
"""A value made only of dicts, lists, strings, numbers, booleans and None."""

Schema: TypeAlias = dict[str, Any]
"""A JSON Schema."""


class Data(BaseModel):
    """A frozen record that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Pydantic would deep-copy a default of [] or {} for each record, which is far slower.
        for name in cls.__annotations__:
            if (default := vars(cls).get(name)) in ([], {}):
                setattr(cls, name, Field(default_factory=type(default)))


_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(*parts: Json) -> str:
    """A short hash that is the same for equal JSON values, in any process."""
    return hashlib.sha256(_canonical(parts).encode()).hexdigest()[:24]


def blob_id(content: bytes) -> str:
    """The name of these bytes in a blob store. Export and clean-up find blobs by this form."""
    return "sha256:" + hashlib.sha256(content).hexdigest()


def as_text(value: Json) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else pydantic_core.to_json(value).decode()
