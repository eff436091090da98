"""Counts what each step spends, and what its budget has left."""

from collections.abc import Callable, Iterator

from stretto.core.data.errors import StepError
from stretto.core.data.usage import NOTHING, Account, Budget, Spend
from stretto.core.wire.budgets import Amounts

_EMPTY = Account()
PICO = 10**12


def amounts(of: Budget | Spend | None) -> Amounts:
    given = {"usd": of.usd and of.usd * PICO, "tokens": of.tokens} if of else {}
    return {unit: round(amount) for unit, amount in given.items() if amount is not None}


class Tally:
    """The account of one step. Whatever is added to it is added to those around it too."""

    earlier = NOTHING
    """What this step cost in earlier runs, whether or not this one reuses it."""
    model: str | None = None
    context = 0
    """Of an agent: the tokens of its last call, which its next one reads again."""
    unbilled = 0
    """In an evaluation: the calls under it, cancelled ones too, whose cost is yet to come."""

    def __init__(self, outer: Tally | None, budget: Budget | None = None, owner: str = "") -> None:
        self.outer = outer
        self.caps = amounts(budget)
        self.held: Amounts = {}
        """For calls in flight and for child workflows."""
        self.owed: dict[str, Amounts] = {}
        """By deadline: what a batch that was given up for time may yet cost."""
        self.owner = owner
        self.account = _EMPTY
        self.on_change: Callable[[], None] | None = None
        self.clock: float = outer.clock if outer else 0.0
        """In an evaluation: the seconds so far, with each reused call as long as it once was."""
        self._began = self.clock

    @property
    def elapsed(self) -> float:
        return round(self.clock - self._began, 3)

    def waited_until(self, clock: float) -> None:
        for tally in self.chain():
            tally.clock = max(tally.clock, clock)

    def await_bills(self, more: int) -> None:
        for tally in self.chain():
            tally.unbilled += more

    @property
    def spent(self) -> Spend:
        return self.account.total

    @property
    def resumed(self) -> bool:
        return self.account.reused > 0 and self.account.made == 0

    def add(self, account: Account) -> None:
        self.context = account.total.tokens or self.context
        for tally in self.chain():
            tally.account = account if tally.account is _EMPTY else tally.account + account
            if tally.on_change:
                tally.on_change()

    def chain(self) -> Iterator[Tally]:
        tally: Tally | None = self
        while tally:
            yield tally
            tally = tally.outer

    def capped(self) -> list[Tally]:
        return [tally for tally in self.chain() if tally.caps]

    def hold(self, more: Amounts, sign: int = 1) -> None:
        for tally in self.capped():
            for unit, amount in more.items():
                tally.held[unit] = tally.held.get(unit, 0) + sign * amount

    def left(self) -> Amounts:
        spent, paid = amounts(self.spent), amounts(self.earlier + self.account.fresh)
        for owed in self.owed.values():
            paid = {unit: amount + owed.get(unit, 0) for unit, amount in paid.items()}
        return {unit: cap - max(spent[unit], paid[unit]) for unit, cap in self.caps.items()}

    def free(self) -> Amounts:
        return {unit: left - self.held.get(unit, 0) for unit, left in self.left().items()}

    def admits(self, cost: Amounts) -> bool:
        """The last call to start may overdraw it, and so only one does."""
        return min(self.free().values()) > 0

    def check(self) -> None:
        for unit, left in self.left().items():
            if left > 0:
                continue
            cap, spent = self.caps[unit], self.caps[unit] - left
            figures = f"{spent:,} of {cap:,} tokens"
            if unit == "usd":
                figures = f"${spent / PICO:.6g} of ${cap / PICO:.6g}"
            flag = "--budget" if unit == "usd" else "--budget-tokens"
            move = "Raise that step's budget" if self.outer else f"Resume with a higher {flag}"
            raise StepError(f"{self.owner} has used up its budget ({figures}). {move}.", "budget")


class RunTally(Tally):
    """A root's account: all that earlier runs spent, reused or not, and all that this one does."""

    @property
    def spent(self) -> Spend:
        return self.earlier + self.account.fresh


class Allowance(Tally):
    """A child workflow's account since it last reported. Its caps are what its parent has lent."""

    @property
    def spent(self) -> Spend:
        return self.account.fresh

    def admits(self, cost: Amounts) -> bool:
        return all(cost[unit] <= free for unit, free in self.free().items())

    def used_up(self) -> bool:
        return any(left <= 0 for left in self.left().values())

    def check(self) -> None:
        """Running out is no failure: the child asks for more."""

    def report(self) -> Account:
        account, self.account = self.account, _EMPTY
        return account


def least(many: Iterator[Amounts]) -> Amounts:
    found: Amounts = {}
    for each in many:
        found |= {unit: min(amount, found.get(unit, amount)) for unit, amount in each.items()}
    return found
