"""An agent's background tasks. Each result reaches the agent once, in a later turn."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from stretto.core.data.plain import Json, as_text
from stretto.core.wire.turns import Message
from stretto.workflows.runtime.open_work import until_done
from stretto.workflows.runtime.scope import Scope


class Background:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.pending: dict[str, asyncio.Task[dict[str, Json]]] = {}

    def start(self, task_id: str, work: Coroutine[Any, Any, dict[str, Json]]) -> str:
        """Gives the receipt."""
        self.pending[task_id] = asyncio.create_task(work)
        self._scope.emit("background_started", task_id=task_id)
        return as_text({"status": "started", "taskId": task_id})

    async def wait(self, message: asyncio.Future[None]) -> None:
        await until_done(*self.pending.values(), message)

    async def news(self, turn: int) -> list[Message]:
        """The results for this turn: those that are in, or those it got in an earlier run."""
        if not self.pending:
            return []
        topic = "news", turn, list(self.pending)
        due = self._scope.recall(*topic)
        if due is None:
            due = [task_id for task_id, task in self.pending.items() if task.done()]
            self._scope.decide(due, *topic)
        messages = []
        for task_id in due:
            report = {"taskId": task_id, **await self.pending[task_id]}
            del self.pending[task_id]
            self._scope.emit("background_finished", task_id=task_id, status=report["status"])
            text = f"Background task ended: {as_text(report)}"
            messages.append(Message(role="user", text=text, minor=True))
        return messages

    def cancel(self) -> None:
        for task in self.pending.values():
            task.cancel()
