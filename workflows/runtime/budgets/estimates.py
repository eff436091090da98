"""What a call is likely to cost, from its size, its price and its step's earlier answers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeGuard

from pydantic import BaseModel

from stretto.core.data.plain import Json
from stretto.core.data.usage import Spend
from stretto.core.wire.budgets import Amounts, Answers, Claim, Rate
from stretto.core.wire.calls import CallKind, FunctionCall, PriceCheck
from stretto.core.wire.turns import Turn
from stretto.workflows.runtime.budgets.tallies import PICO, Tally, amounts

FreeCall = Callable[[CallKind, BaseModel], Awaitable[Json]]

_LONGEST_ANSWER = 32_000
_BYTES_PER_TOKEN = 3
_DEAR: Rate = 20e-6, 100e-6
"""Assumed of metered functions and coding agents, which name their cost only afterwards."""


def costs_money(request: BaseModel) -> TypeGuard[Turn | FunctionCall]:
    return isinstance(request, Turn) or (isinstance(request, FunctionCall) and request.metered)


class Estimates:
    def __init__(self) -> None:
        self.answers: Answers = {}
        self.rates: dict[str, Rate] = {}
        """By model. The default model has the empty name."""
        self.alone = False
        """The run is one agent with no tools. No call waits for another, so none needs a price."""
        self._asking = asyncio.Lock()

    async def price(self, models: list[str | None], ask: FreeCall) -> None:
        """Learns these models' rates, through history. Raises for one that has no price."""
        async with self._asking:
            if new := [m for m in models if (m or "") not in self.rates]:
                rates = await ask("prices", PriceCheck(models=new))
                for model, rate in zip(new, rates, strict=True):
                    self.rates[model or ""] = (rate[0], rate[1]) if rate else _DEAR

    async def claim(
        self, path: str, tally: Tally, request: Turn | FunctionCall, ask: FreeCall
    ) -> Claim:
        size = len(request.model_dump_json(exclude_defaults=True).encode())
        said = request.messages if isinstance(request, Turn) else [request.value]
        for file in (file for each in said for file in each.files):
            size += file.size if file.media_type.startswith("text/") else file.size // 10
        size //= _BYTES_PER_TOKEN
        if isinstance(request, FunctionCall):
            return Claim(step=path, size=size, max_tokens=None, rate=_DEAR)
        model = (request.setup.model if request.setup else tally.model) or ""
        in_usd = any("usd" in each.caps for each in tally.capped())
        if in_usd and not self.alone and model not in self.rates:
            await self.price([model or None], ask)
        # A first answer is often a short request for a tool, which says nothing of later ones.
        return Claim(
            step=f"{path} {model}" + " later" * bool(request.prior),
            size=size + (tally.context if request.prior else 0),
            max_tokens=request.max_tokens,
            rate=self.rates.get(model, (0, 0)),
        )

    def cost(self, claim: Claim) -> Amounts:
        answer = _priced(claim.max_tokens or _LONGEST_ANSWER, claim.rate[1])
        if seen := self.answers.get(claim.step):
            # The first answers to arrive are the shortest, so a few of them get a margin.
            answer = {unit: most + most // seen[0] for unit, most in seen[1].items()}
        question = _priced(claim.size, claim.rate[0])
        return {unit: max(1, question[unit] + answer[unit]) for unit in answer}

    def learn(self, claim: Claim, spend: Spend) -> None:
        question, paid = _priced(claim.size, claim.rate[0]), amounts(spend)
        answer = _priced(spend.usage.output_tokens or 0, claim.rate[1])
        beyond = {u: max(paid[u] - question[u], min(paid[u], answer[u])) for u in paid}
        self.take_in({claim.step: (self.answers.get(claim.step, (0,))[0] + 1, beyond)})

    def take_in(self, answers: Answers) -> None:
        for step, (ended, most) in answers.items():
            known, before = self.answers.get(step, (0, most))
            self.answers[step] = max(ended, known), {u: max(most[u], before[u]) for u in most}


def _priced(tokens: int, rate: float) -> Amounts:
    return {"usd": round(tokens * rate * PICO), "tokens": tokens}
