"""Heartbeats, only as often as someone needs them: each is a commit, and Temporal Cloud bills it.

Temporal needs a few to know that the worker lives. Quick ones carry text to a reader in another
process, who asks for it with a note in the blob store, and bring a cancellation from there.
"""

import asyncio
import contextlib
import time
from collections.abc import Sized

from temporalio import activity

from stretto.activities.runtime.call import Call
from stretto.activities.storage.blobs import Blobs, receipts_folder, threads
from stretto.activities.storage.stores import StoreFailed
from stretto.core.wire.runs import PRIVATE_QUEUE

WATCH_TERM = 10.0
"""Seconds for which a reader's note holds."""
_SLOW, _QUICK = 5.5, 0.25
_SLACK = 4
"""Seconds by which a heartbeat may be late before Temporal hands its call on."""
_FEW = 8


async def ask_for_text(blobs: Blobs, lineage: str) -> None:
    """A reader that can't write to the store gets text with the slow heartbeats."""
    until = f"{time.time() + WATCH_TERM:.3f}".encode()
    with contextlib.suppress(StoreFailed):
        await asyncio.to_thread(blobs.store.write, _note(lineage), until, durably=False)


class Heartbeats:
    def __init__(self, blobs: Blobs, calls: Sized) -> None:
        self._store, self._calls = blobs.store, calls
        self._looks: dict[str, asyncio.Future[bool]] = {}
        self._stopping: set[str] = set()

    def expect_cancellation(self, name: str) -> None:
        """Of a call that may be on its way to this worker, and would miss a direct stop."""
        self._stopping.add(name)
        asyncio.get_running_loop().call_later(_SLOW, self._stopping.discard, name)

    def is_cancelled(self, name: str) -> bool:
        return name in self._stopping

    async def beat(self, call: Call, *, streams: bool) -> None:
        """Until it is cancelled."""
        note, info, beaten_at = call.note, activity.info(), time.monotonic()
        limit = info.heartbeat_timeout.total_seconds() if info.heartbeat_timeout else 0
        slow = min(_SLOW, max(limit - _SLACK, 1))
        # On a private queue, a race's end reaches its losers directly.
        races = note.pulse < 1 and not info.task_queue.startswith(PRIVATE_QUEUE)
        while True:
            pause = _QUICK if len(self._calls) <= _FEW else note.pulse
            await asyncio.sleep(min(pause, beaten_at + slow - time.monotonic()))
            urgent = races or note.name in self._stopping or time.monotonic() > beaten_at + slow
            if urgent or (streams and call.stream.fresh and await self._watched(note.lineage)):
                activity.heartbeat(*call.stream.details())
                beaten_at = time.monotonic()

    async def _watched(self, lineage: str) -> bool:
        """A run's calls share each look, and a slow store holds up no heartbeat."""
        if not (look := self._looks.get(lineage)):
            loop, kept = asyncio.get_running_loop(), 1 if self._store.remote else _QUICK / 2
            look = self._looks[lineage] = loop.run_in_executor(threads(), self._look, lineage)
            look.add_done_callback(lambda _: loop.call_later(kept, self._looks.pop, lineage))
        if not look.done():
            await asyncio.wait([look], timeout=_QUICK)
        return look.done() and look.result()

    def _look(self, lineage: str) -> bool:
        with contextlib.suppress(StoreFailed, ValueError):
            return float(self._store.read(_note(lineage)) or 0) > time.time()
        return False


def _note(lineage: str) -> str:
    return f"{receipts_folder(lineage)}/reader.lease"
