"""The activities, children and signals that a run must see to their end before it closes."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from temporalio import workflow


class OpenWork:
    """A step that is cancelled returns at once, and leaves its call here to be waited for.

    Closing without that wait would lose a result that is just arriving.
    """

    def __init__(self) -> None:
        self.closing = False
        self._open: dict[asyncio.Task[Any], Callable[[], None] | None] = {}
        self._background: list[asyncio.Task[Any]] = []

    def __len__(self) -> int:
        return len(self._open)

    def start[T](
        self, work: Coroutine[Any, Any, T], stop: Callable[[], None] | None = None
    ) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._open[task] = stop
        task.add_done_callback(self._forget)
        return task

    async def follow[T](
        self, work: Coroutine[Any, Any, T], stop: Callable[[], None], *, background: bool = False
    ) -> T:
        """The work's result. If the caller is cancelled, `stop` asks the work to end."""
        task = self.start(work, stop)
        if background:
            self._background.append(task)
        try:
            await until_done(task)
        except asyncio.CancelledError:
            stop()
            raise
        return task.result()

    def abandon_background(self) -> None:
        """Let background children go on without this run, for a resume to use what they finish."""
        for task in self._background:
            self._open.pop(task, None)

    async def idle(self) -> None:
        await workflow.wait_condition(lambda: not self._open)

    async def tie_up(self) -> None:
        self.closing = True
        for stop in list(self._open.values()):
            if stop:
                stop()
        if self._open:
            await self.idle()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._open.pop(task, None)
        if not task.cancelled():
            task.exception()  # nobody may be left to read it


async def until_done(*tasks: asyncio.Future[Any]) -> None:
    """Wait until one of the tasks has ended. Cancelling the wait leaves them running."""
    if any(task.done() for task in tasks):
        return
    woken = asyncio.get_running_loop().create_future()

    def wake(_: object) -> None:
        if not woken.done():
            woken.set_result(None)

    for task in tasks:
        task.add_done_callback(wake)
    try:
        await woken
    finally:
        for task in tasks:
            task.remove_done_callback(wake)


async def together[T](work: list[Coroutine[Any, Any, T]]) -> list[T]:
    """All results, in order. The first failure cancels the rest."""
    if len(work) == 1:
        return [await work[0]]
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
