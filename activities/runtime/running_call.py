"""One call, from its start to its receipt.

A receipt in the blob store answers for the call on any worker, even if Temporal never heard of
its end.
"""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import ValidationError
from temporalio import activity

from stretto.activities.runtime.call import Call, in_thread
from stretto.activities.runtime.leases import TERM, Lease
from stretto.activities.runtime.trails import Trail
from stretto.activities.storage.blobs import in_call, receipt_key
from stretto.activities.storage.stores import StoreFailed
from stretto.core.code.registry import DefinedElsewhere
from stretto.core.data.errors import StepError, StrettoError, TransientError, cancelled
from stretto.core.data.failures import describe
from stretto.core.data.usage import NOTHING, Spend
from stretto.core.wire.calls import ELSEWHERE, FREE_KINDS, CallKind, Outcome
from stretto.core.wire.runs import PRIVATE_QUEUE

MAX_RETRY_AFTER = 300.0
"""A server that asks for a longer wait fails the call. Resume when it is back."""
PUTTING_AWAY = 2.0
"""Seconds that an answer which is in gets to reach the store when its call is stopped."""
_STILL_RUNNING = 60.0
"""Seconds to wait for a function that goes on although its call was stopped."""
_MAY_START_AHEAD = ("model", "function")
_ABORTED = "/aborted"
_MAX_BACKOFF = 30.0
_MARGIN = 2.5
"""Seconds for clocks that differ, and for a lease to reach the store."""

log = logging.getLogger("stretto")


