"""What the calls on one worker share."""

import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, cast

from pydantic import SecretStr

from stretto.activities.storage.blobs import Blobs
from stretto.core.data.secrets import Secrets
from stretto.core.data.settings import Settings
from stretto.core.steps.catalog import Catalog


class Services:
    def __init__(self, settings: Settings, blobs: Blobs, catalog: Catalog | None = None) -> None:
        self.catalog = catalog or Catalog()
        self.settings = settings
        self.blobs = blobs
        self.deps: object = None
        self.turn_waits: Callable[[str], None] = lambda conversation: None
        """Told each time that a turn of this conversation finds an earlier one still open."""
        self.unpriced: dict[str, str] = {}
        """The model that a run under a budget in USD has reported without a price, by lineage."""
        self.without_batches: set[str] = set()
        """The base URLs at which no batch API was found."""
        self.acting: set[object] = set()
        """Stopped calls whose sync effect runs on, until it has ended and has its receipt."""
        self.secrets = Secrets()
        # A function may give one away before any model call.
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            self.secrets.add(os.environ.get(name, "").strip())
        for entry in settings.providers.values():
            self.secrets.add(os.environ.get(entry.api_key_env or "", "").strip())
            for name, value in [("key", entry.api_key), *entry.headers.items()]:
                if isinstance(value, SecretStr):
                    self.secrets.note(name, value.get_secret_value().strip())
        self._made: dict[object, Any] = {}
        self._closing = AsyncExitStack()

    def get[Service](self, kind: Callable[[Services], Service]) -> Service:
        """The worker's one instance of `kind`, made on first use. Any `aclose` runs at the end."""
        if kind not in self._made:
            made = self._made[kind] = kind(self)
            if hasattr(made, "aclose"):
                self._closing.push_async_callback(made.aclose)
        return cast(Service, self._made[kind])

    async def aclose(self) -> None:
        await self._closing.aclose()
        self._made.clear()
        await self.blobs.patiently(self.blobs.sync)
