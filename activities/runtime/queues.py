"""First come, first served: this worker's queues for pools and providers."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from stretto.activities.runtime.services import Services


class Queue:
    def __init__(self, at_once: int | None, per_second: float | None) -> None:
        self._room = asyncio.Semaphore(at_once) if at_once else nullcontext()
        self._gap = 1 / per_second if per_second else 0.0
        self._front = asyncio.Lock()
        self._next_start = 0.0

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        async with self._room:
            if self._gap:
                async with self._front:
                    await asyncio.sleep(self._next_start - time.monotonic())
                    self._next_start = time.monotonic() + self._gap
            yield


class Queues:
    def __init__(self, services: Services) -> None:
        self._queues: dict[object, Queue] = {}

    def place(
        self, name: str, at_once: int | None, per_second: float | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Waits for room and for the next free start, and holds the room until the block ends."""
        if not at_once and not per_second:
            return nullcontext()
        key = name, at_once, per_second
        if key not in self._queues:
            self._queues[key] = Queue(at_once, per_second)
        return self._queues[key].place()
