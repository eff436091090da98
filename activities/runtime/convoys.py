"""On a busy worker, calls set out together and report back together.

One by one, each end would cost a workflow task, which is more than the call itself, and each start
would find the processor's caches cold. Receipts wait for no convoy, so a crash loses no answer.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_BUSY = 16
"""Among fewer calls than this, none waits."""
_LONGEST = 50
_WINDOW = 0.2


class Convoy:
    """Holds calls while others follow within `gap()` seconds, and for about `patience` at most."""

    def __init__(self, gap: Callable[[], float], patience: float) -> None:
        self.calls = 0
        """How many could come."""
        self._gap, self._patience = gap, patience
        self._waiting: list[asyncio.Future[None]] = []
        self._held = 0
        self._timer: asyncio.TimerHandle | None = None

    async def gather(self) -> None:
        """Calls go on in the order in which they came."""
        if not self._held and self.calls < _BUSY:
            return
        loop = asyncio.get_running_loop()
        self._waiting.append(turn := loop.create_future())
        if len(self._waiting) >= min(self.calls, _LONGEST):
            loop.call_soon(self._depart)  # not at once, or this call would overtake the others
        elif len(self._waiting) == 1:
            self._look(0, loop.time() + self._patience)
        self._held += 1
        try:
            await turn
        finally:
            self._held -= 1

    def _look(self, seen: int, latest: float) -> None:
        loop = asyncio.get_running_loop()
        if len(self._waiting) == seen or loop.time() >= latest:
            self._depart()
        else:
            self._timer = loop.call_later(self._gap(), self._look, len(self._waiting), latest)

    def _depart(self) -> None:
        if self._timer:
            self._timer.cancel()
        for turn in self._waiting:
            if not turn.done():
                turn.set_result(None)
        self._waiting.clear()


class Convoys:
    def __init__(self) -> None:
        self._strain, self._measured_at = 0.0, (time.monotonic(), time.process_time())
        self.outward = Convoy(lambda: 0.015 * self._strained(), patience=0.1)
        self._homeward: dict[str | None, Convoy] = {}

    @contextmanager
    def joined(self, workflow: str | None) -> Iterator[Convoy]:
        """Around a delivery. Gives the convoy in which it reports back to its workflow."""
        if (homeward := self._homeward.get(workflow)) is None:
            homeward = self._homeward[workflow] = Convoy(lambda: 0.15 * self._strained(), 0.5)
        homeward.calls += 1
        self.outward.calls += 1
        try:
            yield homeward
        finally:
            homeward.calls -= 1
            self.outward.calls -= 1
            if not homeward.calls:
                del self._homeward[workflow]

    def _strained(self) -> float:
        """From 0 to 1. Waiting costs nothing while the processor is the limit, and only then."""
        now, (then, used) = time.monotonic(), self._measured_at
        if now - then > _WINDOW:
            self._measured_at = now, time.process_time()
            self._strain = min(1, (self._measured_at[1] - used) / (now - then)) ** 2
        return self._strain
