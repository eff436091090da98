"""Whether a run's calls are waiting for a rate limit, or for a provider's batch."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from temporalio.service import RPCError

from stretto.activities.runtime.throttles import Throttles
from stretto.client.connection import Connection
from stretto.client.events.text import excerpts
from stretto.client.history.histories import LiveHistories
from stretto.core.data.errors import RunNotFound
from stretto.core.wire.batches import BATCHED
from stretto.core.wire.runs import PRIVATE_QUEUE

_NEAR_POLL, _FAR_POLL, _BATCH_POLL = 0.5, 1.5, 3.0
_SAMPLE = 2
"""The children of a workflow that are looked into. They share their limits with the rest."""


async def watch_rate_limits(connection: Connection, id: str, tell: Callable[[str], None]) -> None:
    """Keeps telling what the run waits for, which may be nothing. It runs until it is cancelled."""
    source, near = LiveHistories(connection.temporal), None
    batched, looked_at = "", -_BATCH_POLL
    while True:
        await asyncio.sleep(_FAR_POLL if near is False else _NEAR_POLL)
        with contextlib.suppress(RPCError, RunNotFound):
            if time.monotonic() > looked_at + _BATCH_POLL:
                run, looked_at = await source.describe(id, None), time.monotonic()
                near = run.task_queue.startswith(PRIVATE_QUEUE)
                batched = _at_provider(**await run.memo_value(BATCHED, {"rows": 0, "due": 0}))
            if near and connection.services:
                model = connection.services.get(Throttles).waiting()
            else:
                model = await _in_heartbeats(source, id)
            tell(f"waiting for the rate limit of {model}" if model else batched)


def _at_provider(rows: int, due: float) -> str:
    by = time.strftime(
        "%H:%M" if due < time.time() + 86_400 else "%b %d %H:%M", time.localtime(due)
    )
    waiting = f"{rows:,} waiting at the provider, " if rows else ""
    return f"{waiting}due by {by}" if due else ""


async def _in_heartbeats(source: LiveHistories, id: str) -> str | None:
    run = await source.describe(id, None)
    async for _, excerpt in excerpts(source, run):
        if excerpt.limited:
            return excerpt.limited
    for child in run.raw_description.pending_children[:_SAMPLE]:
        if found := await _in_heartbeats(source, child.workflow_id):
            return found
    return None
