"""The state of one workflow of a run: the root, or a child."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Coroutine
from typing import Any, Literal

from temporalio import workflow

from stretto.core.data.errors import ErrorKind, StepError
from stretto.core.data.plain import Json, digest
from stretto.core.data.usage import Account, Budget
from stretto.core.wire.calls import Answer, Approval
from stretto.core.wire.runs import Journal, RunRequest
from stretto.workflows.runtime.approvals import Approvals
from stretto.workflows.runtime.budgets import Allowance, RunTally, Tally
from stretto.workflows.runtime.details import Details
from stretto.workflows.runtime.event_log import EventLog
from stretto.workflows.runtime.messaging import Messaging
from stretto.workflows.runtime.open_work import OpenWork
from stretto.workflows.runtime.signals import CANCEL_RACE, RaceOrders, on_signal


class Run:
    def __init__(self, request: RunRequest) -> None:
        info, parent = workflow.info(), request.parent
        self.request = request
        self.format: Literal[1, 2] = request.stretto
        """That of the release that began this workflow, whose commands a replay must repeat."""
        self.id = parent.root if parent else info.workflow_id
        self.lineage = request.lineage or info.original_execution_run_id
        self.journal = Journal(version=1)
        self.log = EventLog()
        self.open_work = OpenWork()
        self.races = RaceOrders()
        self.tally: Tally = Allowance(None, parent.allowance) if parent else RunTally(None)
        self.details = Details(self.tally)
        self.children: dict[str, Tally] = {}
        """The open child workflows by id, each with the account it spends from."""
        self.transcript: str | None = None
        self.rows = 0
        """How many rows of maps have run in this workflow itself."""
        self.messaging = Messaging(self.open_work)
        self.messaging.handlers.update(
            approval=self._child_asks, allowance=self._child_wants_more, spent=self._child_spent
        )
        self._occurrences: Counter[str] = Counter()
        self._asking = asyncio.Lock()
        self._refusal: tuple[str, ErrorKind] | None = None
        self._tasks = [
            asyncio.create_task(self.log.keep_flushing()),
            asyncio.create_task(self.details.keep_current()),
        ]

    def keep_running(self, work: Coroutine[Any, Any, None]) -> None:
        """Until the workflow closes."""
        self._tasks.append(asyncio.create_task(work))

    def listen(self) -> None:
        """Call it once the journal is loaded."""
        if isinstance(self.tally, RunTally):
            self.tally.earlier = self.journal.spent
            self._approvals = Approvals(self.log, self.details, self.journal.answers)
        on_signal(CANCEL_RACE, self._cancel_race)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    @property
    def old_keys(self) -> bool:
        return self.format == 1 or self.request.old_keys

    @property
    def may_repeat(self) -> bool:
        """Whether a call may have been made before, by a run that was killed or reset."""
        info = workflow.info()
        return self.request.doubt or info.run_id != info.original_execution_run_id

    def key(self, *parts: Json) -> str:
        """A name for something that a resumed run will name alike. Equal ones are counted."""
        stem = digest(*parts)
        earlier = self._occurrences[stem]
        self._occurrences[stem] += 1
        return digest(stem, earlier) if earlier else stem

    async def approve(self, approval: Approval) -> Answer:
        if self.request.parent is None:
            return await self._approvals.decide(approval)
        answer = await self.messaging.ask(self.id, "approval", approval.model_dump())
        return Answer.model_validate(answer)

    async def afford(self, tally: Tally) -> None:
        """Raises unless every budget around this account has something left."""
        if isinstance(self.tally, Allowance) and self.tally.used_up():
            async with self._asking:
                if self._refusal:  # budgets don't grow within a run
                    raise StepError(*self._refusal)
                if self.tally.used_up():
                    spent = self.tally.report().model_dump()
                    self.tally.budget = Budget(usd=0, tokens=0)  # until the parent says more
                    try:
                        more = await self.messaging.ask(self.parent_id, "allowance", spent)
                    except StepError as error:
                        self._refusal = str(error), error.kind
                        raise
                    self.tally.budget = Budget.model_validate(more)
        for each in tally.chain():
            each.check()

    @property
    def parent_id(self) -> str:
        parent = workflow.info().parent
        assert parent
        return parent.workflow_id

    async def _child_asks(self, child: str, approval: Json) -> Json:
        return (await self._approvals.decide(Approval.model_validate(approval))).model_dump()

    async def _child_spent(self, child: str, account: Json) -> None:
        self.children.get(child, self.tally).add(Account.model_validate(account))

    async def _child_wants_more(self, child: str, account: Json) -> Json:
        await self._child_spent(child, account)
        tally = self.children.get(child, self.tally)
        await self.afford(tally)
        return (tally.share() or Budget()).model_dump()

    def _cancel_race(self, order: Json) -> None:
        self.races.receive(order)
        for child in self.children:
            self.messaging.signal(child, CANCEL_RACE, order)
