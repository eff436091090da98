"""First come, first served: this worker's queues for pools and providers."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stretto.activities.runtime.services import Services


class Queues:
    def __init__(self, services: Services) -> None:
        self._queues: dict[object, tuple[asyncio.Semaphore, asyncio.Lock]] = {}

    @asynccontextmanager
    async def place(
        self, name: str, at_once: int | None, per_second: float | None = None
    ) -> AsyncIterator[None]:
        """Waits for room and for the next free start, and holds the room until the block ends."""
        if (key := (name, at_once, per_second)) not in self._queues:
            self._queues[key] = asyncio.Semaphore(at_once or sys.maxsize), asyncio.Lock()
        room, front = self._queues[key]
        async with room:
            if per_second:
                await front.acquire()
                asyncio.get_running_loop().call_later(1 / per_second, front.release)
            yield
