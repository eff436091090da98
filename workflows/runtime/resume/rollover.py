"""Carries a long run on in a fresh history, at a moment when no call or child is open.

The next workflow runs the same code from the start, and the journal answers all that has happened:
finished calls and children, and also failures and deadlines, which a resume would begin anew.
An agent goes on from its last checkpoint, so its earlier turns cost no later history anything.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from pydantic import BaseModel
from temporalio import workflow

from stretto.core.data.plain import Json
from stretto.core.wire.plans import Plan
from stretto.core.wire.reuse import Place
from stretto.core.wire.runs import Carry, Continuation, RunRequest
from stretto.workflows.runtime.calls import MAX_EVENTS, MAX_HISTORY_BYTES, Calls
from stretto.workflows.runtime.run import Run

_OWN_EVENTS = 4
"""Those of a call's end, and of the workflow task that takes it."""


class Rollover:
    def __init__(
        self, run: Run, calls: Calls, comes_to_rest: Callable[[], Awaitable[bool]]
    ) -> None:
        self._run, self._calls, self._comes_to_rest = run, calls, comes_to_rest
        self.catching_up = run.request.continued is not None
        """Nothing is new yet, so no event is told again, and no call starts."""
        self.next: asyncio.Future[RunRequest] = asyncio.get_running_loop().create_future()
        self._plan: Plan | None = None
        self._open, self._draining = 0, False
        self.overdue = 0
        """Open steps that are past their deadline. Rolling over would put off their timers."""
        self._trails: dict[str, list[str]] = {}
        """By agent: the keys that it has used since its last checkpoint."""
        self._behind: list[str] = []
        self._checkpoints: dict[str, BaseModel] = {}

    def begin(self, plan: Plan) -> None:
        run = self._run
        if run.format > 1 and run.request.value.form not in ("batch", "shard"):  # sized to fit
            self._plan = plan
        if run.request.continued:
            run.keep_running(self._catch_up(run.request.continued))

    def carried(self, key: str) -> Json:
        return self._run.journal.carried.get(key)

    def carry(self, key: str, value: Json) -> None:
        if self._plan and not self.carried(key):
            self._run.log.add("carry", "", "", {"key": key, "value": value})

    def passing(self, place: Place, key: str) -> None:
        """Names an entry of the journal that the agent around `place` needs only in this turn."""
        if self._plan and place.actor:
            self._trails.setdefault(place.actor, []).append(key)

    def checkpoint(self, place: Place, key: str, state: BaseModel) -> None:
        """`state` is carried under `key`, in place of all that this agent has passed so far."""
        if self._plan and place.actor:
            self._behind += self._trails.pop(place.actor, ())
            self._checkpoints[key] = state

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[None]:
        """Around each new call or child."""
        if not (self.catching_up or self._draining) and self._is_due():
            self._draining = True
            self._run.keep_running(self._roll())
        if self.catching_up or self._draining:
            await workflow.wait_condition(lambda: not (self.catching_up or self._draining))
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    def _is_due(self) -> bool:
        info = workflow.info()
        if self._plan is None or self.overdue or not (events := info.get_current_history_length()):
            return False
        if max(events / MAX_EVENTS, info.get_current_history_size() / MAX_HISTORY_BYTES) > 0.75:
            return True
        # Catching up takes time for each call so far, so histories grow with their number.
        worth_it = not self._open and events > len(self._run.journal.calls)
        return worth_it and info.is_continue_as_new_suggested()

    async def _catch_up(self, continued: Continuation) -> None:
        while not await self._comes_to_rest():
            pass
        self._run.budgets.caught_up(continued.budgets)
        tally = self._run.tally  # what it has come past again was counted the first time
        tally.account = tally.account.model_copy(update={"reused_usd": continued.reused_usd})
        self.catching_up = False

    async def _roll(self) -> None:
        run, info = self._run, workflow.info()
        try:
            while True:
                await workflow.wait_condition(self._is_calm)
                if not (await self._comes_to_rest() and self._is_calm()):
                    continue
                run.log.flush()
                entries = run.log.count
                states = {
                    key: state.model_dump(mode="json", exclude_defaults=True)
                    for key, state in self._checkpoints.items()
                }
                carry = Carry(run_id=info.run_id, checkpoints=states, behind=self._behind)
                written = await self._calls.free_call("carry", carry)
                if written is None:
                    return
                # Otherwise a signal or a timer has come since, which the journal may lack.
                since = info.get_current_history_length() - written["events"]
                if (
                    since <= _OWN_EVENTS
                    and await self._comes_to_rest()
                    and entries == run.log.count
                ):
                    break
            fields = {
                "plan": self._plan,
                "lineage": run.lineage,
                "journal": written["journal"],
                "doubt": run.may_repeat,
                "written_for": None if run.request.parent else run.id,
                "continued": Continuation(
                    budgets=run.budgets.carried(), reused_usd=run.tally.account.reused_usd
                ),
            }
            self.next.set_result(run.request.model_copy(update=fields))
        finally:
            if not self.next.done():  # it stays here, up to the limit
                self._plan, self._draining = None, False

    def _is_calm(self) -> bool:
        return not (self._open or self._run.open_work or self._run.messaging.waits)
