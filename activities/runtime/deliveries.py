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

from stretto.activities.runtime.call import Call
from stretto.activities.runtime.deltas import Hub
from stretto.activities.runtime.grouping import Groups
from stretto.activities.runtime.heartbeats import Heartbeats
from stretto.activities.runtime.running_call import PUTTING_AWAY, RunningCall
from stretto.activities.runtime.services import Services
from stretto.core.wire.calls import CallKind, CallNote
from stretto.core.wire.failure import PlainFailure
from stretto.core.wire.payloads import MEDIUM, SMALL, payload_of, unpack
from stretto.core.wire.reuse import Basis, Needs

Handler = Callable[[Any, Call], Awaitable[Any]]

_ORPHAN_CHECK = 3.0


class Deliveries:
    """The calls in progress on one worker."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._running: dict[str, RunningCall] = {}
        self._deliveries: set[asyncio.Task[Any]] = set()
        self._groups = Groups()
        self._heartbeats = Heartbeats(services.blobs, self._running)
        self._closing = False
        self._orphans: set[asyncio.Task[None]] = set()

    async def perform(
        self,
        kind: CallKind,
        schema: type[BaseModel],
        handler: Handler,
        request: RawValue,
        raw: RawValue,
        basis_of: Callable[[str, Needs], Basis],
    ) -> RawValue:
        """The body of every activity."""
        note = unpack(CallNote, raw)
        basis = basis_of(activity.info().workflow_run_id or "", note.needs)
        running = self._running.get(note.name)
        if running and not (then := running.call.basis).effect and basis.differences(then.depends):
            running.abort(recorded=False)  # an earlier run's, whose answer an edit has made useless
            running = None
        if running is None or running.failed:
            call = Call(note, self._services, basis)
            running = RunningCall(kind, call, lambda: handler(unpack(schema, request), call))
            self._running[note.name] = running
            running.task.add_done_callback(lambda _: self._forget(running))
        running.holders += 1
        self._services.get(Hub).queues.add(activity.info().task_queue)
        streams = kind == "model" and not note.quiet
        heart = asyncio.create_task(self._heartbeats.beat(running.call, streams=streams))
        delivery = asyncio.current_task()
        assert delivery
        self._deliveries.add(delivery)
        try:
            async with self._groups.leaving_together(activity.info().workflow_run_id):
                await running.ended.wait()
        except asyncio.CancelledError as cancellation:
            if not running.outcome:
                self._let_go(running, cancellation)
        finally:
            heart.cancel()
            running.holders -= 1
            self._deliveries.discard(delivery)
        await running.ended.wait()
        outcome = running.outcome
        assert outcome
        encoded = running.encoded
        if (
            note.doubt
            and outcome.effect
            and not outcome.error
            and basis.differences(outcome.depends)
        ):
            encoded = encoded[:-1] + b',"stale":true}'
        packed = payload_of(encoded, MEDIUM if note.roomy else SMALL)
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
        if running := self._running.get(name):
            running.abort(recorded=True)
        else:
            self._heartbeats.expect_cancellation(name)

    def hand_back(self) -> None:
        """Stop every call, for Temporal to deliver to another worker."""
        self._closing = True
        for delivery in self._deliveries:
            delivery.cancel()

    async def all_ended(self) -> None:
        """Waits for every call, also those that Temporal has given up on, and their receipts."""
        while self._wanted() and not self._closing:
            await asyncio.sleep(0.02)

    async def aclose(self) -> None:
        for running in list(self._running.values()):
            running.abort(recorded=False)
        for task in self._orphans:
            task.cancel()
        if last := self._wanted():
            await asyncio.wait(last, timeout=PUTTING_AWAY)

    def _let_go(self, running: RunningCall, cancellation: asyncio.CancelledError) -> None:
        """Raises, unless it is the workflow that cancels: that one waits to hear the outcome."""
        why = activity.cancellation_details()
        if self._closing or (why and (why.cancel_requested or why.worker_shutdown)):
            running.abort(recorded=bool(why and why.cancel_requested))
        if why and why.cancel_requested:
            return
        self._orphans.add(task := asyncio.create_task(self._keep_while_wanted(running)))
        task.add_done_callback(self._orphans.discard)
        if why and not (why.not_found or why.timed_out):
            raise cancellation
        raise ApplicationError(  # for a cancellation, the SDK would log a stack trace
            "the worker let go of this delivery", category=ApplicationErrorCategory.BENIGN
        ) from None

    def _wanted(self) -> list[asyncio.Task[None]]:
        return [running.task for running in self._running.values() if not running.failed]

    def _forget(self, running: RunningCall) -> None:
        if self._running.get(running.call.note.name) is running:
            del self._running[running.call.note.name]

    async def _keep_while_wanted(self, running: RunningCall) -> None:
        """Temporal has given up on this delivery, but its run, or a resume, may want the answer."""
        run = activity.client().get_workflow_handle(running.call.note.run)
        unwanted = 0
        while unwanted < 2:
            for _ in range(3):
                if await running.wait(_ORPHAN_CHECK / 3) or running.holders:
                    return
            try:
                over = (await run.describe()).status != WorkflowExecutionStatus.RUNNING
            except RPCError as error:
                over = error.status == RPCStatusCode.NOT_FOUND
            unwanted = unwanted + 1 if over else 0
        running.abort(recorded=False)
