"""What the calls on one worker share."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, TypeVar, cast

from stretto.activities.blobs import Blobs
from stretto.activities.secrets import Secrets
from stretto.core.settings import Settings

_Service = TypeVar("_Service")


class Services:
    def __init__(self, settings: Settings, blobs: Blobs) -> None:
        self.settings = settings
        self.blobs = blobs
        self.secrets = Secrets()
        self._made: dict[object, Any] = {}
        self._closing = AsyncExitStack()

    def get(self, kind: Callable[[Services], _Service]) -> _Service:
        """The worker's one instance of `kind`, made on first use. Any `aclose` runs at the end."""
        if kind not in self._made:
            made = self._made[kind] = kind(self)
            if hasattr(made, "aclose"):
                self._closing.push_async_callback(made.aclose)
        return cast(_Service, self._made[kind])

    async def aclose(self) -> None:
        await self._closing.aclose()
        self._made.clear()
