"""What the calls on one worker share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from typing import Any, TypeVar, cast

from pydantic import SecretStr

from stretto.activities.storage.blobs import Blobs
from stretto.core.data.secrets import Secrets
from stretto.core.data.settings import Settings
from stretto.core.steps.catalog import Catalog

_Service = TypeVar("_Service")


class Services:
    def __init__(self, settings: Settings, blobs: Blobs, catalog: Catalog | None = None) -> None:
        self.catalog = catalog or Catalog()
        self.settings = settings
        self.blobs = blobs
        self.deps: object = None
        self.secrets = Secrets()
        for key in _model_keys(settings):  # a function may give one away before any model call
            self.secrets.add(key)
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
        await self.blobs.patiently(self.blobs.sync)


def _model_keys(settings: Settings) -> Iterator[str]:
    providers = settings.providers.values()
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", *(p.api_key_env for p in providers)):
        yield os.environ.get(variable or "", "").strip()
    yield from (p.api_key.get_secret_value() for p in providers if isinstance(p.api_key, SecretStr))
