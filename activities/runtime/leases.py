"""A note in the blob store that tells other workers that a call is being made."""

import asyncio
import contextlib
import time
import uuid

from stretto.activities.storage.blobs import Blobs
from stretto.activities.storage.stores import StoreFailed

TERM = 4.5
"""Under the heartbeat timeout, so that a dead worker's lease is over when its call is handed on."""
_RENEWAL = 1.5
_SECOND_LOOK = 0.1


class Lease:
    """A call's first delivery writes none until its first renewal, so a short call needs none."""

    def __init__(self, blobs: Blobs, receipt: str) -> None:
        self._blobs, self._key = blobs, f"{receipt}.lease"
        self._mine = b""
        self._timer: asyncio.TimerHandle | None = None
        self._writing: asyncio.Task[None] | None = None

    async def is_taken(self) -> bool:
        asked_at = time.time()
        found = await self._blobs.noted(self._key)
        return found not in (b"", self._mine) and abs(asked_at - float(found.split()[0])) < TERM

    async def claim(self) -> bool:
        """Of workers that claim it together, the last to write gets it."""
        await self._blobs.note(self._key, self._fresh())
        await asyncio.sleep(_SECOND_LOOK)
        if await self._blobs.noted(self._key) != self._mine:
            self._mine = b""
        return bool(self._mine)

    def keep(self, first_within: float | None = None) -> None:
        """Renews it until `end`, whatever becomes of the activity."""
        delay = _RENEWAL if first_within is None else min(first_within, _RENEWAL)
        self._timer = asyncio.get_running_loop().call_later(delay, self._renew)

    def end(self, *, release: bool) -> None:
        """A released lease lets the next try begin at once."""
        if self._timer:
            self._timer.cancel()
        if release and self._mine:
            self._write(b"")

    def _renew(self) -> None:
        self._write(self._fresh())
        self.keep()

    def _fresh(self) -> bytes:
        self._mine = f"{time.time():.3f} {uuid.uuid4().hex}".encode()
        return self._mine

    def _write(self, text: bytes) -> None:
        if not self._blobs.note_now(self._key, text):
            if self._writing:
                self._writing.cancel()
            self._writing = asyncio.create_task(self._write_later(text))

    async def _write_later(self, text: bytes) -> None:
        with contextlib.suppress(StoreFailed):  # the receipt's failure is reported
            await self._blobs.note(self._key, text)
