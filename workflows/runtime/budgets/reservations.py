"""Holds a call's likely cost against the budgets around it, from its start to its end.

A child workflow reserves from a loan, which its parent holds like a call's cost. It speaks only
when the loan runs out or is recalled, so a run's signals don't grow with its calls.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pydantic import BaseModel
from temporalio import workflow

from stretto.core.data.errors import ErrorInfo, StepError
from stretto.core.data.failures import describe
from stretto.core.data.plain import Json
from stretto.core.data.usage import Account
from stretto.core.wire.budgets import Amounts, Claim, Grant, Statement
from stretto.core.wire.calls import Outcome
from stretto.core.wire.runs import Closing, Parent
from stretto.workflows.runtime.budgets.estimates import Estimates, FreeCall, costs_money
from stretto.workflows.runtime.budgets.tallies import Allowance, Tally, least
from stretto.workflows.runtime.messaging import Messaging, parent_id

Release = Callable[[Outcome], None]
"""Ends a reservation, once its call has ended and is counted."""


@dataclass(eq=False)
class _Loan:
    tally: Tally
    amounts: Amounts
    grants: int = 0
    started: bool = False
    recalled: bool = False


@dataclass(eq=False)
class _Waiter:
    """A call of this workflow, or the first of those that a child has waiting."""

    tally: Tally
    claim: Claim
    answer: Callable[[Amounts | StepError], None]


class Reservations:
    def __init__(self, tally: Tally, messaging: Messaging, parent: Parent | None) -> None:
        self._estimates = Estimates()
        self._tally, self._messaging = tally, messaging
        self._waiting: dict[object, _Waiter] = {}
        self._loans: dict[str, _Loan] = {}
        self._stale = self._closed = False
        # A child's side.
        self._lent: Amounts = {}
        self._one_call: Amounts | None = None
        self._asked = False
        self._grants = self._recalled_after = 0
        self._refusal: ErrorInfo | None = None
        messaging.handlers.update(statement=self._stated, grant=self._granted, recall=self._recall)
        if parent and parent.grant:
            self._take(parent.grant)

    async def afford(self, tally: Tally) -> None:
        """Raises unless every budget around this account has something left."""
        self._check(tally)

    async def reserve(
        self, path: str, tally: Tally, request: BaseModel, ask: FreeCall
    ) -> Release | None:
        """Waits until the call may start. Raises once a budget around it is used up."""
        if not (costs_money(request) and tally.capped()):
            return None
        claim = await self._estimates.claim(path, tally, request, ask)
        held: asyncio.Future[Amounts] = asyncio.get_running_loop().create_future()

        def answer(cost: Amounts | StepError) -> None:
            if held.cancelled():
                return
            if isinstance(cost, StepError):
                held.set_exception(cost)
            else:
                tally.hold(cost)
                held.set_result(cost)

        self._waiting[held] = _Waiter(tally, claim, answer)
        self._stale = True
        try:
            return partial(self._release, tally, claim, await held)
        except asyncio.CancelledError:
            self._waiting.pop(held, None)
            if held.done() and not held.cancelled() and not held.exception():
                tally.hold(held.result(), -1)
            self._stale = True
            raise

    async def price(self, models: list[str | None], ask: FreeCall, *, alone: bool) -> None:
        self._estimates.alone = alone
        if not alone:
            await self._estimates.price(models, ask)

    def lend(self, child: str, tally: Tally) -> dict[str, Json]:
        """The fields of a new child's `Parent`."""
        if not tally.capped():
            return {}
        self._loans[child] = _Loan(tally, {})
        return {"grant": self._grant(child, self._share(tally, {}))}

    def started(self, child: str) -> None:
        if loan := self._loans.get(child):
            loan.started = self._stale = True

    def ended(self, child: str, closing: Closing) -> None:
        self._waiting.pop(child, None)
        if loan := self._loans.pop(child, None):
            loan.tally.hold(loan.amounts, -1)
            self._estimates.take_in(closing.answers)
            self._stale = True

    def close(self) -> dict[str, Json]:
        """Gives fields for the `Closing`. Background work may live on, and must not wait for us."""
        self._refusal = ErrorInfo(kind="cancelled", message="the run has ended. Resume it.")
        self._closed = True
        self._review()
        return {"answers": self._estimates.answers} if self._lent else {}

    def carried(self) -> Json:
        """A child's loan, and what it hasn't reported, for its next history."""
        loan = [self._lent, self._tally.caps, self._grants, self._recalled_after]
        return (
            [self._tally.account.model_dump(), *loan]
            if isinstance(self._tally, Allowance)
            else None
        )

    def caught_up(self, carried: Json) -> None:
        if carried:
            account, self._lent, self._tally.caps, self._grants, recalled_after = carried
            self._tally.account, self._stale = Account.model_validate(account), True
            self._recalled_after = max(self._recalled_after, recalled_after)

    def _release(self, tally: Tally, claim: Claim, cost: Amounts, outcome: Outcome) -> None:
        tally.hold(cost, -1)
        if outcome.error is None:
            self._estimates.learn(claim, outcome.spend)
        self._stale = True

    def _check(self, tally: Tally) -> None:
        if self._refusal:  # budgets don't grow within a run
            raise StepError(self._refusal.message, self._refusal.kind)
        for each in tally.capped():
            each.check()

    async def keep_reviewing(self) -> None:
        while True:
            # Only once all other code has gone as far as it can, so that all who want to, wait.
            await workflow.wait_condition(lambda: self._stale)
            self._stale = False
            self._review()

    def _review(self) -> None:
        """Starts what fits, in order. For the rest it recalls loans, or asks the parent."""
        own = self._tally if isinstance(self._tally, Allowance) else None
        full: set[Tally] = set()
        short: list[Claim] = []
        for key, waiter in list(self._waiting.items()):
            try:
                self._check(waiter.tally)
            except StepError as refusal:
                self._waiting.pop(key).answer(refusal)
                continue
            cost = self._estimates.cost(waiter.claim)
            lacking = [each for each in waiter.tally.capped() if not each.admits(cost)]
            if lacking == [own] and self._one_call and _within(cost, self._one_call):
                lacking, self._one_call = [], None
            if not lacking:
                self._waiting.pop(key).answer(cost)
            elif lacking == [own]:
                short.append(waiter.claim)
            full.update(each for each in lacking if each is not own)
        self._one_call = None
        if self._closed:
            return
        recalled = self._recalled_after >= self._grants > 0
        for child, loan in self._loans.items():
            needed = recalled or not full.isdisjoint(loan.tally.chain())
            if needed and loan.started and not loan.recalled and any(loan.amounts.values()):
                loan.recalled = True
                self._messaging.tell(child, "recall", loan.grants)
        if own and short and not self._asked:
            self._asked = True
            self._state(own, claim=short[0], waiting=len(short))
        elif own and recalled and any(2 * own.held.get(u, 0) < n for u, n in self._lent.items()):
            self._state(own)  # by halves, since each statement is a signal

    def _share(self, tally: Tally, wanted: Amounts) -> Amounts:
        """What is wanted, and a part of the rest that leaves room for any number of children."""
        free = least(each.free() for each in tally.capped())
        parts = 4 * len(self._loans)
        return {u: max(0, min(n, wanted.get(u, 0) + n // parts)) for u, n in free.items()}

    def _grant(self, child: str, amounts: Amounts, *, one_call: bool = False) -> Grant:
        loan, known = self._loans[child], self._estimates
        loan.tally.hold(amounts)
        loan.amounts = _sum(loan.amounts, amounts)
        loan.grants, loan.recalled = loan.grants + 1, False
        return Grant(amounts=amounts, one_call=one_call, answers=known.answers, rates=known.rates)

    async def _stated(self, child: str, given: Json) -> None:
        statement, loan = Statement.model_validate(given), self._loans.get(child)
        if loan is None:
            return
        loan.tally.add(statement.account)
        loan.tally.hold(statement.released, -1)
        loan.amounts = _sum(loan.amounts, statement.released, -1)
        self._estimates.take_in(statement.answers)

        def answer(cost: Amounts | StepError) -> None:
            if isinstance(cost, StepError):
                grant = Grant(refusal=describe(cost, ""))
            else:
                share = self._share(loan.tally, {u: n * statement.waiting for u, n in cost.items()})
                covered = _within(cost, share)
                amounts = share if covered else {unit: cost[unit] for unit in share}
                grant = self._grant(child, amounts, one_call=not covered)
            self._messaging.tell(child, "grant", grant.model_dump())

        if statement.claim:
            self._waiting[child] = _Waiter(loan.tally, statement.claim, answer)
        if self._closed:  # no later review may come
            self._review()
        self._stale = True

    def _state(self, own: Allowance, claim: Claim | None = None, waiting: int = 0) -> None:
        """Gives back all of the loan that is not in use."""
        kept = {unit: own.held.get(unit, 0) for unit in own.caps}
        # What one call holds beyond the loan is not there to be used again.
        usable = {unit: max(0, min(kept[unit], left)) for unit, left in own.left().items()}
        statement = Statement(
            account=own.report(),
            released=_sum(self._lent, kept, -1),
            answers=self._estimates.answers,
            claim=claim,
            waiting=waiting,
        )
        own.caps, self._lent = usable, kept
        sent = self._messaging.tell(parent_id(), "statement", statement.model_dump())
        sent.add_done_callback(self._sent)

    def _sent(self, sent: asyncio.Task[StepError | None]) -> None:
        if not sent.cancelled() and (failure := sent.result()):
            self._refusal = describe(failure, "")
            self._stale = True

    async def _granted(self, parent: str, grant: Json) -> None:
        self._take(Grant.model_validate(grant))
        self._stale = True

    def _take(self, grant: Grant) -> None:
        self._grants, self._asked, self._refusal = self._grants + 1, False, grant.refusal
        self._lent = _sum(self._lent, grant.amounts)
        self._estimates.take_in(grant.answers)
        self._estimates.rates |= grant.rates
        if grant.one_call:
            self._one_call = grant.amounts
        else:
            self._tally.caps = _sum(self._tally.caps, grant.amounts)

    async def _recall(self, parent: str, grants: Json) -> None:
        """It names the grant that it follows, which it may overtake."""
        self._recalled_after = max(self._recalled_after, grants)
        self._stale = True


def _within(cost: Amounts, limit: Amounts) -> bool:
    return all(cost[unit] <= amount for unit, amount in limit.items())


def _sum(one: Amounts, other: Amounts, sign: int = 1) -> Amounts:
    return one | {unit: one.get(unit, 0) + sign * amount for unit, amount in other.items()}
