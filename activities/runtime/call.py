"""One call in progress, as the code that carries it out sees it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from stretto.activities.runtime.deltas import Stream
from stretto.activities.runtime.services import Services
from stretto.core.data.errors import timed_out
from stretto.core.data.plain import digest
from stretto.core.data.usage import NOTHING, Spend
from stretto.core.wire.calls import CallNote


class Call:
    """A handler is `async def (request, call)`. It returns its answer or raises a `StepError`.

    It is cancelled like any task. Heartbeats, retries and receipts happen around it.
    """

    def __init__(self, note: CallNote, services: Services) -> None:
        self.note = note
        self.services = services
        self.stream = Stream(note, services)
        self.cancelled = threading.Event()
        self.answered = False
        """Set once only storing is left to do. A cancellation then waits for that."""
        self.meter: Callable[[], Spend] = lambda: NOTHING
        """Says what the call has cost so far. It is read however the call ends."""

    @property
    def idempotency_key(self) -> str:
        return digest(self.note.name)

    def timed(self) -> AbstractAsyncContextManager[None]:
        """Applies the step's timeout. Enter it after any queueing, which uses up none of it."""
        return nullcontext() if self.note.timeout is None else self._within(self.note.timeout)

    @asynccontextmanager
    async def _within(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds) as clock:
                yield
        except TimeoutError:
            if not clock.expired():
                raise
            self.cancelled.set()
            raise timed_out(seconds) from None
