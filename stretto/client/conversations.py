"""Follow-up turns for an agent. Turn n of a conversation is the run `<conversation>/<n>`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakValueDictionary

from temporalio.exceptions import WorkflowAlreadyStartedError

from stretto.client import waiting
from stretto.client.connection import Connection
from stretto.client.handle import Handle
from stretto.client.history.histories import LiveHistories
from stretto.client.projects import Ownership
from stretto.core.data.errors import RunNotFound
from stretto.core.wire.runs import TRANSCRIPT, Conversation


class Conversations:
    def __init__(
        self, connection: Connection, ownership: Ownership, task_queue: str | None
    ) -> None:
        self._connection, self._ownership, self._task_queue = connection, ownership, task_queue
        self._source = LiveHistories(connection.temporal)
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def next_turn(
        self, name: str, launch: Callable[[str, Conversation], Awaitable[Handle[Any]]]
    ) -> Handle[Any]:
        """Waits for the turn before. Of two clients, only one can start each number."""
        queue = self._queues.setdefault(name, asyncio.Lock())
        async with queue:
            while True:
                count = await self._turns(name)
                if count:
                    last = await self._source.describe(f"{name}/{count}")
                    await self._ownership.check_id(last, self._task_queue, conversation=name)
                so_far = Conversation(prior=await self._transcript(name, count))
                try:
                    return await launch(f"{name}/{count + 1}", so_far)
                except WorkflowAlreadyStartedError:
                    continue

    async def _turns(self, name: str) -> int:
        there, missing = 0, 1
        while await self._exists(name, missing):
            there, missing = missing, missing * 2
        while missing - there > 1:
            middle = (there + missing) // 2
            there, missing = (
                (middle, missing) if await self._exists(name, middle) else (there, middle)
            )
        return there

    async def _exists(self, name: str, number: int) -> bool:
        try:
            await self._source.describe(f"{name}/{number}")
        except RunNotFound:
            return False
        return True

    async def _transcript(self, name: str, count: int) -> str | None:
        """A turn that failed is left out."""
        for number in range(count, 0, -1):
            end = await waiting.closed(self._connection, f"{name}/{number}", None)
            if end.result.status == "completed":
                run = await self._source.describe(f"{name}/{number}")
                return end.transcript or await run.memo_value(TRANSCRIPT, None)
        return None
