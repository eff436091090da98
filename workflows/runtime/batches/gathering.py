"""Gathers the calls that wait, from this workflow and its children, once all else has come to rest.

A child passes its lot to its parent, and gives up its slot there while it rests. When the lot's
batches have ended, each call is made as the usual activity, which finds its answer in the blob
store, or else asks directly.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

from pydantic import BaseModel
from temporalio import workflow

from stretto.core.data.errors import ErrorInfo, StepError
from stretto.core.data.plain import Json
from stretto.core.data.values import Value
from stretto.core.wire.batches import Due, Lot, reserve_for
from stretto.core.wire.calls import CallNote, Outcome
from stretto.core.wire.plans import Plan
from stretto.core.wire.reuse import ROW, STEP, Needs
from stretto.core.wire.turns import Turn
from stretto.workflows.runtime.batches.slots import SLOTS, Slot
from stretto.workflows.runtime.batches.submitter import EVERY, Submitter, perform
from stretto.workflows.runtime.budgets.reservations import Release
from stretto.workflows.runtime.budgets.tallies import Tally
from stretto.workflows.runtime.host import host
from stretto.workflows.runtime.messaging import parent_id
from stretto.workflows.runtime.open_work import until_done
from stretto.workflows.runtime.run import Caller, Run

_CALLS_AT_ONCE = 250
_LONG_HISTORY = 30_000
"""Each round adds events. From here on there are no more, so that the run has room to end."""


@dataclass(eq=False)
class _Waiting:
    """A call of this workflow, or a child's lot."""

    due: Due
    call: tuple[Turn, CallNote] | None = None
    model: str | None = None
    row: str = ""
    lot: Lot = field(default_factory=Lot)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Child:
    slots: tuple[Slot, ...]
    held: AsyncExitStack | None = None
    heard: list[float] = field(default_factory=list)
    """The stamp of its latest signal. They may overtake each other."""


