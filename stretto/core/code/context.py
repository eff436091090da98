"""What a function step may know about the call it is in."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from stretto.core.data.plain import Json

Deps = TypeVar("Deps", covariant=True, default=object)


@dataclass(frozen=True)
class Context(Generic[Deps]):
    """Given to a `@step` function that has a parameter of this type."""

    run_id: str
    path: str
    idempotency_key: str
    """The same on every retry and resume of this call, and different for every other call."""
    attempt: int = 1
    deadline: float | None = None
    """The Unix time at which the nearest timeout ends this call."""
    values: dict[str, Json] = field(default_factory=dict)
    """What the caller passed as `context=`."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Set when the result is no longer wanted. A sync function can't be interrupted, so ask."""
    deps: Deps = field(default=cast(Any, None), repr=False)
    """The worker's `deps=`, such as a database pool. It is never stored, and a flow gets None."""

    @property
    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(0.0, self.deadline - time.time())
