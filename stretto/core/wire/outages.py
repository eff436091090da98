"""Waiting out an outage, of Temporal or of the blob store."""

import asyncio
import math
import time

from temporalio.service import RPCError

MAX_OUTAGE = 300
"""Seconds for which a client waits for a server that is down."""
_PASSING = "UNAVAILABLE DEADLINE_EXCEEDED CANCELLED RESOURCE_EXHAUSTED UNKNOWN INTERNAL".split()  # noqa: SIM905


class Outage:
    """Failures that follow each other within a minute are one outage."""

    def __init__(self) -> None:
        self._since = self._last = -math.inf

    @property
    def ongoing(self) -> bool:
        return time.monotonic() - self._last < 60

    def end(self) -> None:
        self._last = -math.inf

    async def wait(
        self, error: Exception, patience: float = MAX_OUTAGE, began: float = math.inf
    ) -> None:
        """Pauses before the next try, or raises `error` if waiting won't help or has lasted."""
        now = time.monotonic()
        self._since, self._last = self._since if self.ongoing else min(began, now), now
        lasting = isinstance(error, RPCError) and error.status.name not in _PASSING
        if lasting or now - self._since > patience:
            raise error
        await asyncio.sleep(min(0.1 + now - self._since, 1))