class Batches:
    def __init__(self, run: Run, in_flight: Callable[[], int]) -> None:
        self._run, self._in_flight = run, in_flight
        self._submitters: dict[str, Submitter] = {}
        self._waiting: list[_Waiting] = []
        self._children: dict[str, _Child] = {}
        self._busy = self._changes = 0
        self._over: set[str] = set()
        """The deadlines for which there are no more batches."""
        self._direct: set[str | None] = set()
        """The models that have no batch API."""
        parent = run.request.parent
        self._inherited = parent and parent.ambient.due
        self._awake, self._waking, self._begun = True, asyncio.Lock(), False

    @asynccontextmanager
    async def within(
        self, step: Caller, span: float | None, plan: Plan, value: Value
    ) -> AsyncIterator[None]:
        """Gives this step a deadline, unless it has inherited an earlier one."""
        if step.ambient.due:
            self._begin()
        if (due := self._due(step, span, plan, value)) is None:
            yield
            return
        self._begin()
        submitter = self._submitters[due.name] = Submitter(self._run, due)
        step.ambient = step.ambient.model_copy(update={"due": due})
        try:
            yield
            await submitter.wind_down()
        except Exception:
            await until_done(self._close(due, step.tally))
            raise
        except asyncio.CancelledError:
            self._close(due, step.tally)
            raise
        await until_done(self._close(due, step.tally))

    @asynccontextmanager
    async def unless_hurried(self, step: Caller, plan: Plan, timed: bool) -> AsyncIterator[None]:
        """A step that can't wait goes directly. If it is `timed` here, it first takes its slot."""
        due, ends = step.ambient.due, plan.timeout and self._run.log.now() + plan.timeout
        if due and (plan.kind in ("race", "pool") or (ends and ends < due.end)):
            due = due.model_copy(update={"direct": True})
            step.ambient = step.ambient.model_copy(update={"due": due})
            # With no timeout, it could wait for ever for a budget that calls without a slot hold.
            if timed or not step.tally.capped():
                async with self._working(SLOTS.get()):
                    yield
                return
        yield

    @asynccontextmanager
    async def turn_of(
        self,
        step: Caller,
        request: BaseModel,
        key: str,
        needs: Needs,
        reserve: Callable[[], Awaitable[Release | None]],
    ) -> AsyncIterator[Release | None]:
        """Around each try of a call. Under a deadline, it gives the call's reservation."""
        if (due := step.ambient.due) is None:
            yield None
            return
        release = await reserve()
        async with AsyncExitStack() as working:
            try:
                if isinstance(request, Turn) and self._may_wait(due, step.tally.model):
                    await self._wait(step, due, request, key, needs)
                await working.enter_async_context(self._working(SLOTS.get()))
            except asyncio.CancelledError:
                if release:
                    release(Outcome(error=ErrorInfo(kind="cancelled", message="")))
                raise
            yield release

    @asynccontextmanager
    async def child(self, step: Caller, id: str) -> AsyncIterator[None]:
        """Around a child workflow, which counts as a call in progress while it is awake."""
        if step.ambient.due is None:
            yield
            return
        child = self._children[id] = _Child(SLOTS.get())
        try:
            await self._rouse(id)
            yield
        finally:
            del self._children[id]
            if child.held:
                await child.held.aclose()

    async def sweep(self) -> None:
        """Ends and counts what earlier runs have left under deadlines that this one lacks."""
        if self._run.journal.batched and not self._run.request.parent:
            await Submitter(self._run, EVERY).settle(self._run.tally)

    def _due(self, step: Caller, span: float | None, plan: Plan, value: Value) -> Due | None:
        run, ambient, queue = self._run, step.ambient, workflow.info().task_queue
        due, now = ambient.due, run.log.now()
        if not (span or (due and due.queue != queue)) or host().rehearsal:
            return None
        name = run.key("within", ambient.salt, step.path)
        if span:
            was, end = run.journal.decisions.get(name) or (None, 0)
            if was != span or (end < now and name not in run.journal.carried):
                end = now + span
            run.log.decide(name, [span, end])
            if (
                ambient.pulse >= 1
                and end <= (ambient.deadline or end)
                and not (due and due.end <= end)
            ):
                reserve = reserve_for(plan, value, span)
                return Due(name=name, queue=queue, span=span, end=end, reserve=reserve)
        if due and due.queue != queue:
            return due.model_copy(update={"name": name, "queue": queue})
        return None

    def _begin(self) -> None:
        if not self._begun and not host().rehearsal:
            self._begun = True
            self._run.messaging.handlers["batch"] = self._heard
            self._run.keep_running(self._keep_gathering())

    def _close(self, due: Due, tally: Tally) -> asyncio.Task[None]:
        self._over.add(due.name)
        return self._run.open_work.start(self._submitters[due.name].settle(tally))

    def _may_wait(self, due: Due, model: str | None) -> bool:
        run = self._run
        # However late it is, a batch of an earlier run may have the answer.
        worth_it = run.log.now() < due.cancel_at or run.may_repeat or bool(run.request.journal)
        return worth_it and not (due.direct or due.name in self._over or model in self._direct)

    async def _wait(self, step: Caller, due: Due, turn: Turn, key: str, needs: Needs) -> None:
        run, ambient = self._run, step.ambient
        about = {"key": key, "path": step.path, "needs": needs, "priced": ambient.priced}
        note = CallNote(run=run.id, lineage=run.lineage, batch="gather", **about)
        row = next((each for each in ambient.place.site.split(STEP) if each[:1] == ROW), "")
        waiting = _Waiting(
            due, (turn, note), step.tally.model, row, Lot(capped=bool(ambient.budgets))
        )
        self._add(waiting)
        await run.open_work.follow(waiting.ended.wait(), waiting.ended.set)

    def _add(self, waiting: _Waiting) -> None:
        self._waiting.append(waiting)
        self._changes += 1

    @asynccontextmanager
    async def _working(self, slots: tuple[Slot, ...]) -> AsyncIterator[None]:
        self._busy += 1
        try:
            async with self._waking:
                if not self._awake:
                    await self._ask_parent(resting=False)
            async with AsyncExitStack() as held:
                for slot in slots:
                    await held.enter_async_context(slot)
                yield
        finally:
            self._busy, self._changes = self._busy - 1, self._changes + 1

    def _is_at_rest(self) -> bool:
        return not (self._busy or self._in_flight())

    def _owes_rest(self) -> bool:
        idle = self._awake and self._is_at_rest() and not self._run.open_work.closing
        return bool(self._inherited and idle)

    async def _keep_gathering(self) -> None:
        run = self._run
        while True:
            await workflow.wait_condition(lambda: bool(self._waiting) or self._owes_rest())
            await self._linger()
            waiting, self._waiting = self._waiting, []
            rounds = []
            for due in {each.due.name: each.due for each in waiting}.values():
                own = [each for each in waiting if each.due == due and not each.ended.is_set()]
                rounds.append((due, own, await self._gather(due, own)))
            for due, own, lot in rounds:
                rests = lot.parts and due.name not in self._submitters and self._owes_rest()
                self._awake = self._awake and not rests
                asyncio.create_task(self._round(due, own, lot, resting=bool(rests)))  # noqa: RUF006
            if not rounds and self._owes_rest():
                self._awake = False
                run.messaging.tell(parent_id(), "batch", self._notice(resting=True))
            await workflow.wait_condition(lambda: True)

    async def _linger(self) -> None:
        """Until all rests, so that one batch takes many calls, or for a tenth of the time left."""
        now = self._run.log.now
        last = min((now() + (each.due.cancel_at - now()) / 10 for each in self._waiting), default=0)
        while True:
            if not self._is_at_rest() and now() < last:
                with suppress(TimeoutError):
                    await workflow.wait_condition(self._is_at_rest, timeout=last - now())
            changes = self._changes
            if self._children and now() < last:
                await workflow.sleep(1)  # a loan from the budget may be on its way to one
            for _ in range(2):  # lets other code go as far as it can
                await workflow.wait_condition(lambda: True)
            if now() >= last or (self._is_at_rest() and changes == self._changes):
                return

    async def _gather(self, due: Due, waiting: list[_Waiting]) -> Lot:
        parts = [part for each in waiting for part in each.lot.parts]
        calls = [each for each in waiting if each.call and due.name not in self._over]
        rows = set()
        for first in range(0, len(calls), _CALLS_AT_ONCE):
            some = calls[first : first + _CALLS_AT_ONCE]
            made = await perform(self._run, due, "gather", calls=[each.call for each in some])
            for each, part in zip(some, made.value or [""] * len(some), strict=True):
                if part is None:
                    self._direct.add(each.model)
                if part:
                    parts.append(part)
                    rows.add(each.row)
                else:
                    each.ended.set()
        count = len(rows) + sum(each.lot.rows for each in waiting)
        capped = any(each.lot.capped for each in waiting)
        return Lot(parts=list(dict.fromkeys(parts)), rows=count, capped=capped)

    async def _round(self, due: Due, waiting: list[_Waiting], lot: Lot, *, resting: bool) -> None:
        if lot.parts and (submitter := self._submitters.get(due.name)):
            await submitter.see_through(lot)
        elif lot.parts and await self._ask_parent(resting=resting, lot=lot):
            self._over.add(due.name)
        too_long = workflow.info().get_current_history_length() > _LONG_HISTORY
        if too_long or self._run.log.now() >= due.cancel_at:
            self._over.add(due.name)
        for each in waiting:
            each.ended.set()

    def _notice(self, *, resting: bool, lot: Lot | None = None) -> Json:
        self._changes += 1
        about = {"resting": resting, "stamp": [self._run.log.now(), self._changes]}
        if lot and self._inherited:
            return about | {"lot": lot.model_dump(), "due": self._inherited.model_dump()}
        return about

    async def _ask_parent(self, *, resting: bool, lot: Lot | None = None) -> bool:
        """Its answer comes with a slot, and says whether the time for batches is over."""
        over = True
        with suppress(StepError):  # background work may outlive its parent
            notice = self._notice(resting=resting, lot=lot)
            over = await self._run.messaging.ask(parent_id(), "batch", notice)
        self._awake = True
        return over

    async def _heard(self, id: str, notice: Json) -> bool:
        child, waiting = self._children.get(id) or _Child(()), None
        latest, child.heard = notice["stamp"] > child.heard, max(child.heard, notice["stamp"])
        if notice["resting"] and latest and (held := child.held):
            child.held = None
            await held.aclose()
        if "lot" in notice and id in self._children:
            self._add(waiting := _Waiting(Due(**notice["due"]), lot=Lot(**notice["lot"])))
            await waiting.ended.wait()
        if waiting or not notice["resting"]:
            await self._rouse(id)
        if id not in self._children:  # an answer could overtake its cancellation, and start calls
            await asyncio.get_running_loop().create_future()
        return bool(waiting and waiting.due.name in self._over)

    async def _rouse(self, id: str) -> None:
        if child := self._children.get(id):
            async with AsyncExitStack() as held:
                await held.enter_async_context(self._working(child.slots))
                if self._children.get(id) is child and not child.held:
                    child.held = held.pop_all()
