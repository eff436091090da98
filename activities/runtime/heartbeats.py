"""Tells Temporal that a call is alive, and readers on other hosts what it has said."""

import asyncio
import time
from collections.abc import Callable

from temporalio import activity

from stretto.activities.runtime.call import Call


class Heart:
    """Make it in an activity. Beats as the call asks, and each `interval` if there is news."""

    def __init__(self, call: Call, interval: Callable[[], float]) -> None:
        self._call, self._interval = call, interval
        self._beaten_at = time.monotonic()
        self._wait()

    def stop(self) -> None:
        self._timer.cancel()

    def _wait(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval(), self._beat)

    def _beat(self) -> None:
        self._wait()
        stream = self._call.stream
        if stream.fresh or time.monotonic() - self._beaten_at > 0.9 * self._call.note.pulse:
            activity.heartbeat(*stream.details())
            self._beaten_at = time.monotonic()
