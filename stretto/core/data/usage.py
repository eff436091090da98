"""Tokens and money: what was used, and what may be."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainSerializer, model_validator

from stretto.core.data.plain import Data


def _rounded(usd: float) -> float:
    """Far below any token's price, and above the noise of adding floats."""
    return round(usd, 11)


_Usd = Annotated[float, AfterValidator(_rounded)]


def _sum[Number: (int, float)](a: Number | None, b: Number | None) -> Number | None:
    return None if a is None or b is None else a + b


class Usage(Data):
    """What was spent. A figure is None when any part of it is unknown, never a false zero.

    `estimated` is set when it includes a call that was cut off before it reported its usage.
    `cached_tokens` are those of the `input_tokens` that were reported as read from a prompt cache.
    The savings are against the plain price, where that is known. That of the cache is net of what
    filling it cost, so it can be negative.
    """

    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cost_usd: _Usd | None = 0.0
    estimated: bool = False
    cached_tokens: int = 0
    saved_by_cache_usd: _Usd = 0.0
    saved_by_batch_usd: _Usd = 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            input_tokens=_sum(self.input_tokens, other.input_tokens),
            output_tokens=_sum(self.output_tokens, other.output_tokens),
            cost_usd=_sum(self.cost_usd, other.cost_usd),
            estimated=self.estimated or other.estimated,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            saved_by_cache_usd=self.saved_by_cache_usd + other.saved_by_cache_usd,
            saved_by_batch_usd=self.saved_by_batch_usd + other.saved_by_batch_usd,
        )


UNKNOWN = Usage(input_tokens=None, output_tokens=None, cost_usd=None)


class Spend(Data):
    """Usage, and what budgets are charged for it: an estimate where the usage is unknown."""

    usage: Usage = Usage()
    tokens: int = 0
    usd: Annotated[float, PlainSerializer(_rounded)] = 0.0

    def __add__(self, other: Spend) -> Spend:
        if other is NOTHING or self is NOTHING:
            return self if other is NOTHING else other
        return Spend(
            usage=self.usage + other.usage,
            tokens=self.tokens + other.tokens,
            usd=self.usd + other.usd,
        )


NOTHING = Spend()


class Budget(Data):
    """A cap in USD, in tokens, or both. Wherever a budget is taken, a bare number is USD."""

    usd: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    tokens: int | None = Field(default=None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _number_is_usd(cls, given: Any) -> Any:
        return {"usd": given} if isinstance(given, int | float) else given


class Account(Data):
    """The calls under a step. `total` includes those that an earlier run paid for."""

    total: Spend = NOTHING
    fresh: Spend = NOTHING
    reused: int = 0
    made: int = 0
    reused_usd: float = 0

    def __add__(self, other: Account) -> Account:
        total = self.total + other.total
        all_fresh = self.fresh is self.total and other.fresh is other.total
        return Account(
            total=total,
            fresh=total if all_fresh else self.fresh + other.fresh,
            reused=self.reused + other.reused,
            made=self.made + other.made,
            reused_usd=self.reused_usd + other.reused_usd,
        )
