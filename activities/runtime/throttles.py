"""Rate limits: a worker's calls to one model pause together, then feel their way back up.

A call that is refused while others get through waits here, which costs no retry, none of its
timeout and no history. It gives up only once nothing has got through for as many pauses as it has
retries, and for long enough that a limit by the minute would have lifted.
"""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from stretto.activities.runtime.call import Call
from stretto.activities.runtime.pace import Pace
from stretto.activities.runtime.running_call import MAX_RETRY_AFTER
from stretto.activities.runtime.services import Services
from stretto.core.data.errors import TransientError
from stretto.core.data.usage import NOTHING

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
"""Seconds, where the server names none. With longer ones, other workers would take every turn."""
_PATIENCE, _PATIENCE_ONCE_SERVED = 60, 150
"""Times `retry_delay`, for each retry. Once served, it may only be losing to other workers."""


class Throttle:
    def __init__(self, model: str, retry_delay: float) -> None:
        self.model = model
        self._retry_delay = retry_delay
        self._usual_pause = max(retry_delay, _SHORTEST_PAUSE)
        self._now = asyncio.get_running_loop().time
        self._front = asyncio.Lock()
        self._pace = Pace()
        self._calls: set[Call] = set()
        self._hopeless: set[Call] = set()
        """Those that were here when the server asked for too long a wait."""
        self._unanswered: dict[Call, int] = {}
        """The requests in flight, each with the number of pauses before it."""
        self._pauses = self._pauses_at_acceptance = 0
        self._paused_until = self._accepted_at = -math.inf
        self._refusal = ""
        self._shut_at = math.inf
        """When the refusals began that nothing has got past."""

    @property
    def is_waiting(self) -> bool:
        return self._now() < self._paused_until or (self._pace.is_limited and self._front.locked())

    async def send[T](
        self,
        call: Call,
        room: Callable[[], AbstractAsyncContextManager[None]],
        request: Callable[[], Awaitable[T]],
    ) -> T:
        """Makes `request` inside `room` when its turn comes, and again while it is refused."""
        pauses, joined_at = self._pauses, self._now()

        def in_vain() -> int:
            """The pauses after which nothing got through, but for the first since something did."""
            if next(iter(self._unanswered.values()), math.inf) < self._pauses - 2:
                return 0  # a slow answer is on its way, or it would have been refused by now
            count = self._pauses - max(pauses, self._pauses_at_acceptance)
            count -= self._accepted_at > joined_at
            # Other workers may win several short pauses in a row.
            return int(min(count, (self._now() - self._accepted_at) / self._usual_pause))

        self._calls.add(call)
        try:
            while True:
                async with AsyncExitStack() as held:
                    await self._wait(call, lambda: held.enter_async_context(room()), in_vain)
                    sent_after = self._unanswered[call] = self._pauses
                    try:
                        answer = await request()
                    except TransientError as error:
                        if error.kind != "rate_limit":
                            raise
                        del self._unanswered[call]
                        alone = len(self._calls) == 1 and self._pauses == pauses
                        wait = error.retry_after or _SHORTEST_PAUSE
                        if wait > _LONGEST_PAUSE or not self._pace.excuses():
                            self._pause(error, sent_after, in_vain(), alone)
                            wait = 0
                        # The workflow's retry shows in events, counts what was spent, voids
                        # what was said, and holds no budget while it waits.
                        lonely = alone and self._accepted_at <= joined_at
                        lonely = lonely and bool(call.note.retries or not self._is_patient(call))
                        if lonely or call.stream.parts or _has_successor(call):
                            raise
                        call.meter = lambda: NOTHING
                    else:
                        self._accepted_at, self._shut_at = self._now(), math.inf
                        self._pauses_at_acceptance = self._pauses
                        return answer
                await asyncio.sleep(wait)
        finally:
            self._calls.discard(call)
            self._hopeless.discard(call)
            self._unanswered.pop(call, None)

    async def _wait(
        self, call: Call, enter: Callable[[], Awaitable[None]], in_vain: Callable[[], int]
    ) -> None:
        if _has_successor(call):
            if self._now() >= self._paused_until:
                await enter()
            if self._now() < self._paused_until:
                raise self._given_up()
            return
        call.stream.limited = lambda: self.model if self.is_waiting else ""
        async with self._front:
            entered = False
            while True:
                now = self._now()
                spent = in_vain() > call.note.retries and not self._is_patient(call)
                if call in self._hopeless or (spent and not self._unanswered):
                    raise self._given_up()
                if spent:
                    await asyncio.sleep(0.05)  # one of those may have got through
                elif (delay := max(self._paused_until - now, self._pace.delay(now))) > 0:
                    await asyncio.sleep(delay)
                elif entered:
                    break
                else:
                    await enter()  # at the front, or all behind it would go during a pause
                    entered = True
            self._pace.start(now)
        call.stream.limited = str

    def _is_patient(self, call: Call) -> bool:
        retries = 0 if call.note.hurried else call.note.retries + call.note.attempt - 1
        each = _PATIENCE if self._accepted_at == -math.inf else _PATIENCE_ONCE_SERVED
        return max(self._now() - self._shut_at, 0) < retries * each * self._retry_delay

    def _pause(self, error: TransientError, sent_after: int, in_vain: int, alone: bool) -> None:
        now, seconds, self._refusal = self._now(), error.retry_after, str(error)
        if now < self._shut_at or now > self._paused_until + _PATIENCE * self._retry_delay:
            self._shut_at = now  # also after a long time in which nobody asked
        if not alone and (sent_after == self._pauses or now < self._paused_until):
            self._pace.refused(now)
        if seconds is not None and seconds > MAX_RETRY_AFTER:
            self._hopeless |= self._calls
            return
        if sent_after == self._pauses:  # those sent before a pause tell nothing new
            self._pauses += 1
            if seconds is None and alone:
                seconds = self._retry_delay / 2
            elif seconds is None:
                doubled = min(self._usual_pause * 2 ** min(in_vain, 10), _LONGEST_PAUSE)
                # Workers that keep in step would leave each turn to the same one.
                seconds = doubled * random.uniform(0.75, 1) if in_vain >= 0 else _SHORTEST_PAUSE
            elif in_vain > 0:
                seconds = max(seconds, _SHORTEST_PAUSE)
        self._paused_until = max(self._paused_until, now + (seconds or 0))

    def _given_up(self) -> TransientError:
        return TransientError(self._refusal, "rate_limit", retry_after=math.inf)


def _has_successor(call: Call) -> bool:
    return call.note.hurried and not call.note.retries


class Throttles:
    def __init__(self, services: Services) -> None:
        self._retry_delay = services.settings.retry_delay
        self._throttles: dict[object, Throttle] = {}

    def of(self, model: str, account: object) -> Throttle:
        """`account` is all that tells whose limit it is."""
        if account not in self._throttles:
            self._throttles[account] = Throttle(model, self._retry_delay)
        return self._throttles[account]

    def waiting(self) -> str | None:
        """A model for whose rate limit calls are waiting."""
        return next((each.model for each in self._throttles.values() if each.is_waiting), None)
