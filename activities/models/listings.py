"""A model's entry in the genai-prices library, as rates.

The library checks an entry anew for each price, which would be a twentieth of a batch's CPU time.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

Terms = Mapping[str, str]
"""How a request was served, in the library's words: `service_tier`, `speed` or `processing`."""
BATCH: Terms = {"processing": "batch"}


class Tokens(NamedTuple):
    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0

    @property
    def input(self) -> int:
        return self.uncached + self.cache_read + self.cache_write


class Listing:
    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self.context_window = model.context_window
        self._price = lru_cache(maxsize=16)(self._price_at)
        self._rates = lru_cache(maxsize=16)(
            lambda case, least: _rates(self._price(*case)[0], least)
        )

    def cost(self, tokens: Tokens, terms: Terms | None = None) -> float:
        """In USD, at the price of this minute."""
        case = datetime.now(UTC).replace(second=0, microsecond=0), *(terms or {}).items()
        starts = self._price(*case)[1]
        least = max((start + 1 for start in starts if tokens.input > start), default=0)
        fixed, rates = self._rates(case, least)
        return float(fixed + sum(rate * count for rate, count in zip(rates, tokens, strict=True)))

    def _price_at(self, time: datetime, *terms: tuple[str, str]) -> tuple[ModelPrice, list[int]]:
        """With the numbers of input tokens at which it rises."""
        price = self._model.get_prices(time, dict(terms))
        tiered = (getattr(each, "tiers", ()) for each in vars(price).values())
        return price, [tier.start for tiers in tiered for tier in tiers]


def _rates(price: ModelPrice, least: int) -> tuple[Decimal, list[Decimal]]:
    """What a request and each kind of token cost in the tier from `least` input tokens up."""
    from genai_prices import Usage

    def total(tokens: Tokens) -> Decimal:
        usage = Usage(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
        )
        return price.calc_price(usage)["total_price"]

    start = Tokens(uncached=least)
    base = total(start)
    rates = [total(start._replace(**{kind: n + 1})) - base for kind, n in start._asdict().items()]
    return base - rates[0] * least, rates
