"""The side of the workflow that set a deadline: it alone submits, polls and cancels its batches."""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError

from stretto.core.data.usage import Account
from stretto.core.wire.batches import BATCHED, BatchWork, Due, Lot
from stretto.core.wire.calls import CallNote, Outcome
from stretto.core.wire.payloads import pack, unpack
from stretto.workflows.runtime.budgets.tallies import Allowance, Tally
from stretto.workflows.runtime.run import Run

EVERY = Due(name="", queue="", span=0, end=0, reserve=0)
_SUBMISSIONS = 3
"""Of a request whose batch expires, or was cancelled by an earlier run."""


async def perform(run: Run, due: Due, action: str, **fields: Any) -> Outcome:
    """A failure gives no value, which leaves the calls to be made directly."""
    work = BatchWork(action=action, due=due, values=run.request.values, **fields)
    key = run.key("batch", workflow.info().run_id)
    note = CallNote(run=run.id, lineage=run.lineage, key=key, path="", quiet=True)
    run.log.flush()
    try:
        found = await workflow.execute_activity(
            "stretto.unclaimed" if action == "settle" else "stretto.batch",
            args=[pack(work), pack(note)],
            result_type=RawValue,
            summary=f"{action} {work.record}".strip(),
            start_to_close_timeout=timedelta(hours=2),
            heartbeat_timeout=timedelta(seconds=10),
            # Each poll is a retry, which adds nothing to history and needs no process in between.
            retry_policy=RetryPolicy(
                backoff_coefficient=1, maximum_attempts=0 if action == "follow" else 20
            ),
        )
    except ActivityError:
        return Outcome()
    return unpack(Outcome, found)


class Submitter:
    def __init__(self, run: Run, due: Due) -> None:
        self._run, self._due = run, due
        self._planning = asyncio.Lock()
        self._pollers: dict[str, asyncio.Task[Outcome]] = {}
        self._rows, self._closed = 0, False
        self._used = run.may_repeat or bool(run.request.journal)

    async def see_through(self, lot: Lot) -> None:
        """Returns once the lot's batches have ended, or there is no time to wait for them."""
        due, self._used = self._due, True
        self._show(lot.rows)
        work = asyncio.create_task(self._submit(lot))
        # A worker that comes back late finds the first wait over, and still looks at the batch.
        for seconds in (due.cutoff - due.poll - self._run.log.now(), due.poll):
            if seconds > 0 and not work.done():
                await workflow.wait([work], timeout=seconds)
        if not (work.done() or self._may_pay_twice(lot)):
            await workflow.wait([work])
        self._show(-lot.rows)

    def _may_pay_twice(self, lot: Lot) -> bool:
        """Only the run's own budget can set aside what is reserved a second time."""
        tally, name = self._run.tally, self._due.name
        if lot.capped or (tally.caps and isinstance(tally, Allowance)):
            return False
        if all(tally.held.get(unit, 0) <= free for unit, free in tally.free().items()):
            tally.owed.setdefault(name, dict(tally.held))
        return name in tally.owed

    async def wind_down(self) -> None:
        """Waits for batches that were cancelled for time, to count what was paid twice."""
        now, due = self._run.log.now(), self._due
        open = [poller for poller in self._pollers.values() if not poller.done()]
        if open and due.cancel_at < now < (last := due.end - due.span / 4):
            await workflow.wait(open, timeout=last - now)

    async def settle(self, tally: Tally) -> None:
        """Cancels what is still open, and counts the answers that no call has taken."""
        self._closed = True
        for poller in self._pollers.values():
            poller.cancel()
        if self._used:
            async with self._planning:
                spend = (await perform(self._run, self._due, "settle")).spend
            tally.add(Account(total=spend, fresh=spend))
            if not spend.usage.estimated:
                self._run.tally.owed.pop(self._due.name, None)

    async def _submit(self, lot: Lot) -> None:
        for _ in range(_SUBMISSIONS):
            async with self._planning:
                if self._closed:
                    return
                planned = await perform(self._run, self._due, "plan", parts=lot.parts)
            pollers = [self._poller(name) for name in planned.value or () if not self._closed]
            if pollers:
                await workflow.wait(pollers)
            if not any(not each.cancelled() and each.result().value for each in pollers):
                return

    def _poller(self, record: str) -> asyncio.Task[Outcome]:
        if record not in self._pollers or self._pollers[record].done():
            follow = perform(self._run, self._due, "follow", record=record)
            # Not open work, since a fresh history needn't wait for it.
            self._pollers[record] = asyncio.create_task(follow)
        return self._pollers[record]

    def _show(self, more: int) -> None:
        self._rows += more
        self._run.log.publish(BATCHED, {"rows": self._rows, "due": self._due.end})
