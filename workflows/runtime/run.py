"""The state of one workflow of a run: the root, or a child."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from temporalio import workflow

from stretto.core.data.plain import Json, digest
from stretto.core.data.results import Result
from stretto.core.data.usage import Account
from stretto.core.wire.calls import origin_of
from stretto.core.wire.runs import Ambient, Journal, RunRequest
from stretto.workflows.runtime.approvals import Approvals
from stretto.workflows.runtime.budgets.allowances import Allowances
from stretto.workflows.runtime.budgets.estimates import FreeCall
from stretto.workflows.runtime.budgets.reservations import Reservations
from stretto.workflows.runtime.budgets.tallies import Allowance, RunTally, Tally
from stretto.workflows.runtime.details import Details
from stretto.workflows.runtime.event_log import EventLog
from stretto.workflows.runtime.inbox import Inbox
from stretto.workflows.runtime.messaging import Messaging
from stretto.workflows.runtime.open_work import OpenWork
from stretto.workflows.runtime.signals import CANCEL_RACE, RaceOrder, RaceOrders, on_signal


@dataclass
class Caller:
    """The step that makes a call."""

    path: str
    ambient: Ambient
    tally: Tally
    key: str = ""
    """The same for this run of this step after a resume, and for no other."""
    call_timeout: float | None = None

    @property
    def span(self) -> str:
        return self.key[:10]


class Run:
    def __init__(self, request: RunRequest) -> None:
        info, parent = workflow.info(), request.parent
        self.request = request
        self.format: Literal[1, 2] = request.stretto
        """That of the release that began this workflow, whose commands a replay must repeat."""
        self.id = parent.root if parent else info.workflow_id
        self.lineage = request.lineage or info.original_execution_run_id
        self.origin = origin_of(self.lineage)
        self.journal = Journal(version=1)
        self.log = EventLog()
        self.open_work = OpenWork()
        self.races = RaceOrders()
        self.tally: Tally = Allowance(None) if parent else RunTally(None)
        self.details = Details(self.tally, self.races.unmatched)
        self.children: dict[str, Tally] = {}
        """The open child workflows by id, each with the account it spends from."""
        self.transcript: str | None = None
        self.rows = 0
        """How many rows of maps have run in this workflow itself."""
        self.crowded = False
        """A shard among many, with rows waiting: the worker's CPU sets its pace, not commits."""
        self.messaging = Messaging(self.open_work)
        self.messaging.handlers["spent"] = self._child_spent
        self._occurrences: Counter[str] = Counter()
        self._tasks = [
            asyncio.create_task(self.log.keep_flushing()),
            asyncio.create_task(self.details.keep_current()),
        ]

    def keep_running(self, work: Coroutine[Any, Any, None]) -> None:
        """Until the workflow closes."""
        self._tasks.append(asyncio.create_task(work))

    def listen(self, free_call: FreeCall) -> None:
        """Call it once the journal is loaded."""
        if isinstance(self.tally, RunTally):
            self.tally.earlier = self.journal.spent
        else:
            _ = self.budgets  # its parent may recall a loan that it never uses
        self.approvals = Approvals(
            self.request, self.journal, self.messaging, self.log, self.details, self.key, free_call
        )
        self.inbox = Inbox(self.request, self.journal, self.messaging, self.log)
        on_signal(CANCEL_RACE, self._cancel_race)

    def close(self, result: Result[Any]) -> None:
        self.details.closed(result)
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
        key = self.next_key(stem := digest(*parts), stem)
        self._occurrences[stem] += 1
        return key

    def next_key(self, stem: str, counted_as: str) -> str:
        earlier = self._occurrences[counted_as]
        return digest(stem, earlier) if earlier else stem

    @cached_property
    def budgets(self) -> Reservations | Allowances:
        """Ask for it only once the plan, and with it the format, is known."""
        if self.format == 1:
            return Allowances(self.tally, self.messaging, self.request.parent)
        budgets = Reservations(self.tally, self.messaging, self.request.parent)
        self.keep_running(budgets.keep_reviewing())
        return budgets

    async def _child_spent(self, child: str, account: Json) -> None:
        self.children.get(child, self.tally).add(Account.model_validate(account))

    def _cancel_race(self, given: Json) -> None:
        if order := RaceOrder.read(given):
            self.races.receive(order)
            self.details.touch()
        for child in self.children:
            self.messaging.signal(child, CANCEL_RACE, given)
