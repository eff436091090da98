"""What happens around every activity, so that a call that has finished is never made again.

A call is a task of its own, which outlives the activity that began it: when Temporal delivers
the activity again, it joins that task. So does the first delivery of a call that had a head start.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakValueDictionary

from pydantic import BaseModel
from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from stretto.activities.runtime.call import Call
from stretto.activities.runtime.deltas import Hub
from stretto.activities.runtime.grouping import Groups
from stretto.activities.runtime.heartbeats import Heartbeats
from stretto.activities.runtime.running_call import PUTTING_AWAY, RunningCall
from stretto.activities.runtime.services import Services
from stretto.activities.runtime.trails import Trail
from stretto.core.data.usage import NOTHING
from stretto.core.wire.calls import CallKind, CallNote, FunctionCall
from stretto.core.wire.failure import PlainFailure
from stretto.core.wire.payloads import MEDIUM, SMALL, content, payload_of, unpack
from stretto.core.wire.reuse import Basis, Needs
from stretto.core.wire.runs import PRIVATE_QUEUE

Handler = Callable[[Any, Call], Awaitable[Any]]

_ORPHAN_CHECK = 3.0
_QUICK = 0.05
"""Seconds for which a function may hold up its workflow task."""
_FIRST_PAUSE = 60.0
"""Seconds without head starts on a shared queue, once an activity has gone to another worker."""
_MANY_WORKFLOWS, _STRAINED = 16, 0.25


class Deliveries:
    """The calls in progress on one worker."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self.trails: WeakValueDictionary[str, Trail] = WeakValueDictionary()
        """By the run ids of the workflows in its cache."""
        self._running: dict[str, RunningCall] = {}
        self._deliveries: set[asyncio.Task[Any]] = set()
        self._groups = Groups()
        self._heartbeats = Heartbeats(services.blobs, self._running)
        self._closing = False
        self.winding_down = False
        """A poll that was open may still bring a workflow task. Its calls are for other workers."""
        self._ahead = not services.blobs.store.remote
        """A bucket's answers would take longer than the commit that a head start saves."""
        self._orphans: set[asyncio.Task[None]] = set()
        self._overdue: dict[str, asyncio.TimerHandle] = {}
        self._unclaimed: set[str] = set()
        """Calls with a head start whose activity may still come. Their receipts answer it."""
        self._pause, self._paused_until = _FIRST_PAUSE, 0.0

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
        note, info = unpack(CallNote, raw), activity.info()
        basis = basis_of(run_id := info.workflow_run_id or "", note.needs)
        if info.is_local:
            return await self._locally(handler, request, raw, note, basis, self.trails.get(run_id))
        if self._closing:
            raise _handed_on()
        running, wasted = self._running.get(note.name), NOTHING
        if running and not (then := running.call.basis).effect and basis.differences(then.depends):
            running.abort(recorded=False)  # an edit or a message has made its answer useless
            if running.trail and running.origin.startswith(run_id):  # so no history has its cost
                await asyncio.wait([running.task], timeout=2 * PUTTING_AWAY)
                wasted = running.outcome.spend if running.outcome else NOTHING
            running = None
        own = running and running.trail and running.origin == f"{run_id}/{note.attempt}"
        if running is None or (running.failed and not own):
            call = Call(note, self._services, basis)
            running = RunningCall(kind, call, run_id, info.task_queue, wasted)
            # A function may have been a local activity in a workflow task that then failed.
            look = note.name in self._unclaimed or (kind == "function" and self._ahead)
            running.start(lambda: handler(unpack(schema, request), call), look=look)
            self._add(running)
        self._claim(running)
        running.holders += 1
        self._services.get(Hub).queues.add(info.task_queue)
        streams = kind == "model" and not note.quiet
        heart = asyncio.create_task(self._heartbeats.beat(running.call, streams=streams))
        delivery = asyncio.current_task()
        assert delivery
        self._deliveries.add(delivery)
        try:
            async with self._groups.leaving_together(run_id):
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
        packed = payload_of(_told(running, note, basis), MEDIUM if note.roomy else SMALL)
        if outcome.error is None:
            return packed
        raise PlainFailure(
            outcome.error.message,
            packed,
            type=outcome.error.kind,
            non_retryable=True,  # the workflow retries, so that each try is counted and shown
            category=ApplicationErrorCategory.BENIGN,
        )

    async def _locally(
        self,
        handler: Handler,
        request: RawValue,
        raw: RawValue,
        note: CallNote,
        basis: Basis,
        trail: Trail | None,
    ) -> RawValue:
        """A function's `LocalCall`. It is empty if an ordinary activity must make or join the call.

        A workflow task that fails may meet new signals the next time. These can't change what a
        model has asked of a tool, but they could change any other effect's input.
        """
        running, asked = None, content(request)
        safe = not basis.effect or unpack(FunctionCall, request).value.form == "arguments"
        if trail and len(asked) <= MEDIUM and safe and not self._heartbeats.is_cancelled(note.name):
            running = self.start_ahead(
                "function", FunctionCall, handler, request, note, basis, trail
            )
        if not (running and await running.wait(_QUICK)):
            return payload_of(b"{}")
        self._claim(running)
        parts = asked, content(raw), _told(running, note, basis)
        whole = b'{"request":%b,"note":%b,"outcome":%b}' % parts
        return payload_of(whole, MEDIUM if note.roomy else SMALL)

    def head_starts_pay(self, trail: Trail) -> bool:
        """For model calls. Where many workflows wait for the processor, they would add to that."""
        if time.monotonic() < self._paused_until and not trail.queue.startswith(PRIVATE_QUEUE):
            return False
        return len(self.trails) <= _MANY_WORKFLOWS or self._groups.strained() < _STRAINED

    def start_ahead(
        self,
        kind: CallKind,
        schema: type[BaseModel],
        handler: Handler,
        request: RawValue,
        note: CallNote,
        basis: Basis,
        trail: Trail,
    ) -> RunningCall | None:
        """Starts a call whose workflow task isn't committed yet, and holds it for its activity."""
        shared = not trail.queue.startswith(PRIVATE_QUEUE)
        if self._closing or self.winding_down or not (note.ahead and self._ahead):
            return None
        if note.name in self._running or len(self._running) >= trail.slots:
            return None
        call = Call(note, self._services, basis)
        running = RunningCall(kind, call, trail.run_id, trail.queue)
        look = shared or kind == "function" or note.name in self._unclaimed
        if not running.start_ahead(lambda: handler(unpack(schema, request), call), trail, look):
            return None
        self._add(running)
        loop = asyncio.get_running_loop()
        self._overdue[note.name] = loop.call_later(_ORPHAN_CHECK, self._give_up, running, trail)
        return running

    def abort(self, name: str) -> None:
        if running := self._running.get(name):
            running.abort(recorded=True)
        else:
            self._heartbeats.expect_cancellation(name)

    async def cut_off(self, name: str) -> None:
        """Ends a call that no activity has come for, and waits for its receipt."""
        if (running := self._running.get(name)) and running.trail:
            running.abort(recorded=True)
            await asyncio.wait([running.task], timeout=2 * PUTTING_AWAY)

    def hand_back(self) -> None:
        """Stop every call, for Temporal to deliver to another worker."""
        self._closing = True
        for delivery in self._deliveries:
            delivery.cancel()
        for running in list(self._running.values()):
            if not running.holders:
                running.abort(recorded=False)

    async def all_ended(self) -> None:
        """Waits for every call, also those that Temporal has given up on, and their receipts."""
        while self._wanted() and not self._closing:
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        """Before the services close, or a call would record what that does to it as its end."""
        self._closing = True
        for running in list(self._running.values()):
            running.abort(recorded=False)
        for task in self._orphans:
            task.cancel()
        for timer in self._overdue.values():
            timer.cancel()
        if last := self._wanted():
            await asyncio.wait(last, timeout=PUTTING_AWAY)

    def _let_go(self, running: RunningCall, cancellation: asyncio.CancelledError) -> None:
        """Raises, unless it is the workflow that cancels: that one waits to hear the outcome."""
        why = activity.cancellation_details()
        if self._closing or (why and (why.cancel_requested or why.worker_shutdown)):
            running.abort(recorded=bool(why and why.cancel_requested))
        if why and why.cancel_requested:
            return
        self._orphan(running, activity.client())
        if why and not (why.not_found or why.timed_out):
            raise cancellation
        raise _handed_on() from None

    def _wanted(self) -> list[asyncio.Task[None]]:
        return [r.task for r in self._running.values() if not (r.failed or r.task.done())]

    def _add(self, running: RunningCall) -> None:
        self._running[running.call.note.name] = running
        running.task.add_done_callback(lambda _: self._forget(running))

    def _forget(self, running: RunningCall) -> None:
        name = running.call.note.name
        if self._running.get(name) is running and running.task.done() and name not in self._overdue:
            del self._running[name]

    def _claim(self, running: RunningCall) -> None:
        """From now on, history answers for this call."""
        running.trail, name = None, running.call.note.name
        self._unclaimed.discard(name)
        if timer := self._overdue.pop(name, None):
            timer.cancel()
            self._forget(running)

    def _give_up(self, running: RunningCall, trail: Trail) -> None:
        """Its activity is late, has gone to another worker, or will never be scheduled."""
        del self._overdue[name := running.call.note.name]
        if trail.queue.startswith(PRIVATE_QUEUE):
            self._unclaimed.add(name)
        elif not running.failed and time.monotonic() > self._paused_until:
            # There it waits for the receipt, and has no live text for a reader.
            self._pause, self._paused_until = 2 * self._pause, time.monotonic() + self._pause
        self._forget(running)
        self._orphan(running, trail.client)

    def _orphan(self, running: RunningCall, client: Client) -> None:
        self._orphans.add(task := asyncio.create_task(self._keep_while_wanted(running, client)))
        task.add_done_callback(self._orphans.discard)

    async def _keep_while_wanted(self, running: RunningCall, client: Client) -> None:
        """No delivery waits for this call, but its run, or a resume, may want the answer."""
        run = client.get_workflow_handle(running.call.note.run)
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


def _handed_on() -> ApplicationError:
    """Temporal delivers it again. For a cancellation, the SDK would log a stack trace."""
    benign = ApplicationErrorCategory.BENIGN
    return ApplicationError("the worker let go of this delivery", category=benign)


def _told(running: RunningCall, note: CallNote, basis: Basis) -> bytes:
    """Its outcome, for the workflow that asks now."""
    outcome = running.outcome
    assert outcome
    if note.doubt and outcome.effect and not outcome.error and basis.differences(outcome.depends):
        return running.encoded[:-1] + b',"stale":true}'
    return running.encoded
