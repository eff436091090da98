"""What happens around every call, so that one that has finished is never made again.

A call is a task of its own, which outlives the activity that began it: when Temporal delivers
the activity again, it joins that task. A call that ends leaves a receipt in the blob store, which
answers for it on any worker even if Temporal never heard of its end.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel, ValidationError
from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from stretto.activities.blobs import receipt_key
from stretto.activities.call import Call
from stretto.activities.leases import TERM, Lease
from stretto.activities.services import Services
from stretto.activities.stores import StoreFailed
from stretto.core.calls import CHORES, ELSEWHERE, CallKind, CallNote, Outcome
from stretto.core.code import DefinedElsewhere
from stretto.core.errors import StrettoError, TransientError, cancelled, describe
from stretto.core.failure import PlainFailure
from stretto.core.payloads import MEDIUM, SMALL, payload_of, unpack

Handler = Callable[[Any, Call], Awaitable[Any]]

MAX_RETRY_AFTER = 300.0
"""A server that asks for a longer wait fails the call. Resume when it is back."""
_MAX_BACKOFF = 30.0
_LATE = 1.0
_ORPHAN_CHECK = 3.0
_PUTTING_AWAY = 2.0
"""Seconds that an answer which is in gets to reach the store when its call is stopped."""
_FEW = 8
_BRISK_PULSE = 0.25

log = logging.getLogger("stretto")


class Flight:
    """One call, from its start to its outcome."""

    def __init__(self, kind: CallKind, call: Call, work: Callable[[], Awaitable[Any]]) -> None:
        self.call = call
        self.holders = 0
        self.encoded = b""
        """The outcome as JSON, with no secret in it."""
        self.ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._kind = kind
        self._receipt = receipt_key(call.note.lineage, call.note.key)
        self._blobs = call.services.blobs
        self._lease = Lease(self._blobs, self._receipt)
        self._working = False
        self.task = asyncio.create_task(self._fly(work))
        """Outlasts `ended` while the receipt is on its way to a bucket."""

    @property
    def failed(self) -> bool:
        return self.ended.done() and self.ended.result().error is not None

    def abort(self) -> None:
        """Ends at once, even if the work ignores its cancellation, unless it is paid for."""
        if self.call.answered:
            asyncio.get_running_loop().call_later(_PUTTING_AWAY, self._cut_off)
        else:
            self._cut_off()

    def _cut_off(self) -> None:
        if not self.ended.done():
            error = describe(cancelled(), self.call.note.path)
            outcome = Outcome(error=error, spend=self.call.meter(), origin="aborted")
            self._end(outcome, self._encode(outcome))
            self.call.cancelled.set()
            self.task.cancel()

    async def wait(self, seconds: float) -> bool:
        """Whether it has ended."""
        await asyncio.wait([self.ended], timeout=seconds)
        return self.ended.done()

    async def _fly(self, work: Callable[[], Awaitable[Any]]) -> None:
        note, info = self.call.note, activity.info()
        origin = f"{info.workflow_run_id}/{note.attempt}"
        remembered = self._kind not in CHORES
        try:
            outcome = None
            # Temporal may already have given up on a delivery that was slow to arrive.
            contested = info.attempt > 1 or time.time() - info.started_time.timestamp() > _LATE
            if remembered and (note.doubt or contested):
                outcome = await self._made_elsewhere(origin, contested=contested)
            if outcome is None:
                self._working = remembered
                if remembered:
                    self._lease.keep()
                outcome = Outcome(value=await work(), spend=self.call.meter())
            encoded = self._encode(outcome)
        except BaseException as error:  # a step that calls exit() must not take the worker along
            if self.ended.done():
                return
            outcome = self._failed(error, origin)
            encoded = self._encode(outcome)
        noted = not self._working or self._blobs.note_now(self._receipt, encoded)
        self._end(outcome, encoded)
        if not noted:
            await self._note(self._receipt, encoded)

    def _end(self, outcome: Outcome, encoded: bytes) -> None:
        if not self.ended.done():
            self.encoded = encoded
            self._lease.end(release=outcome.error is not None)
            self.ended.set_result(outcome)

    def _encode(self, outcome: Outcome) -> bytes:
        text = outcome.model_dump_json(exclude_defaults=True)
        return self.call.services.secrets.scrub(text).encode()

    async def _made_elsewhere(self, origin: str, *, contested: bool) -> Outcome | None:
        """With `contested`, another delivery of this call may be arriving somewhere just now."""
        while True:
            asked_at = time.time()
            taken = await self._lease.is_taken()
            receipt = await self._blobs.patiently(self._blobs.store.read, self._receipt)
            try:
                outcome = Outcome.model_validate_json(receipt or b"")
                if outcome.error is None or outcome.origin == origin:
                    return outcome
            except ValidationError:
                pass  # none yet, or cut short by a crash
            if time.time() - asked_at > TERM / 2:
                await asyncio.sleep(TERM)  # after an outage, others have notes to catch up on
            elif not taken and (not contested or await self._lease.claim()):
                return None
            await asyncio.sleep(0.2)

    async def _note(self, key: str, text: bytes) -> None:
        try:
            await self._blobs.note(key, text)
        except StoreFailed as error:  # Temporal records the same
            log.warning("can't write a receipt: %s", error)

    def _failed(self, error: BaseException, origin: str) -> Outcome:
        call, secrets = self.call, self.call.services.secrets
        info = describe(error, call.note.path)
        message = secrets.scrub_error(info.message)[:4000].encode(errors="replace").decode()
        return Outcome(
            error=info.model_copy(update={"message": message}),
            spend=call.meter(),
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


class Flights:
    """The calls in progress on one worker."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._flights: dict[str, Flight] = {}
        self._deliveries: set[asyncio.Task[Any]] = set()
        self._closing = False
        self._orphans: set[asyncio.Task[None]] = set()

    async def perform(
        self,
        kind: CallKind,
        schema: type[BaseModel],
        handler: Handler,
        request: RawValue,
        raw: RawValue,
    ) -> RawValue:
        """The body of every activity."""
        note = unpack(CallNote, raw)
        flight = self._flights.get(note.name)
        if flight is None or flight.failed:
            call = Call(note, self._services)
            flight = Flight(kind, call, lambda: handler(unpack(schema, request), call))
            self._flights[note.name] = flight
            flight.task.add_done_callback(lambda _: self._forget(flight))
        flight.holders += 1
        beaten_at = time.monotonic()
        delivery = asyncio.current_task()
        assert delivery
        self._deliveries.add(delivery)
        try:
            while not await flight.wait(self._pulse(kind, note)):
                if flight.call.stream.fresh or time.monotonic() - beaten_at > 0.9 * note.pulse:
                    activity.heartbeat(*flight.call.stream.details())
                    beaten_at = time.monotonic()
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if self._closing or (why and (why.cancel_requested or why.worker_shutdown)):
                flight.abort()
            if not (why and why.cancel_requested):
                self._adopt(flight)
                if why and not (why.not_found or why.timed_out):
                    raise
                raise ApplicationError(  # for a cancellation, the SDK would log a stack trace
                    "the worker let go of this delivery", category=ApplicationErrorCategory.BENIGN
                ) from None
        finally:
            flight.holders -= 1
            self._deliveries.discard(delivery)
        outcome = await asyncio.shield(flight.ended)
        packed = payload_of(flight.encoded, MEDIUM if note.roomy else SMALL)
        if outcome.error is None:
            return packed
        raise PlainFailure(
            outcome.error.message,
            packed,
            type=outcome.error.kind,
            non_retryable=True,  # the workflow retries, so that each try is counted and shown
            category=ApplicationErrorCategory.BENIGN,
        )

    def abort(self, name: str) -> None:
        if flight := self._flights.get(name):
            flight.abort()

    def hand_back(self) -> None:
        """Stop every call, for Temporal to deliver to another worker."""
        self._closing = True
        for delivery in self._deliveries:
            delivery.cancel()

    async def landed(self) -> None:
        """Waits for every call, also those that Temporal has given up on, and their receipts."""
        while self._wanted() and not self._closing:
            await asyncio.sleep(0.02)

    async def aclose(self) -> None:
        for flight in list(self._flights.values()):
            flight.abort()
        for task in self._orphans:
            task.cancel()
        if last := self._wanted():
            await asyncio.wait(last, timeout=_PUTTING_AWAY)

    def _wanted(self) -> list[asyncio.Task[None]]:
        return [flight.task for flight in self._flights.values() if not flight.failed]

    def _pulse(self, kind: CallKind, note: CallNote) -> float:
        """Heartbeats carry text to other hosts. Quick ones are affordable while calls are few."""
        brisk = kind == "model" and not note.quiet and len(self._flights) <= _FEW
        return min(note.pulse, _BRISK_PULSE) if brisk else note.pulse

    def _forget(self, flight: Flight) -> None:
        if self._flights.get(flight.call.note.name) is flight:
            del self._flights[flight.call.note.name]

    def _adopt(self, flight: Flight) -> None:
        task = asyncio.create_task(self._keep_while_wanted(flight))
        self._orphans.add(task)
        task.add_done_callback(self._orphans.discard)

    async def _keep_while_wanted(self, flight: Flight) -> None:
        """Temporal has given up on this delivery, but its run, or a resume, may want the answer."""
        run = activity.client().get_workflow_handle(flight.call.note.run)
        unwanted = 0
        while unwanted < 2:
            for _ in range(3):
                if await flight.wait(_ORPHAN_CHECK / 3) or flight.holders:
                    return
            try:
                over = (await run.describe()).status != WorkflowExecutionStatus.RUNNING
            except RPCError as error:
                over = error.status == RPCStatusCode.NOT_FOUND
            unwanted = unwanted + 1 if over else 0
        flight.abort()
