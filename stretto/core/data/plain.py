"""Plain data: the model that definitions and messages build on, JSON text and digests."""

import hashlib
import json
from annotationlib import Format, get_annotations
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field

Json = Any
"""A value made only of dicts, lists, strings, numbers, booleans and None."""

Schema = dict[str, Any]
"""A JSON Schema."""


class Data(BaseModel):
    """A frozen record that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Pydantic would deep-copy a default of [] or {} for each record, which is far slower.
        for name in get_annotations(cls, format=Format.FORWARDREF):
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


def whole_text(value: Any) -> Any:
    """With U+FFFD for each half of a character that stands alone, in any string or key."""
    if isinstance(value, str):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if type(value) is dict:
        return {whole_text(key): whole_text(part) for key, part in value.items()}
    return type(value)(map(whole_text, value)) if type(value) in (list, tuple) else value


def distinct_names(names: Iterable[str], clean: Callable[[str], str]) -> dict[str, str]:
    """Each name cleaned. One that cleaning makes the same as another gets a hash of itself."""
    cleaned = {name: clean(name) for name in names}
    count = Counter(cleaned.values())
    return {
        name: short if short == name or count[short] == 1 else f"{short[:55]}-{digest(name)[:8]}"
        for name, short in cleaned.items()
    }
