"""The state of one workflow of a run: the root, or a child."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from temporalio import workflow

from stretto.core.calls import Answer, Approval
from stretto.core.data import Json, digest
from stretto.core.errors import ErrorKind, StepError
from stretto.core.results import Result
from stretto.core.runs import Journal, RunRequest
from stretto.core.usage import Account, Budget
from stretto.core.values import Value
from stretto.workflows.approvals import Desk
from stretto.workflows.budgets import Allowance, RunTally, Tally
from stretto.workflows.calls import Calls
from stretto.workflows.details import Details
from stretto.workflows.loose_ends import LooseEnds
from stretto.workflows.marks import Marks
from stretto.workflows.questions import Questions
from stretto.workflows.race_orders import CANCEL_RACE, RaceOrders
from stretto.workflows.signals import on_signal

if TYPE_CHECKING:
    from stretto.workflows.scope import Scope

Shape = Callable[[Any, Value, "Scope"], Awaitable[Result[Any]]]


class Run:
    def __init__(self, request: RunRequest, shapes: Mapping[str, Shape]) -> None:
        info, parent = workflow.info(), request.parent
        self.request = request
        self.shapes = shapes
        self.id = parent.root if parent else info.workflow_id
        self.lineage = request.lineage or info.original_execution_run_id
        self.journal = Journal(version=1)
        self.marks = Marks()
        self.loose_ends = LooseEnds()
        self.calls = Calls(self)
        self.races = RaceOrders()
        self.tally: Tally = Allowance(None, parent.allowance) if parent else RunTally(None)
        self.details = Details(self.tally)
        self.children: dict[str, Tally] = {}
        """The open child workflows by id, each with the account it spends from."""
        self.transcript: str | None = None
        self.rows = 0
        """How many rows of maps have run in this workflow itself."""
        self.questions = Questions(self.loose_ends)
        self.questions.handlers.update(
            approval=self._child_asks, allowance=self._child_wants_more, spent=self._child_spent
        )
        self._occurrences: Counter[str] = Counter()
        self._asking = asyncio.Lock()
        self._refusal: tuple[str, ErrorKind] | None = None
        self._chores = [
            asyncio.create_task(self.marks.keep_flushing()),
            asyncio.create_task(self.details.keep_current()),
        ]

    async def open(self) -> None:
        """Load what earlier runs left, and start to listen."""
        if self.request.journal:
            self.journal = await self.calls.load(self.request.journal)
            self._chores.append(asyncio.create_task(self.calls.recall.keep_answering()))
        if isinstance(self.tally, RunTally):
            self.tally.earlier = self.journal.spent
            self._desk = Desk(self.marks, self.details, self.journal.answers)
        on_signal(CANCEL_RACE, self._cancel_race)

    def close(self) -> None:
        for chore in self._chores:
            chore.cancel()

    @property
    def doubt(self) -> bool:
        """Whether a call may have been made before, by a run that was killed or reset."""
        info = workflow.info()
        return self.request.doubt or info.run_id != info.original_execution_run_id

    def key(self, *parts: Json) -> str:
        """A name for something that a resumed run will name alike. Twins are counted."""
        stem = digest(*parts)
        twins = self._occurrences[stem]
        self._occurrences[stem] += 1
        return digest(stem, twins) if twins else stem

    async def approve(self, approval: Approval) -> Answer:
        if self.request.parent is None:
            return await self._desk.decide(approval)
        answer = await self.questions.ask(self.id, "approval", approval.model_dump())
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
                        more = await self.questions.ask(self.parent_id, "allowance", spent)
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
        return (await self._desk.decide(Approval.model_validate(approval))).model_dump()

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
            self.questions.signal(child, CANCEL_RACE, order)
