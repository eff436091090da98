"""A worker's agent processes: started on demand, kept warm for pools, and always stopped."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import TYPE_CHECKING

from stretto.activities.acp.catalog import Choice
from stretto.activities.runtime.services import Services
from stretto.core.wire.turns import PoolRoom

if TYPE_CHECKING:
    from stretto.activities.acp.process import AgentProcess

IDLE_SECONDS = 600
MAX_SESSIONS = 200
"""Agents hold on to memory for each session, so a warm process is replaced after this many."""
MAX_BACKOFF = 10.0


class AgentProcesses:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._pools: dict[AgentProcess, str | None] = {}
        """Every process that is idle or busy, with its pool."""
        self._idle: dict[AgentProcess, asyncio.TimerHandle] = {}
        self._stopping: dict[asyncio.Task[None], str | None] = {}
        self._losses: Counter[tuple[str, str]] = Counter()
        self._not_before: dict[tuple[str, str], float] = {}

    @asynccontextmanager
    async def lease(self, choice: Choice, room: PoolRoom | None) -> AsyncIterator[AgentProcess]:
        """A process for one session, which the caller starts. The caller has its room already.

        One that saw an error or a cancel is never used again: some answer a turn late after it.
        """
        process = await self._take(choice, room)
        try:
            yield process
        except BaseException:
            if room and process.lost:
                self._back_off((room.pool, choice.name))
            # Whatever runs next may work in the same folder.
            await asyncio.shield(self._retire(process))
            raise
        if room:
            self._losses.pop((room.pool, choice.name), None)
        if room and not process.lost and process.sessions < MAX_SESSIONS:
            loop = asyncio.get_running_loop()
            self._idle[process] = loop.call_later(IDLE_SECONDS, self._retire, process)
        else:
            self._retire(process)

    async def drain(self, pool: str) -> None:
        """Stops a pool's idle processes."""
        for process in self._idle_in(pool):
            self._retire(process)
        await self._stopped(pool)

    async def aclose(self) -> None:
        for process in list(self._pools):
            self._retire(process)
        await asyncio.gather(*self._stopping)

    async def _take(self, choice: Choice, room: PoolRoom | None) -> AgentProcess:
        from stretto.activities.acp.process import AgentProcess

        while room:
            idle = self._idle_in(room.pool)
            for process in reversed(idle):
                if process.choice.name == choice.name and not process.lost:
                    self._idle.pop(process).cancel()
                    return process
            if (pause := self._not_before.get((room.pool, choice.name), 0) - monotonic()) > 0:
                await asyncio.sleep(pause)
            elif [*self._pools.values(), *self._stopping.values()].count(room.pool) < room.capacity:
                break
            elif room.pool in self._stopping.values():
                await self._stopped(room.pool)
            elif idle:
                self._retire(min(idle, key=lambda process: not process.lost))
            else:
                break  # another plan gives a pool of this name more room
        process = AgentProcess(choice, self._services)
        self._pools[process] = room.pool if room else None
        return process

    def _idle_in(self, pool: str) -> list[AgentProcess]:
        """Longest idle first."""
        return [process for process in self._idle if self._pools[process] == pool]

    def _back_off(self, member: tuple[str, str]) -> None:
        pause = self._services.settings.retry_delay * 2 ** min(self._losses[member], 20)
        self._losses[member] += 1
        self._not_before[member] = monotonic() + min(pause, MAX_BACKOFF)

    def _retire(self, process: AgentProcess) -> asyncio.Future[None]:
        if timer := self._idle.pop(process, None):
            timer.cancel()
        stopping = asyncio.create_task(process.stop())
        self._stopping[stopping] = self._pools.pop(process, None)
        stopping.add_done_callback(self._stopping.pop)
        return stopping

    async def _stopped(self, pool: str) -> None:
        if stopping := [task for task, owner in self._stopping.items() if owner == pool]:
            await asyncio.wait(stopping)
