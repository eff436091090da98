"""One call in progress, as the code that carries it out sees it."""

import asyncio
import concurrent.futures
import contextvars
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from temporalio import activity
from temporalio.client import WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.common import RawValue
from temporalio.service import RPCError

from stretto.activities.runtime.deltas import Stream
from stretto.activities.runtime.services import Services
from stretto.core.code.context import Context
from stretto.core.data.errors import timed_out
from stretto.core.data.files import File
from stretto.core.data.plain import Json, digest
from stretto.core.data.usage import NOTHING, Spend
from stretto.core.wire.approvals import ASK
from stretto.core.wire.calls import Answer, Approval, CallNote
from stretto.core.wire.outages import Outage
from stretto.core.wire.payloads import pack, payload_of, unpack
from stretto.core.wire.reuse import Basis


class Stop(threading.Event):
    """Knows whether a function has seen it set, and so may have returned with half its work."""

    heeded = False

    def is_set(self) -> bool:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> bool:
        self.heeded = super().wait(timeout)
        return self.heeded


class Call:
    """A handler is `async def (request, call)`. It returns its answer or raises a `StepError`.

    It is cancelled like any task. Heartbeats, retries and receipts happen around it.
    """

    def __init__(self, note: CallNote, services: Services, basis: Basis | None = None) -> None:
        self.note = note
        self.basis = basis or Basis()
        self.services = services
        self.stream = Stream(note, services)
        self.values: dict[str, Json] = {}
        """The run's `context=`, where the request has it."""
        self.cancelled = Stop()
        self.late: Callable[[], Awaitable[Any]] | None = None
        """Set while work goes on that can't be interrupted. Gives its answer, on any loop."""
        self.answered = False
        """Set once only storing is left to do. A cancellation then waits for that."""
        self.meter: Callable[[], Spend] = lambda: NOTHING
        """Says what the call has cost so far. It is read however the call ends."""

    @property
    def idempotency_key(self) -> str:
        return self.note.idempotency_key

    def context(self, values: dict[str, Json]) -> Context:
        note = self.note
        ends = [note.deadline, note.timeout and time.time() + note.timeout]
        return Context(
            run_id=note.run,
            path=note.path,
            idempotency_key=self.idempotency_key,
            attempt=note.attempt,
            deadline=min(filter(None, ends), default=None),
            values=values,
            cancelled=self.cancelled,
            deps=self.services.deps,
        )

    async def ask(self, request_number: int, title: str, input: Json) -> bool:
        """Waits for the answer. The same request from a repeated call gets the same one."""
        note, secrets = self.note, self.services.secrets
        id = digest(note.key, request_number, title, input)[:10]
        shown, covers = {"title": title, "input": input}, digest(note.path, title)[:10]
        approval = Approval(id=id, path=note.path, input=shown, step=title, covers=covers)
        question = payload_of(secrets.scrub_json(pack(approval).payload.data.decode()).encode())
        root, outage = activity.client().get_workflow_handle(note.run), Outage()
        while True:
            try:
                answer = await root.execute_update(ASK, question, id=id, result_type=RawValue)
                return unpack(Answer, answer).approved
            except RPCError as error:
                await outage.wait(error, math.inf)  # the call ends with its run
            except WorkflowUpdateRPCTimeoutOrCancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from None
                await asyncio.sleep(1)

    async def store(self, file: File) -> File:
        """A file that this call made, stored without the worker's credentials."""
        return await self.services.blobs.put_file(file, self.note.path, self.services.secrets)

    @asynccontextmanager
    async def timed(self) -> AsyncIterator[None]:
        """Applies the step's timeout. Enter it after any queueing, which uses up none of it."""
        try:
            async with asyncio.timeout(self.note.timeout) as clock:
                yield
        except TimeoutError:
            if not clock.expired():
                raise
            self.cancelled.set()
            raise timed_out(self.note.timeout or 0) from None


def in_thread(function: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """A daemon thread each: in a pool, stuck functions would hold up other calls, and exit."""
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except StopIteration as error:  # asyncio can't carry this one
                outcome.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return outcome
