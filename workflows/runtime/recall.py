"""Answers a resumed run's calls from the journal."""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from itertools import count

from temporalio import workflow

from stretto.core.wire.calls import Outcome
from stretto.core.wire.runs import Journal

_HITS_PER_TASK = 500


class Recall:
    """Hits come back in the order in which the calls first finished.

    So a race keeps its winner, and identical calls in a flow each get the answer they had.
    """

    def __init__(self, journal: Journal, pause: Callable[[], Awaitable[object]]) -> None:
        self.journal = journal
        self._order = {key: place for place, key in enumerate(journal.calls)}
        self._asked: list[tuple[int, asyncio.Future[None]]] = []
        self._pause = pause

    def has(self, key: str) -> bool:
        return key in self._order

    async def outcome(self, key: str) -> Outcome:
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._asked, (self._order.pop(key), turn))
        await turn
        return self.journal.calls[key]

    async def keep_answering(self) -> None:
        for hits in count(1):
            # Conditions are checked only once all other code has gone as far as it can.
            await workflow.wait_condition(lambda: bool(self._asked))
            _, turn = heapq.heappop(self._asked)
            if not turn.done():
                turn.set_result(None)
            if hits % _HITS_PER_TASK == 0:
                await self._pause()  # a workflow task that computes for 2 s counts as deadlocked
