"""One call as an activity: made, counted and retried."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from functools import partial

from pydantic import BaseModel, ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    CancelledError,
    FailureError,
    TimeoutError,
)

from stretto.core.data.errors import ErrorInfo, StepError
from stretto.core.data.plain import Json
from stretto.core.data.usage import NOTHING, Account
from stretto.core.wire.calls import ELSEWHERE, BlobLoad, CallKind, CallNote, LocalCall, Outcome
from stretto.core.wire.payloads import pack, unpack
from stretto.core.wire.reuse import Needs
from stretto.core.wire.runs import PRIVATE_QUEUE, Carry
from stretto.workflows.runtime.batches.gathering import Batches
from stretto.workflows.runtime.budgets.reservations import Release
from stretto.workflows.runtime.host import host
from stretto.workflows.runtime.run import Caller, Run

MAX_IN_FLIGHT = 500
_MAX_DETOURS = 100
# Temporal terminates a workflow at 51,200 events or 50 MB. Calls in flight need the rest.
MAX_EVENTS = 40_000
MAX_HISTORY_BYTES = 40 * 2**20
_STEPS_PER_TASK = 1000
_LOCAL = "stretto.local"
"""The patch from which on quick functions are local activities."""
_LOCAL_IN_A_ROW = 8
"""Until a workflow task ends, no signal arrives and no reader sees its calls."""
_FEW, _SHORT_HISTORY = 16, 2**20
_SLOWER_SHARED, _SLOWER_PRIVATE = 1.25, 1.5

# A call ends by its own timeout or stall limit. Temporal only has to notice a lost worker.
_NO_LIMIT = timedelta(days=366)
_HEARTBEAT_TIMEOUT = timedelta(seconds=10)
_REDELIVERY = RetryPolicy(
    initial_interval=timedelta(milliseconds=100),
    maximum_interval=timedelta(seconds=2),
    maximum_attempts=20,
)
_CANCELLED = Outcome(error=ErrorInfo(kind="cancelled", message="the call was cancelled"))


class Calls:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._turn = asyncio.Lock()
        self.batches = Batches(run, lambda: self.in_flight)
        self._task = self._started = self.in_flight = 0
        self._asked = self._local_in_a_row = 0
        self._recorded = 0
        """How many of the log's decisions are known to be in history."""
        self._charged: set[str] = set()

    async def pause(self) -> None:
        """Go on in the next workflow task: one that computes for 2 s counts as deadlocked."""
        await self.free_call("load", BlobLoad())

    async def pace(self, *, spawns: bool = False) -> None:
        """Lets only so many steps start in one workflow task. The rest follow, in their order.

        Steps that only queue here count too, since one that `spawns` may bring hundreds.
        """
        arrived_in = self._count_step()
        async with self._turn:
            if spawns:
                await asyncio.sleep(0)  # lets the steps of the one before it arrive
            if workflow.info().get_current_history_length() != arrived_in:
                self._count_step()
            if self._started > _STEPS_PER_TASK:
                await self.pause()

    def _count_step(self) -> int:
        task = workflow.info().get_current_history_length()
        self._started = self._started + 1 if task == self._task else 1
        self._task = task
        return task

    async def free_call(self, kind: CallKind, request: BaseModel) -> Json:
        """A call that is free and safe to repeat."""
        run = self._run
        # Calls of one name are joined on a worker, also those of different workflows of the run.
        key = run.key(kind, request.model_dump())
        note = CallNote(run=run.id, lineage=run.lineage, key=key, path="", quiet=True)
        for _ in range(_MAX_DETOURS):
            if (outcome := await self._activity(kind, request, note, None)).origin != ELSEWHERE:
                break
        return value_of(outcome)

    async def make(
        self,
        scope: Caller,
        kind: CallKind,
        request: BaseModel,
        key: str,
        needs: Needs,
        retries: int,
    ) -> Outcome:
        """The outcome of its last try."""
        run, ambient = self._run, scope.ambient
        attempt, detours = 1, 0
        self._asked += 1
        alone = kind == "function" and ambient.pulse >= 1 and await self._is_alone()
        reserve = partial(run.budgets.reserve, scope.path, scope.tally, request, self.free_call)
        while True:
            async with (
                self.batches.turn_of(scope, request, key, needs, reserve) as held,
                self._room,
            ):
                await self.check_history()
                release = held or await reserve()
                decided = self._recorded == run.log.decisions
                note = CallNote(
                    run=run.id,
                    lineage=run.lineage,
                    key=key,
                    path=scope.path,
                    span=scope.span,
                    attempt=attempt,
                    retries=retries - attempt + 1,
                    hurried=ambient.hurried,
                    pulse=self._heartbeat_interval(ambient.pulse),
                    timeout=scope.call_timeout,
                    deadline=ambient.deadline,
                    doubt=run.may_repeat,
                    priced=ambient.priced,
                    budgets=ambient.budgets,
                    quiet=ambient.quiet,
                    roomy=self._has_room(),
                    marks=run.log.take(),
                    needs=needs,
                    batch=ambient.batch if kind == "model" else "",
                    place=ambient.place,
                    ahead=run.format > 1 and (None if run.crowded else decided),
                )
                local, alone = alone and not run.open_work, False
                outcome = await self._activity(kind, request, note, scope, release, local=local)
            if outcome.origin == ELSEWHERE and (detours := detours + 1) < _MAX_DETOURS:
                continue  # the worker that runs this line has the function
            # A worker may have aborted it for a workflow task that then didn't count.
            spurious = outcome.error is not None and outcome.origin == "aborted"
            if not spurious and (outcome.retry_in is None or attempt > retries):
                return outcome
            if outcome.retry_in:
                await workflow.sleep(outcome.retry_in, summary=f"retry {scope.path}")
            attempt += 1

    async def charge_strays(self) -> None:
        """At the close: calls that only a failed task, or a command that was taken back, began."""
        run, info = self._run, workflow.info()
        # Only the worker knows that there may be some, so a marker tells a replay.
        ask = workflow.unsafe.is_replaying() or host().may_have_strays(info.run_id, run.lineage)
        if ask and workflow.patched("stretto.strays"):
            with suppress(StepError):  # a resume counts them too
                found = await self.free_call("strays", Carry(run_id=info.original_execution_run_id))
                for name in sorted(found.keys() - self._charged):
                    stray, known = Outcome(**found[name]), run.journal.calls.get(name)
                    if not (known and known.depends == stray.depends):
                        run.tally.add(Account(total=stray.spend, fresh=stray.spend))

    async def check_history(self) -> None:
        info = workflow.info()
        if (
            info.get_current_history_length() > MAX_EVENTS
            or info.get_current_history_size() > MAX_HISTORY_BYTES
        ):
            await self._run.open_work.idle()
            raise StepError(
                "this run's history is nearly as long as Temporal allows. Resume it to carry on "
                "with a fresh one, or use step.map(), which spreads rows over many.",
                "limit",
            )

    async def _is_alone(self) -> bool:
        """A local activity would hold up other calls, and several at once may not replay."""
        work, asked = self._run.open_work, self._asked
        if self.in_flight or self._local_in_a_row >= _LOCAL_IN_A_ROW or self._run.format == 1:
            return False
        if not workflow.patched(_LOCAL):
            return False
        first = not work
        await work.follow(workflow.wait_condition(lambda: True), lambda: None)
        return first and asked == self._asked

    def _has_room(self) -> bool:
        few = len(self._run.open_work) < _FEW
        return few and workflow.info().get_current_history_size() < _SHORT_HISTORY

    def _heartbeat_interval(self, usual: float) -> float:
        """Each heartbeat is a commit, and those of hundreds of calls can swamp the server.

        On a shared queue, another worker must still take over within 15 seconds. On a private
        one none waits to, and a cancellation reaches the call directly.
        """
        if max(len(self._run.open_work), self._run.rows) < _FEW:
            return usual
        private = workflow.info().task_queue.startswith(PRIVATE_QUEUE)
        return usual * (_SLOWER_PRIVATE if private else _SLOWER_SHARED)

    async def _activity(
        self,
        kind: CallKind,
        request: BaseModel,
        note: CallNote,
        scope: Caller | None,
        release: Release | None = None,
        *,
        local: bool = False,
    ) -> Outcome:
        if self._run.open_work.closing and kind not in ("turn", "strays"):
            raise asyncio.CancelledError
        if rehearsal := host().rehearsal:
            return rehearsal.perform(kind, request, note)
        name, arguments = f"stretto.{kind}", [pack(request), pack(note)]
        summary = note.path[-200:] + f" (try {note.attempt})" * (note.attempt > 1) or None
        stopped, task, decisions = False, 0, self._run.log.decisions

        def schedule() -> workflow.ActivityHandle[RawValue]:
            nonlocal task
            task, self._local_in_a_row = workflow.info().get_current_history_length(), 0
            return workflow.start_activity(
                name,
                args=arguments,
                result_type=RawValue,
                activity_id=note.key,
                summary=summary,
                start_to_close_timeout=_NO_LIMIT,
                heartbeat_timeout=_HEARTBEAT_TIMEOUT * max(1, note.pulse),
                retry_policy=_REDELIVERY,
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )

        handle = None if local else schedule()
        self.in_flight += 1
        if scope and scope.ambient.trial:
            scope.tally.await_bills(1)

        async def ended() -> Outcome:
            nonlocal handle
            if handle is None:
                self._local_in_a_row += 1
                if outcome := await _locally(name, arguments, summary):
                    return outcome
                if stopped:
                    self._run.log.put_back(note.marks)
                    return _CANCELLED
                handle = schedule()
            outcome = unpack(Outcome, await handle)
            self._recorded = max(self._recorded, decisions)
            return outcome

        async def settle() -> Outcome:
            try:
                outcome = await ended()
            except ActivityError as error:
                outcome = _failure(error)
            finally:
                self.in_flight -= 1
                if scope and scope.ambient.trial:
                    scope.tally.await_bills(-1)
            if scope and kind != "mcp_tools":
                scope.tally.add(Account(total=outcome.spend, fresh=outcome.spend, made=1))
                if not outcome.error or outcome.spend != NOTHING:
                    self._charged.add(note.charged_as(outcome))
            if release:  # only now, since a cancelled call spends until it has ended
                release(outcome)
            return outcome

        def stop() -> None:
            nonlocal stopped
            unsent = handle and not stopped and task == workflow.info().get_current_history_length()
            if unsent and self._run.format > 1:  # so it never reaches history
                self._run.log.put_back(note.marks)
            if (
                not stopped
                and (not handle or handle.cancel())
                and not workflow.unsafe.is_replaying()
            ):
                host().abort(note.name)
            stopped = True

        return await self._run.open_work.follow(settle(), stop)


async def _locally(name: str, arguments: list[RawValue], summary: str | None) -> Outcome | None:
    """None unless the worker has made the call at once. It is never cancelled, being so short."""
    try:
        made: RawValue = await workflow.execute_local_activity(
            name,
            args=arguments,
            result_type=RawValue,
            summary=summary,
            start_to_close_timeout=_NO_LIMIT,
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
    except FailureError:
        return None
    return unpack(LocalCall, made).outcome


def value_of(outcome: Outcome) -> Json:
    if error := outcome.error:
        raise StepError(error.message, error.kind, transient=error.transient)
    return outcome.value


def _failure(error: ActivityError) -> Outcome:
    match error.cause:
        case ApplicationError(details=[outcome]):
            try:
                return Outcome.model_validate(outcome)
            except ValidationError:
                info = ErrorInfo(kind="error", message=error.cause.message)
        case CancelledError():
            return _CANCELLED
        case TimeoutError():
            info = ErrorInfo(
                kind="connection",
                message=f"{_REDELIVERY.maximum_attempts} times, the worker died or froze during "
                "this call. Look for a crash, or for blocking code in an async step.",
                transient=True,
            )
        case _:
            info = ErrorInfo(kind="error", message=str(error.cause or error))
    return Outcome(error=info)
