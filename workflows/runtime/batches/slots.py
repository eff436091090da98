"""A map's `concurrency` under `within=`: all rows start, and each holds a slot only to work."""

import asyncio
from contextvars import ContextVar


class Slot:
    """That of one row or shard. Its calls share it, and the last to end gives it back."""

    def __init__(self, room: asyncio.Semaphore) -> None:
        self._room, self._taking = room, asyncio.Lock()
        self._users, self._held = 0, False

    async def __aenter__(self) -> None:
        self._users += 1
        try:
            async with self._taking:
                self._held = self._held or await self._room.acquire()
        except asyncio.CancelledError:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if self._held and not self._users:
            self._held = False
            self._room.release()


SLOTS: ContextVar[tuple[Slot, ...]] = ContextVar("slots", default=())
"""Those of the rows that this task is in, the outermost first."""


def work_in(room: asyncio.Semaphore | None) -> None:
    """From now on, this task's calls need a slot there."""
    if room:
        SLOTS.set((*SLOTS.get(), Slot(room)))