class RunningCall:
    task: asyncio.Task[None]
    """Outlasts `ended` while the receipt is on its way to a bucket."""

    def __init__(
        self, kind: CallKind, call: Call, run_id: str, queue: str, cut: Spend = NOTHING
    ) -> None:
        self.call = call
        self.origin = f"{run_id}/{call.note.attempt}"
        self.trail: Trail | None = None
        """Set while it has a head start, and no activity has come for it."""
        self.holders = 0
        self.encoded = b""
        """The outcome as JSON, with no secret in it."""
        self.outcome: Outcome | None = None
        self.ended = asyncio.Event()
        self._kind = kind
        self._receipt = receipt_key(call.note.lineage, call.note.key)
        self._blobs = call.services.blobs
        self._lease = Lease(self._blobs, self._receipt, self._spent)
        self._working = False
        self._cut = cut
        """What it cost in tries that no history has, as on a worker that was stopped."""
        self._recorded = True
        may_be_ahead = kind in _MAY_START_AHEAD and call.note.ahead is not None
        self._shared = may_be_ahead and not queue.startswith(PRIVATE_QUEUE)

    def start(self, work: Callable[[], Awaitable[Any]], *, look: bool) -> None:
        """In an activity. With `look`, this worker may have made the call before."""
        taken = self._lease.take() if self._shared else None
        unrivalled = 0 if taken is False else _unrivalled_until(activity.info())
        self.task = asyncio.create_task(self._carry_out(work, unrivalled, look or bool(taken)))

    def start_ahead(self, work: Callable[[], Awaitable[Any]], trail: Trail, look: bool) -> bool:
        """Its activity, or its workflow task again, may go to any worker that serves the queue."""
        if self._shared and not self._lease.take():
            return False
        self.trail = trail
        trail.add(self._kind, self.call.note)
        self.task = asyncio.create_task(self._carry_out(work, math.inf, look))
        return True

    @property
    def failed(self) -> bool:
        return self.outcome is not None and self.outcome.error is not None

    def abort(self, *, recorded: bool) -> None:
        """Ends at once, even if the work ignores its cancellation, unless it is paid for.

        `recorded` says whether its workflow will hear what it has cost.
        """
        self._recorded = recorded
        if self.trail:
            self.trail.keep(self._kind, self.call.note)
        if self.call.answered:
            asyncio.get_running_loop().call_later(PUTTING_AWAY, self._cut_off)
        else:
            self._cut_off()

    def _cut_off(self) -> None:
        if not self.outcome:
            error = describe(cancelled(), self.call.note.path)
            outcome = self._outcome(error=error, origin="aborted")
            self._end(outcome, self._encode(outcome))
            self.call.cancelled.set()
            self.task.get_loop().call_soon(self.task.cancel)  # once it has begun, to end its lease

    def _spent(self) -> Spend:
        return self._cut + self.call.meter()

    async def wait(self, seconds: float) -> bool:
        """Whether it has ended."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ended.wait(), seconds)
        return self.ended.is_set()

    async def _carry_out(
        self, work: Callable[[], Awaitable[Any]], unrivalled: float, look: bool
    ) -> None:
        note, origin = self.call.note, self.origin
        in_call.set(True)
        remembered = self._kind not in FREE_KINDS
        try:
            outcome = None
            contested = time.time() > unrivalled
            if self.trail:
                await self.trail.write(synced=self.call.basis.effect)
            if self.outcome:
                raise asyncio.CancelledError
            if remembered and (note.doubt or contested or look):
                outcome = await self._made_elsewhere(origin, contested=contested)
            if outcome is None:
                self._working = remembered
                if remembered:
                    self._lease.keep(TERM if contested else unrivalled - time.time())
                began, value = time.monotonic(), await work()
                outcome = self._outcome(value=value, ms=round((time.monotonic() - began) * 1000))
            encoded = self._encode(outcome)
        except BaseException as error:  # a step that calls exit() must not take the worker along
            outcome = self.outcome or self._failed(error, origin)
            encoded = self._encode(outcome)
        # With no delivery to report it, the receipt is the only record, and goes to disk first.
        noted = not self._working or outcome is self.outcome
        if outcome is self.outcome and self.trail and self._recorded and self._working:
            # Its activity may have gone to another worker, which must not make the call after all.
            stopped = outcome.model_copy(update={"origin": f"{origin}{_ABORTED}"})
            noted, encoded = False, self._encode(stopped)
        awaited = self.holders or self.trail
        noted = noted or bool(awaited and self._blobs.note_now(self._receipt, encoded))
        self._end(outcome, encoded)
        try:
            if not noted:
                await self._note(encoded)
        finally:
            if late := self.call.late:
                in_thread(lambda: asyncio.run(self._finish_late(late)))
            else:
                self.call.services.acting.discard(self)
                release = self._working and outcome.error is not None
                self._lease.end(release, NOTHING if self._recorded else outcome.spend)
                # The live meter holds the whole request, files and all, in a reference cycle.
                self.call.meter = lambda: NOTHING

    async def _finish_late(self, late: Callable[[], Awaitable[Any]]) -> None:
        """On a loop of its own, since the function may outlive its worker's."""
        with contextlib.suppress(BaseException):  # then it is a try that failed
            outcome = Outcome(value=await late(), spend=self._spent())
            if not self.call.cancelled.heeded:
                await self._note(self._encode(outcome))
        self._lease.end(release=True)
        self.call.services.acting.discard(self)

    def _outcome(self, **fields: Any) -> Outcome:
        basis = self.call.basis
        return Outcome(spend=self._spent(), depends=basis.depends, effect=basis.effect, **fields)

    def _holds(self, receipt: Outcome) -> bool:
        """An effect is never made again here. If it has changed, its workflow asks what to do."""
        note, edited = self.call.note, self.call.basis.differences(receipt.depends)
        if not note.doubt:  # then only a workflow task that failed has asked for something else
            edited = [name for name in edited if name in note.needs.depends]
        return not edited or (receipt.effect and not note.needs.read_only)

    def _end(self, outcome: Outcome, encoded: bytes) -> None:
        if not self.outcome:
            self.outcome, self.encoded = outcome, encoded
            if self.call.late and self.call.basis.effect and outcome.origin == "aborted":
                self.call.services.acting.add(self)
            may_run_on = self.call.late or (outcome.origin, self._kind) == ("aborted", "function")
            if self._working and may_run_on:
                self._lease.stop()
            self.ended.set()

    def _encode(self, outcome: Outcome) -> bytes:
        text = outcome.model_dump_json(exclude_defaults=True)
        return self.call.services.secrets.scrub_json(text).encode()

    async def _made_elsewhere(self, origin: str, *, contested: bool) -> Outcome | None:
        """With `contested`, another delivery of this call may be arriving somewhere just now."""
        began = time.time()
        while True:
            asked_at = time.time()
            holder = await self._lease.holder()
            receipt = await self._blobs.noted(self._receipt)
            try:
                outcome = Outcome.model_validate_json(receipt)
                if outcome.origin == f"{origin}{_ABORTED}":
                    return outcome.model_copy(update={"origin": "aborted"})
                if outcome.origin == origin if outcome.error else self._holds(outcome):
                    return outcome
                if not outcome.error:  # a resume has counted what was made under other code
                    holder = holder._replace(
                        spend=NOTHING if self.call.note.doubt else outcome.spend
                    )
            except ValidationError:
                pass  # none yet, or cut short by a crash
            if time.time() - asked_at > TERM / 2:
                await asyncio.sleep(TERM)  # after an outage, others have notes to catch up on
            elif not holder.alive or (holder.stopped and self.call.note.attempt > 1):
                self._cut = holder.spend
                if not contested or await self._lease.claim():
                    return None
                self._cut = NOTHING
            elif holder.stopped and asked_at - began > _STILL_RUNNING:
                raise StepError(
                    "an earlier try of this function was stopped, but is still running. "
                    "Wait for it to end, or restart its worker, then resume.",
                    "timeout",
                )
            await asyncio.sleep(0.2 if self._blobs.store.remote else 0.05)

    async def _note(self, text: bytes) -> None:
        try:
            await self._blobs.note(self._receipt, text)
        except StoreFailed as error:  # Temporal records the same
            log.warning("can't write a receipt: %s", error)

    def _failed(self, error: BaseException, origin: str) -> Outcome:
        call, secrets = self.call, self.call.services.secrets
        info = describe(error, call.note.path)
        message = secrets.scrub_error(info.message)[:4000].encode(errors="replace").decode()
        return self._outcome(
            error=info.model_copy(update={"message": message}),
            retry_in=self._retry_in(error),
            origin=ELSEWHERE if isinstance(error, DefinedElsewhere) else origin,
        )

    def _retry_in(self, error: BaseException) -> float | None:
        if isinstance(error, TransientError):
            if error.kind == "timeout" and self._kind == "model":
                return None  # it may have been answering, and would be paid for again
            if error.retry_after is not None:
                return error.retry_after if error.retry_after <= MAX_RETRY_AFTER else None
        elif self._kind != "function" or isinstance(error, StrettoError):
            return None
        backoff: float = self.call.services.settings.retry_delay * 2 ** (self.call.note.attempt - 1)
        return min(backoff, _MAX_BACKOFF) * random.uniform(0.75, 1)


def _unrivalled_until(info: activity.Info) -> float:
    """Up to when Temporal can't have delivered this call elsewhere."""
    if info.attempt > 1 or not info.heartbeat_timeout:
        return 0
    return (info.started_time + info.heartbeat_timeout).timestamp() - _MARGIN
