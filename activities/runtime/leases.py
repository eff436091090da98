"""A note in the blob store that tells other workers that a call is being made, and its cost so far.

A thread renews it, so that it holds while its worker lives, even if a step blocks the event loop.
"""

import contextlib
import functools
import threading
import time
import uuid
from collections.abc import Callable
from typing import NamedTuple

from stretto.activities.storage.blobs import Blobs, threads
from stretto.activities.storage.stores import Folder, StoreFailed
from stretto.core.data.usage import NOTHING, Spend

TERM = 4.5
"""Under the heartbeat timeout, so that a dead worker's lease is over when its call is handed on."""
_RENEWAL = 1.5
_SECOND_LOOK = 0.1


class Holder(NamedTuple):
    alive: bool = False
    stopped: bool = False
    """Its call was stopped, but the function runs on."""
    spend: Spend = NOTHING
    """What no history has."""


class Lease:
    """Unless it is taken, none is written until its first renewal, so a short call needs none."""

    def __init__(self, blobs: Blobs, receipt: str, spent: Callable[[], Spend]) -> None:
        self._blobs, self._key, self._spent = blobs, f"{receipt}.lease", spent
        self._token, self._gap = uuid.uuid4().hex, blobs.store.write_gap
        self._exists = self._stopped = self._released = self._taken = False
        self._written_at = self.due = 0.0
        self._writing = threading.Lock()

    async def holder(self) -> Holder:
        asked_at = time.time()
        found = await self._blobs.noted(self._key)
        at, token, stopped, spend = (*(found.decode() or "0").split(maxsplit=3), "", "", "")[:4]
        self._exists |= bool(found)
        alive = token != self._token and abs(asked_at - float(at)) < TERM
        with contextlib.suppress(ValueError):  # format 1 has no spend
            return Holder(alive, stopped == "1", Spend.model_validate_json(spend))
        return Holder(alive)

    def take(self) -> bool | None:
        """At once, if nobody has held it. None where the store can't tell who was first."""
        if isinstance(store := self._blobs.store, Folder):
            with contextlib.suppress(StoreFailed):
                self._taken = store.create(self._key, self._text())
                return self._taken
        return None

    async def claim(self) -> bool:
        """Of workers that claim it together, the last to write gets it."""
        return await self._blobs.patiently(self._claim)

    def keep(self, first_within: float = _RENEWAL) -> None:
        """Renews it until `end`, whatever becomes of the activity."""
        self.due = time.monotonic() + min(first_within, _RENEWAL) + self._gap
        _kept().add(self)

    def stop(self) -> None:
        """The call is over for its workflow, but its function runs on."""
        self._stopped, self._spent = True, lambda: NOTHING
        self.renew()

    def end(self, release: bool, unrecorded: Spend = NOTHING) -> None:
        """A released lease lets the next try begin at once."""
        self._spent = lambda: unrecorded
        if self._taken and unrecorded == NOTHING and self._writing.acquire(blocking=False):
            _kept().discard(self)
            with contextlib.suppress(StoreFailed):
                self._blobs.store.remove(self._key)
        elif (release or self._taken) and (self._exists or unrecorded != NOTHING):
            self._released = True
            self.renew()
        else:
            _kept().discard(self)

    def renew(self) -> None:
        """At once, or as soon as the store takes another write."""
        self.due = self._written_at + self._gap
        if self.due <= time.monotonic() and self._writing.acquire(blocking=False):
            self.due, self._exists = time.monotonic() + _RENEWAL, True
            if self._released:
                _kept().discard(self)
            with contextlib.suppress(RuntimeError):  # the process is exiting
                threads().submit(self._write).add_done_callback(lambda _: self._writing.release())

    def _claim(self) -> bool:
        self._exists = True
        self._write()
        time.sleep(_SECOND_LOOK)
        return self._token.encode() in (self._blobs.store.read(self._key) or b"")

    def _write(self) -> None:
        self._blobs.store.write(self._key, self._text(), durably=False)
        self._written_at = time.monotonic()

    def _text(self) -> bytes:
        at = time.time() - (TERM - self._gap if self._released else 0)
        spend = self._spent().model_dump_json(exclude_defaults=True)
        return f"{at:.3f} {self._token} {self._stopped:d} {spend}".encode()


@functools.cache
def _kept() -> set[Lease]:
    """Of the whole process, since a function may outlive the worker that began it."""
    leases: set[Lease] = set()

    def renew() -> None:
        while True:
            time.sleep(0.1)
            for lease in list(leases):
                if lease.due <= time.monotonic():
                    lease.renew()

    threading.Thread(target=renew, name="stretto-leases", daemon=True).start()
    return leases
