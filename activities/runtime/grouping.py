"""On a busy worker, the calls of one workflow report their ends in groups.

One by one, each end would cost a workflow task, which is more than the call itself. Receipts wait
for no group, so a crash loses no answer.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_BUSY, _LARGEST = 16, 50
"""Among fewer calls than the first, none waits."""
_GAP, _PATIENCE = 0.15, 0.5
"""A group waits while others follow within the first, and for about the second at most."""


class Groups:
    def __init__(self) -> None:
        self._calls: Counter[str | None] = Counter()
        self._forming: dict[str | None, list[asyncio.Event]] = {}
        self._strain, self._measured_at = 0.0, (time.monotonic(), time.process_time())

    @asynccontextmanager
    async def leaving_together(self, workflow: str | None) -> AsyncIterator[None]:
        """Around the wait for a call's end. Calls leave in the order in which they ended."""
        self._calls[workflow] += 1
        try:
            yield
            if workflow in self._forming or self._calls[workflow] >= _BUSY:
                group = self._forming.setdefault(workflow, [])
                group.append(released := asyncio.Event())
                if len(group) == 1 or len(group) >= min(self._calls[workflow], _LARGEST):
                    self._look(workflow, group, 0, time.monotonic() + _PATIENCE)
                if not released.is_set():
                    await released.wait()
                    return
            await asyncio.sleep(0)  # behind those that were just released
        finally:
            self._calls[workflow] -= 1
            if not self._calls[workflow]:
                del self._calls[workflow]

    def _look(self, workflow: str | None, group: list[asyncio.Event], seen: int, by: float) -> None:
        loop, full = asyncio.get_running_loop(), min(self._calls[workflow], _LARGEST)
        if seen < len(group) < full and time.monotonic() < by:
            loop.call_later(_GAP * self.strained(), self._look, workflow, group, len(group), by)
        elif self._forming.get(workflow) is group:
            for each in self._forming.pop(workflow):
                each.set()

    def strained(self) -> float:
        """From 0 to 1. Waiting costs nothing while the processor is the limit, and only then."""
        now, (then, used) = time.monotonic(), self._measured_at
        if now - then > 0.2:
            self._measured_at = now, time.process_time()
            self._strain = min(1, (self._measured_at[1] - used) / (now - then)) ** 2
        return self._strain
