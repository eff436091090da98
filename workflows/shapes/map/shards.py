"""A wide map's child workflows, and how its slots pass from one to the next."""

import asyncio
from collections import deque
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from temporalio import workflow

from stretto.core.data.errors import ErrorInfo
from stretto.core.data.failures import describe
from stretto.core.data.plain import Json, digest
from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.wire.calls import BlobLoad
from stretto.core.wire.plans import MapPlan, changed
from stretto.core.wire.reuse import STEP
from stretto.core.wire.shards import SHARD_SLOTS, Order, Report, Shard
from stretto.workflows.runtime.batches.slots import work_in
from stretto.workflows.runtime.children import in_child
from stretto.workflows.runtime.messaging import parent_id
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.map.rows import Rows, rows_are

_THRIFT = ((400, 8.0), (150, 1.0), (-1, 0.25))
"""The more shards, the bigger the lots in which they hand back slots: each lot adds to history."""


@dataclass(eq=False)
class _Open:
    """A shard that is running. It has `slots`, and could use `wanted` more."""

    slots: int
    wanted: int
    id: str | None = None


class Shards:
    """The map's side: it owns the slots, and lends them out."""

    def __init__(
        self,
        plan: MapPlan,
        scope: Scope,
        common: Value,
        salt: str,
        journal: str | None,
        *,
        keep: bool,
    ) -> None:
        self._scope, self._common, self._salt, self._journal = scope, common, salt, journal
        self._plan = changed(plan, key=None, budget=None, timeout=None, approval=False)
        self._keep = keep
        self._open: dict[_Open, asyncio.Task[None]] = {}
        self._reports: list[Report] = []
        self._halt: ErrorInfo | None = None
        self._told: set[str] = set()
        self._thrift = 0.0
        self._news = False
        self._awake = ceil(plan.concurrency / SHARD_SLOTS)
        """Under `within=` all shards are open, and so many at a time share the slots."""
        self._room = asyncio.Semaphore(self._awake) if scope.ambient.due else None

    async def run(self, shards: list[Shard]) -> list[Report]:
        waiting = deque((number, shard) for number, shard in enumerate(shards) if shard.size)
        self._thrift = next(thrift for many, thrift in _THRIFT if len(waiting) > many)
        try:
            while not (self._plan.on_error == "stop" and any(r.failed for r in self._reports)):
                if self._halt:
                    self._spread(self._halt)
                else:
                    self._lend(waiting)
                if not self._open:
                    break
                self._news = False
                await workflow.wait_condition(lambda: self._news)
        finally:
            for task in list(self._open.values()):
                task.cancel()
        return [Report(halt=self._halt), *self._reports]

    def _lend(self, waiting: deque[tuple[int, Shard]]) -> None:
        while self._room and waiting:
            each = _Open(slots=self._plan.concurrency // self._awake, wanted=0)
            self._open[each] = asyncio.create_task(self._child(each, *waiting.popleft()))
        free = 0 if self._room else self._plan.concurrency - sum(each.slots for each in self._open)
        if self._scope.reuse.rehearsal:  # where a row that would run never frees its slot
            free = len(waiting) * SHARD_SLOTS
        for each in self._open:
            more = min(free, each.wanted)
            free -= more  # kept for it, if it has yet to start
            if more and each.id:
                each.slots, each.wanted = each.slots + more, each.wanted - more
                self._scope.run.messaging.tell(each.id, "slots", more)
        while free and waiting:
            number, shard = waiting.popleft()
            most = min(SHARD_SLOTS, shard.size)
            each = _Open(slots=min(free, most), wanted=max(0, most - free))
            free -= each.slots
            self._open[each] = asyncio.create_task(self._child(each, number, shard))
        if not (waiting or any(each.wanted for each in self._open)):
            self._thrift = SHARD_SLOTS  # the last ones keep their slots, which nobody could use

    def _spread(self, halt: ErrorInfo) -> None:
        for each in self._open:
            if each.id and each.id not in self._told:
                self._told.add(each.id)
                self._scope.run.messaging.tell(each.id, "halt", halt.model_dump())

    async def _child(self, each: _Open, number: int, shard: Shard) -> None:
        scope, run = self._scope, self._scope.run
        work_in(self._room)

        async def returned(sender: str, notice: Json) -> None:
            each.slots, each.wanted = each.slots - notice["slots"], 0
            self._heard(notice["halt"] and ErrorInfo.model_validate(notice["halt"]))

        def started(id: str) -> None:
            each.id = id
            run.messaging.handlers[f"idle {id}"] = returned
            self._heard(None)

        order = Order(
            shard=shard,
            salt=self._salt,
            slots=each.slots,
            thrift=self._thrift,
            level=scope.level,
            quiet=scope.ambient.quiet,
            keep=self._keep,
        )
        name = digest("shard", self._salt, number)
        fields = {"data": order, "form": "shard", "identity": name}
        # A shard has the map's own path, so that rows have the same keys with shards as without.
        above, _, label = scope.path.rpartition("/")
        place = scope.ambient.place
        if not place.actor:
            place = place.model_copy(update={"site": place.site.rpartition(STEP)[0]})
        try:
            result = await in_child(
                replace(scope, path=above).but(quiet=True, place=place),
                self._plan,
                self._common.model_copy(update=fields),
                label,
                key=run.key("shard", self._salt, number),
                journal=run.journal.children.get(name, shard.like.get("journal", self._journal)),
                like=shard.like,
                delegated=False,
                on_start=started,
            )
            self._reports.append(Report.model_validate(result.output))
            self._heard(self._reports[-1].halt)
        except Exception as error:
            self._heard(describe(error, scope.path))
        finally:
            del self._open[each]
            self._news = True

    def _heard(self, halt: ErrorInfo | None) -> None:
        self._halt, self._news = self._halt or halt, True


async def work_on_shard(plan: MapPlan, value: Value, scope: Scope) -> Result[Any]:
    """The child's side. Its rows' events are the map's own."""
    run, order = scope.run, Order.model_validate(value.data)
    shard, slots = order.shard, order.slots
    if shard.blob:
        shard = Shard.model_validate(await scope.calls.free_call("load", BlobLoad(blob=shard.blob)))
    assert run.request.parent
    run.crowded = min(plan.concurrency, shard.size) > SHARD_SLOTS
    scope = replace(scope, key=run.request.parent.span, level=order.level).but(quiet=order.quiet)
    rows_are(scope, order.salt, shard.jobs, here=True, loose=True)
    rows = Rows(plan, scope, value, order.salt, shard, keep=order.keep)

    async def lent(sender: str, more: Json) -> None:
        nonlocal slots
        slots += more
        rows.widen(more)

    async def halted(sender: str, reason: Json) -> None:
        rows.halt(ErrorInfo.model_validate(reason))

    def hand_back() -> None:
        nonlocal slots
        idle = slots - rows.busy
        if idle and (rows.halted or idle >= order.thrift * rows.busy):
            slots -= idle
            notice = {"slots": idle, "halt": rows.halted and rows.halted.model_dump()}
            run.messaging.tell(parent_id(), f"idle {workflow.info().workflow_id}", notice)

    run.messaging.handlers.update(slots=lent, halt=halted)
    report = await rows.run(order.slots, hand_back)
    return Result(output=report.model_dump(mode="json"))
