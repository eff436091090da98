"""Budgets as format 1 kept them, for the runs that it opened: only finished calls count."""

import asyncio

from pydantic import BaseModel

from stretto.core.data.errors import ErrorKind, StepError
from stretto.core.data.plain import Json
from stretto.core.data.usage import Account, Budget
from stretto.core.wire.calls import PriceCheck
from stretto.core.wire.runs import Closing, Parent
from stretto.workflows.runtime.budgets.estimates import FreeCall, costs_money
from stretto.workflows.runtime.budgets.tallies import PICO, Allowance, Tally, amounts, least
from stretto.workflows.runtime.messaging import Messaging, parent_id


class Allowances:
    """A child spends 1% of what was left, and then asks its parent for more."""

    def __init__(self, tally: Tally, messaging: Messaging, parent: Parent | None) -> None:
        self._tally, self._messaging = tally, messaging
        self._children: dict[str, Tally] = {}
        self._asking = asyncio.Lock()
        self._refusal: tuple[str, ErrorKind] | None = None
        messaging.handlers["allowance"] = self._child_wants_more
        if parent:
            tally.caps = amounts(parent.allowance)

    async def afford(self, tally: Tally) -> None:
        own = self._tally
        if isinstance(own, Allowance) and own.used_up():
            async with self._asking:
                if self._refusal:
                    raise StepError(*self._refusal)
                if own.used_up():
                    spent, own.caps = own.report().model_dump(), {"tokens": 0}
                    try:
                        more = await self._messaging.ask(parent_id(), "allowance", spent)
                    except StepError as error:
                        self._refusal = str(error), error.kind
                        raise
                    own.caps = amounts(Budget.model_validate(more))
        for each in tally.capped():
            each.check()

    async def reserve(self, path: str, tally: Tally, request: BaseModel, ask: FreeCall) -> None:
        if costs_money(request):
            await self.afford(tally)

    async def price(self, models: list[str | None], ask: FreeCall, *, alone: bool) -> None:
        await ask("prices", PriceCheck(models=models))

    def lend(self, child: str, tally: Tally) -> dict[str, Json]:
        self._children[child] = tally
        return {"allowance": _share(tally)}

    def carried(self) -> Json: ...

    def caught_up(self, carried: Json) -> None: ...

    def started(self, child: str) -> None: ...

    def ended(self, child: str, closing: Closing) -> None:
        del self._children[child]

    def close(self) -> dict[str, Json]:
        return {}

    async def _child_wants_more(self, child: str, account: Json) -> Json:
        tally = self._children.get(child, self._tally)
        tally.add(Account.model_validate(account))
        await self.afford(tally)
        return _share(tally).model_dump()


def _share(tally: Tally) -> Budget:
    share = least(
        {
            unit: max(0, left if isinstance(each, Allowance) else max(min(left, 1), left // 100))
            for unit, left in each.left().items()
        }
        for each in tally.capped()
    )
    return Budget(usd=share["usd"] / PICO if "usd" in share else None, tokens=share.get("tokens"))
