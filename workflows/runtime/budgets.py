"""Counts what each step spends, and holds it to the budgets around it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from stretto.core.data.errors import StepError
from stretto.core.data.usage import NOTHING, Account, Budget, Spend

_EMPTY = Account()

CHILD_SHARE = 0.01
"""The part of what is left that a child workflow may spend before it reports back."""


class Tally:
    """The account of one step. Whatever is added to it is added to those around it too."""

    def __init__(self, outer: Tally | None, budget: Budget | None = None, owner: str = "") -> None:
        self.outer = outer
        self.budget = budget
        self.owner = owner
        self.account = _EMPTY
        self.on_change: Callable[[], None] | None = None

    @property
    def spent(self) -> Spend:
        return self.account.total

    @property
    def resumed(self) -> bool:
        return self.account.reused > 0 and self.account.made == 0

    def add(self, account: Account) -> None:
        for tally in self.chain():
            tally.account = account if tally.account is _EMPTY else tally.account + account
            if tally.on_change:
                tally.on_change()

    def chain(self) -> Iterator[Tally]:
        tally: Tally | None = self
        while tally:
            yield tally
            tally = tally.outer

    def left(self) -> Budget:
        budget, spent = self.budget or Budget(), self.spent
        return Budget(
            usd=None if budget.usd is None else max(0.0, round(budget.usd - spent.usd, 12)),
            tokens=None if budget.tokens is None else max(0, budget.tokens - spent.tokens),
        )

    def used_up(self) -> bool:
        return self.budget is not None and 0 in (self.left().usd, self.left().tokens)

    def check(self) -> None:
        if self.budget is None or not self.used_up():
            return
        if self.left().usd == 0:
            figures = f"${self.spent.usd:.6g} of ${self.budget.usd:.6g}"
        else:
            figures = f"{self.spent.tokens:,} of {self.budget.tokens:,} tokens"
        move = "Raise that step's budget" if self.outer else "Resume with a higher --budget"
        raise StepError(f"{self.owner} has used up its budget ({figures}). {move}.", "budget")

    def share(self) -> Budget | None:
        """What a child under this step may spend unasked. None if no budget applies."""
        left = [tally.offer() for tally in self.chain() if tally.budget]
        usd = [budget.usd for budget in left if budget.usd is not None]
        tokens = [budget.tokens for budget in left if budget.tokens is not None]
        return (
            Budget(usd=min(usd, default=None), tokens=min(tokens, default=None)) if left else None
        )

    def offer(self) -> Budget:
        left = self.left()
        return Budget(
            usd=left.usd and left.usd * CHILD_SHARE,
            tokens=left.tokens and max(1, int(left.tokens * CHILD_SHARE)),
        )


class RunTally(Tally):
    """A root's account: all that earlier runs spent, reused or not, and all that this one does."""

    earlier = NOTHING

    @property
    def spent(self) -> Spend:
        return self.earlier + self.account.fresh


class Allowance(Tally):
    """A child workflow's account since it last reported. Its budget is its parent's leave."""

    @property
    def spent(self) -> Spend:
        return self.account.fresh

    def check(self) -> None:
        """Running out is no failure: the child asks for more."""

    def offer(self) -> Budget:
        return self.left()

    def report(self) -> Account:
        account, self.account = self.account, _EMPTY
        return account
