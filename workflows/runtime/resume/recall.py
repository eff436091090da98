"""Answers a resumed run's calls from the journal."""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from itertools import count

from temporalio import workflow

from stretto.core.wire.runs import Journal

_HITS_PER_TASK = 500


class Recall:
    """Hits come back in the order in which the calls first finished.

    So a race keeps its winner, and identical calls in a flow each get the answer they had.
    """

    def __init__(
        self, journal: Journal, pause: Callable[[], Awaitable[object]], held: Callable[[], bool]
    ) -> None:
        self._order = {key: place for place, key in enumerate(journal.calls)}
        self._asked: list[tuple[int, int, asyncio.Future[None]]] = []
        self._pause, self._held, self._numbers = pause, held, count()

    @property
    def busy(self) -> bool:
        return bool(self._asked)

    async def turn_of(self, key: str) -> None:
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._asked, (self._order[key], next(self._numbers), turn))
        await turn

    async def keep_answering(self) -> None:
        for hits in count(1):
            # Conditions are checked only once all other code has gone as far as it can.
            await workflow.wait_condition(lambda: self.busy and not self._held())
            *_, turn = heapq.heappop(self._asked)
            if not turn.done():
                turn.set_result(None)
            if hits % _HITS_PER_TASK == 0:
                await self._pause()  # a workflow task that computes for 2 s counts as deadlocked
