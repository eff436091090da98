"""How far a batch has come."""

import time
from collections import deque
from datetime import timedelta

from stretto.core.data.plain import Json

_WINDOW = 30


class Progress:
    def __init__(self, rows: int, unfinished: int) -> None:
        self.rows = rows
        self.ended = 0
        self.failed = 0
        self.cost_usd: float | None = 0.0
        self.waiting = ""
        """What holds the batch up."""
        self._left = unfinished
        self._history = deque([(time.monotonic(), unfinished)], maxlen=_WINDOW)

    def add(self, row: dict[str, Json], *, new: bool) -> None:
        self.ended += 1
        self.failed += row["status"] != "completed"
        cost = row["cost_usd"]
        self.cost_usd = None if cost is None or self.cost_usd is None else self.cost_usd + cost
        if new:  # reused rows say nothing of the pace
            self._left = self._left - 1 if self._left else self.rows - self.ended
            if time.monotonic() - self._history[-1][0] >= 1:
                self._history.append((time.monotonic(), self._left))

    @property
    def rate(self) -> float:
        """Rows a second, lately."""
        then, left = self._history[0]
        return max(0, left - self._left) / max(time.monotonic() - then, 0.001)

    @property
    def time_left(self) -> timedelta | None:
        return timedelta(seconds=round(self._left / rate)) if (rate := self.rate) else None
