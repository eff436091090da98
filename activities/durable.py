"""What happens around every activity, so that a call that has finished is never made again.

A call is a task of its own, which outlives the activity that began it: when Temporal delivers
the activity again, it joins that task.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel
from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from stretto.activities.call import Call
from stretto.activities.convoys import Convoys
from stretto.activities.flight import PUTTING_AWAY, Flight
from stretto.activities.heartbeats import Heart
from stretto.activities.services import Services
from stretto.core.calls import CallKind, CallNote
from stretto.core.failure import PlainFailure
from stretto.core.payloads import MEDIUM, SMALL, payload_of, unpack

Handler = Callable[[Any, Call], Awaitable[Any]]

_ORPHAN_CHECK = 3.0
_FEW = 8
_BRISK_PULSE = 0.25


class Flights:
    """The calls in progress on one worker."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._flights: dict[str, Flight] = {}
        self._deliveries: set[asyncio.Task[Any]] = set()
        self._convoys = Convoys()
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

            async def work() -> Any:
                await self._convoys.outward.gather()
                return await handler(unpack(schema, request), call)

            flight = Flight(kind, call, work)
            self._flights[note.name] = flight
            flight.task.add_done_callback(lambda _: self._forget(flight))
        flight.holders += 1
        heart = Heart(flight.call, lambda: self._pulse(kind, note))
        delivery = asyncio.current_task()
        assert delivery
        self._deliveries.add(delivery)
        try:
            with self._convoys.joined(activity.info().workflow_run_id) as convoy:
                await flight.ended.wait()
                await convoy.gather()
        except asyncio.CancelledError as cancellation:
            if not flight.outcome:
                self._let_go(flight, cancellation)
        finally:
            heart.stop()
            flight.holders -= 1
            self._deliveries.discard(delivery)
        await flight.ended.wait()
        outcome = flight.outcome
        assert outcome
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
            await asyncio.wait(last, timeout=PUTTING_AWAY)

    def _let_go(self, flight: Flight, cancellation: asyncio.CancelledError) -> None:
        """Raises, unless it is the workflow that cancels: that one waits to hear the outcome."""
        why = activity.cancellation_details()
        if self._closing or (why and (why.cancel_requested or why.worker_shutdown)):
            flight.abort()
        if why and why.cancel_requested:
            return
        self._adopt(flight)
        if why and not (why.not_found or why.timed_out):
            raise cancellation
        raise ApplicationError(  # for a cancellation, the SDK would log a stack trace
            "the worker let go of this delivery", category=ApplicationErrorCategory.BENIGN
        ) from None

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
