"""How fast to send to a server whose rate limit shows only in what it refuses."""

import math

_WAVE, _WAVE_SECONDS = 64, 0.05
"""With no limit known, this many start together. Refusals then get a moment to come back."""
_LATE = 0.01
"""Seconds of a timer's lateness that the next start makes up for."""
_LEAST_FIRST_RATE = 2
_FIRST_GROWTH = 1.5
"""Of the rate's logarithm in a second, until a refusal shows how high the limit is."""
_LEAST_CUT, _DEEPEST_CUT, _REGAIN_SECONDS = 0.93, 0.7, 3
_SHORTEST_HOLD, _LONGEST_HOLD = 6, 16
"""Seconds for which the rate stays near the limit. It is longer where a refusal costs more."""
_FORGOTTEN = 8
"""The growth of the logarithm at which the limit counts as gone."""
_STRAY_SHARE, _MOST_STRAYS = 0.05, 4
"""Some servers refuse a few requests at any pace. Up to this share, and so many at once."""


class Pace:
    """It sends in rounds. A refusal ends one, and the next starts slower, holds, and speeds up.

    It counts requests, whatever it is that the server counts. Times are the caller's.
    """

    def __init__(self) -> None:
        self._rate: float | None = None
        """Requests a second at the start of the round."""
        self._held: float | None = None
        """The rate that this round returns to."""
        self._hold = 0.0
        self._began = self._next = self._wave_began = -math.inf
        self._passed = self._in_wave = 0
        self._refused_at: float | None = None
        self._strays = 0.0
        """How many refusals may now be put down to chance."""

    @property
    def is_limited(self) -> bool:
        return self._rate is not None

    def delay(self, now: float) -> float:
        return self._next - now

    def start(self, now: float) -> None:
        if self._refused_at is not None:
            self._begin(now, self._refused_at)
        if (rate := self._rate_at(now)) < math.inf:
            self._next = max(self._next, now - _LATE) + 1 / rate
        else:
            self._rate = None
            if now - self._began > 2:  # only the latest requests tell of a limit
                self._began, self._passed = now, 0
            if now - self._wave_began >= _WAVE_SECONDS:
                self._wave_began, self._in_wave = now, 0
            self._in_wave += 1
            self._next = self._wave_began + _WAVE_SECONDS * (self._in_wave >= _WAVE)
        self._passed += 1
        self._strays = min(self._strays + _STRAY_SHARE, _MOST_STRAYS)

    def excuses(self) -> bool:
        """Whether a refusal is too rare to tell of a limit. If so, it has been counted."""
        if self._strays < 1 or self._refused_at is not None:
            return False
        self._strays -= 1
        self._passed -= 1
        return True

    def refused(self, now: float) -> None:
        """For each refusal of a request of this round."""
        self._passed -= 1
        if self._refused_at is None:
            self._refused_at = self._next = now

    def _begin(self, now: float, refused_at: float) -> None:
        refused = self._rate_at(refused_at)
        measured = max(self._passed, 1) / max(now - self._began, 0.1)
        if refused == math.inf:
            self._rate, self._held = max(measured, _LEAST_FIRST_RATE), None
        elif self._passed > 0:  # otherwise the pause was too short, and the rate not at fault
            self._held = _LEAST_CUT * refused
            self._rate = min(max(1.2 * measured, _DEEPEST_CUT * refused), self._held)
            self._hold = min(max(_LONGEST_HOLD * (now - refused_at), _SHORTEST_HOLD), _LONGEST_HOLD)
        self._began, self._passed, self._refused_at = now, 0, None

    def _rate_at(self, now: float) -> float:
        if self._rate is None:
            return math.inf
        age = (now - self._began) * min(self._rate, 1)  # a slow rate is probed as slowly
        if self._held is None:
            rate, grown = self._rate, _FIRST_GROWTH * age
        else:
            rate = self._rate + (self._held - self._rate) * min(age / _REGAIN_SECONDS, 1)
            grown = (age / self._hold) ** 8
        return rate * math.exp(grown) if grown < _FORGOTTEN else math.inf
