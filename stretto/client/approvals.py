"""A run's open approvals, read from its root's history, and answering them as they come."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Literal

from stretto.activities.runtime.call import in_thread
from stretto.client.history.histories import LiveHistories, records
from stretto.client.history.records import Closed, Record
from stretto.core.wire.calls import Answer, Approval, LogEntry

Verdict = bool | Literal["always"] | None
OnApproval = Callable[[Approval], Verdict | Awaitable[Verdict]]
"""True approves, "always" approves this step for the whole run, and None leaves it to others."""


class OpenApprovals(dict[str, Approval]):
    def __init__(self) -> None:
        self.answered: dict[str, bool] = {}

    def take_in(self, record: Record) -> None:
        match record:
            case LogEntry(type="approval_requested", data=approval):
                self[approval["id"]] = Approval.model_validate(approval)
            case LogEntry(type="approval_resolved", data=answer):
                self.take_in(Answer.model_validate(answer))
            case Answer() if self.pop(record.id, None):
                self.answered[record.id] = record.approved
            case LogEntry(type="approval_withdrawn", data=withdrawn):
                self.pop(withdrawn["id"], None)
            case Closed():
                self.clear()


async def open_approvals(source: LiveHistories, id: str, run_id: str | None) -> OpenApprovals:
    pending = OpenApprovals()
    async for record in records(source, id, run_id):
        pending.take_in(record)
    return pending


async def once_settled(
    source: LiveHistories, id: str, run_id: str | None, request: str
) -> OpenApprovals:
    """As they are when `request` has had its first answer, or is withdrawn.

    Temporal holds back signals during a workflow task, so an unseen answer may precede a new one.
    """
    pending, asked = OpenApprovals(), False
    async with aclosing(source.followed(id, run_id)) as history:
        async for record in history:
            pending.take_in(record)
            if asked and request not in pending:
                break
            asked = request in pending
    return pending


async def answer_each(
    source: LiveHistories,
    id: str,
    run_id: str | None,
    decide: OnApproval,
    send: Callable[[Answer], Awaitable[None]],
) -> None:
    """One at a time, as a person would. A sync callback runs in a thread, so it may block."""
    pending, news = OpenApprovals(), asyncio.Event()

    async def listen() -> None:
        async for record in source.followed(id, run_id):
            pending.take_in(record)
            news.set()

    listening = asyncio.create_task(listen())
    listening.add_done_callback(lambda _: news.set())
    always: set[str] = set()
    try:
        while not listening.done():
            await news.wait()
            news.clear()
            while pending:
                approval = pending.pop(next(iter(pending)))
                if approval.step in always:
                    continue
                given = await asyncio.wrap_future(in_thread(partial(decide, approval)))
                verdict = await given if inspect.isawaitable(given) else given
                if verdict == "always":
                    always.add(approval.step)
                if verdict is not None:
                    approved = verdict is True or verdict == "always"
                    await send(
                        Answer(id=approval.id, approved=approved, always=verdict == "always")
                    )
        listening.result()
    finally:
        listening.cancel()
