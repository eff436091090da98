"""Works through the rows that one workflow has, so many at a time."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from temporalio import workflow

from stretto.core.data.errors import ErrorInfo, StepError
from stretto.core.data.failures import RunFailed, describe
from stretto.core.data.files import File
from stretto.core.data.origins import Origin
from stretto.core.data.plain import Json, digest
from stretto.core.data.sampling import Measured
from stretto.core.data.values import Value
from stretto.core.wire.plans import MapPlan
from stretto.core.wire.reuse import ROW
from stretto.core.wire.shards import Job, Key, Report, Shard
from stretto.workflows.runtime.batches.slots import work_in
from stretto.workflows.runtime.scope import Scope

_HOPELESS_AFTER = {"auth": 3, "quota": 3, "config": 3, "connection": 100}
"""So many failures of one kind in a row show that the rows aren't at fault."""


def row_of(key: Key, output: Json, error: ErrorInfo | None) -> dict[str, Json]:
    if error is None:
        return {"key": key, "status": "completed", "output": output, "error": None}
    status = "cancelled" if error.kind == "cancelled" else "failed"
    return {"key": key, "status": status, "output": None, "error": error.model_dump()}


def row_stem(salt: str) -> str:
    """Starts the label of each row of one run of a map."""
    return ROW + salt[:6]


def rows_are(scope: Scope, salt: str, jobs: list[Job], *, here: bool, loose: bool) -> None:
    """Tells a resumed run which rows the map has today."""
    if (effects := scope.reuse.effects) and not scope.ambient.place.actor:
        stem = scope.ambient.place.below(row_stem(salt)).site
        effects.rows_are(stem, {job[2] for job in jobs}, here=here, loose=loose)


class Rows:
    """Each slot is a lane: a task that takes one row after another."""

    def __init__(
        self, plan: MapPlan, scope: Scope, common: Value, salt: str, shard: Shard, *, keep: bool
    ) -> None:
        if shard.size > 1:
            scope = replace(scope, repeated=scope.repeated.union(plan.step.prefixes))
        self._plan, self._scope, self._common, self._salt = plan, scope, common, salt
        self._shard, self._keep = shard, keep
        self._waiting = deque(shard.jobs)
        self._lanes: dict[asyncio.Task[None], None] = {}
        self._room: asyncio.Semaphore | None = None
        self._fault: BaseException | None = None
        self._streak: tuple[str, int] = "", 0
        self._completed = 0
        self._failures: list[tuple[int, Key, ErrorInfo]] = []
        self._rows: list[tuple[int, Json, ErrorInfo | None]] = []
        self._files: list[tuple[int, Key, File]] = []
        self._origins: dict[int, Origin] = {}
        self._measured: list[Measured] = []
        self.halted: ErrorInfo | None = None
        scope.run.rows += shard.size

    @property
    def busy(self) -> int:
        return len(self._lanes)

    def widen(self, slots: int) -> None:
        for _ in range(min(slots, len(self._waiting))):
            lane = asyncio.create_task(self._lane())
            self._lanes[lane] = None
            lane.add_done_callback(self._lane_ended)

    def halt(self, reason: ErrorInfo) -> None:
        """Start no more rows. Those in flight are paid for, so they may finish."""
        self.halted = self.halted or reason
        self._waiting.clear()

    async def run(self, slots: int, on_idle: Callable[[], None] = lambda: None) -> Report:
        if self._scope.ambient.due:
            self._room, on_idle = asyncio.Semaphore(slots), lambda: None
        self.widen(len(self._waiting) if self._room or self._scope.reuse.rehearsal else slots)
        try:
            while self._lanes and not self._stopped:
                await self._change()
                if self._lanes:
                    on_idle()
                    self._scope.run.log.flush()  # no next row's call is there to carry them
        finally:
            self._waiting.clear()
            for lane in list(self._lanes):
                lane.cancel()
        if self._fault:
            raise self._fault
        return Report(
            completed=self._completed,
            failed=len(self._failures),
            first_failure=min(self._failures, key=lambda each: each[0], default=None),
            halt=self.halted,
            rows=self._rows,
            origins=self._origins,
            files=self._files,
            measured=self._measured,
        )

    @property
    def _stopped(self) -> bool:
        return bool(self._fault or (self._failures and self._plan.on_error == "stop"))

    async def _change(self) -> None:
        busy = self.busy
        await workflow.wait_condition(lambda: not self._waiting and self.busy != busy)

    def _lane_ended(self, lane: asyncio.Task[None]) -> None:
        del self._lanes[lane]
        if not lane.cancelled() and (fault := lane.exception()):
            self._fault = fault
            self._waiting.clear()

    async def _lane(self) -> None:
        work_in(self._room)
        while self._waiting:
            await self._row(self._waiting.popleft())

    async def _row(self, job: Job) -> None:
        index, key, id, data = job
        value = Value.of_row(data, self._shard.origins.get(index))
        files = self._common.files + (value.files or self._shard.files.get(index, []))
        text = "\n\n".join(filter(None, [self._common.text, value.text])) or None
        value = value.model_copy(update={"text": text, "files": files})
        scope = self._scope.at(row_stem(self._salt) + id, salt=digest(self._salt, id))
        scope, began = scope.apart() if self._plan.sample else scope, scope.run.log.now()
        try:
            result = await scope(self._plan.step, value)
        except RunFailed as failure:
            result = failure.result
        error = result.error
        output = None if error else result.output
        cost = result.usage.cost_usd
        self._scope.emit("row_finished", index=index, cost_usd=cost, **row_of(key, output, error))
        if self._keep:
            self._rows.append((index, output, error))
            if result.origin:
                self._origins[index] = result.origin
        if error:
            self._failures.append((index, key, error))
            await self._judge(error)
        else:
            self._completed, self._streak = self._completed + 1, ("", 0)
            self._files += [(index, key, file) for file in result.files]
            if self._plan.sample:
                took = None if scope.tally.account.reused else scope.run.log.now() - began
                self._measured.append((index, cost, took))

    async def _judge(self, error: ErrorInfo) -> None:
        """Stops the rest if they would only fail alike."""
        kind, count = self._streak
        self._streak = error.kind, count + 1 if kind == error.kind else 1
        if self._plan.on_error == "stop":
            self._waiting.clear()
        elif self._streak[1] == _HOPELESS_AFTER.get(error.kind):
            self.halt(error)
        elif error.kind == "budget" and not self.halted:
            try:
                await self._scope.run.budgets.afford(self._scope.tally)
            except StepError as spent:  # the map's budget, rather than that row's own
                self.halt(describe(spent, self._scope.path))
