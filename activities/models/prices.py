"""What tokens cost: by `[prices]` in the settings, or else by the genai-prices library."""

import asyncio
import contextlib
import functools
import re
from collections.abc import AsyncIterator

from stretto.activities.models.listings import BATCH, Listing, Terms, Tokens
from stretto.activities.models.providers import BRIDGE, maker_of
from stretto.core.data.errors import StepError
from stretto.core.data.settings import Price, Settings
from stretto.core.data.usage import Spend, Usage

_Key = tuple[str, str | None, str] | None
"""Maker, URL and model name. None for a model that the library can't know."""
_listings: dict[_Key, Listing | None] = {None: None}


def estimate_tokens(characters: int) -> int:
    return -(-characters // 4)


def spend_of(
    model: str,
    settings: Settings,
    input_tokens: int | None,
    output_tokens: int | None,
    *,
    cache_read_tokens: int = 0,
    cache_write_tokens: int = 0,
    long_write_tokens: int = 0,
    terms: Terms | None = None,
    input_estimate: int = 0,
    output_estimate: int = 0,
    cut_off: bool = False,
    cost_usd: float | None = None,
) -> Spend:
    """The usage of one call, and what budgets are charged for it.

    `input_tokens` includes the cached ones, and `cache_write_tokens` those kept for long. A count
    of None stays unknown in `usage`, while budgets are charged its estimate. For a call that was
    `cut_off`, `usage` holds the estimates too, and says so. `cost_usd` is a cost that the other
    side reported.

    The first look-up in the library blocks: await `has_price` beforehand.
    """
    read = input_estimate if input_tokens is None else input_tokens
    written = output_estimate if output_tokens is None else output_tokens
    cached = min(cache_read_tokens, read)
    caching = min(cache_write_tokens, read - cached)
    tokens = Tokens(read - cached - caching, cached, caching, written)
    costs = None
    if cost_usd is None or model in settings.prices or _key(model, settings) in _listings:
        costs = _costs(model, settings, tokens, min(long_write_tokens, caching), terms or {})
    plain, direct, paid = costs or (0, 0, 0)
    usd = paid if costs and cost_usd is None else cost_usd
    known = cut_off or (input_tokens is not None and output_tokens is not None)
    usage = Usage(
        input_tokens=read if cut_off else input_tokens,
        output_tokens=written if cut_off else output_tokens,
        cost_usd=usd if known else cost_usd,
        estimated=cut_off,
        cached_tokens=cached,
        saved_by_cache_usd=plain - direct if known else 0,
        saved_by_batch_usd=direct - paid if known else 0,
    )
    return Spend(usage=usage, tokens=read + written, usd=usd or 0.0)


def is_priced(model: str, settings: Settings) -> bool:
    """`has_price`, blocking."""
    return model in settings.prices or listing(_key(model, settings)) is not None


async def has_price(model: str, settings: Settings) -> bool:
    return model in settings.prices or await _loaded(model, settings) is not None


async def context_window(model: str, settings: Settings) -> int | None:
    """In tokens, where it is known."""
    if (price := settings.prices.get(model)) and price.context_window:
        return price.context_window
    listed = await _loaded(model, settings)
    return listed.context_window if listed else None


async def _loaded(model: str, settings: Settings) -> Listing | None:
    """Loads the library off the event loop, and only for a model that it might list."""
    key = _key(model, settings)
    return _listings[key] if key in _listings else await asyncio.to_thread(listing, key)


@contextlib.asynccontextmanager
async def loading_price(model: str, settings: Settings) -> AsyncIterator[None]:
    """Loads the model's price, if need be, while the block waits for the model."""
    if model in settings.prices or _key(model, settings) in _listings:
        yield
        return
    loading = asyncio.ensure_future(has_price(model, settings))
    try:
        yield
    except Exception:
        await loading
        raise
    await loading


def unpriced(model: str) -> StepError:
    return StepError(
        f"{model} has no known price, so a budget in USD can't hold. Add "
        f'[prices."{model}"] with input and output (USD per million tokens) to stretto.toml, '
        "or give the budget in tokens.",
        "config",
    )


def _costs(
    model: str, settings: Settings, tokens: Tokens, long: int, terms: Terms
) -> tuple[float, float, float] | None:
    """With neither cache nor batch, with the cache, and with both."""
    if own := settings.prices.get(model):
        cost = functools.partial(_own_cost, own)
    elif listed := listing(_key(model, settings)):
        cost = functools.partial(listed.cost)
    else:
        return None

    def with_cache(terms: Terms) -> float:
        if not long:
            return cost(tokens, terms)
        # The library has no rate for OpenAI's 12 hours. Each is a multiple of the price of input.
        times = 2.5 if re.search(r"gpt-(5|6-|6\.1)", model) else 2
        short = tokens._replace(
            uncached=tokens.uncached + long, cache_write=tokens.cache_write - long
        )
        rate = (cost(Tokens(tokens.input), terms) - cost(Tokens(), terms)) / tokens.input
        return cost(short, terms) + long * (times - 1) * rate

    alone = {name: value for name, value in terms.items() if name not in BATCH}
    plain = direct = paid = with_cache(alone)
    if tokens.input > tokens.uncached:
        plain = cost(Tokens(tokens.input, output=tokens.output), alone)
    if alone != terms and (paid := with_cache(BATCH)) == with_cache({}):
        paid /= 2  # no batch price is listed
    return plain, direct, paid


def _own_cost(price: Price, tokens: Tokens, terms: Terms) -> float:
    read = price.input if price.cached_input is None else price.cached_input
    write = 1.25 * price.input if price.cache_write is None else price.cache_write
    rates = price.input, read, write, price.output
    return sum(rate * count for rate, count in zip(rates, tokens, strict=True)) / 1e6


def _key(model: str, settings: Settings) -> _Key:
    provider, _, name = model.partition(":")
    if provider == BRIDGE:
        provider, _, name = name.removeprefix("gateway/").partition(":")
        return provider, None, name
    maker = maker_of(provider, settings)
    return (*maker, name) if maker else None


def listing(key: _Key) -> Listing | None:
    if key and key not in _listings:
        from genai_prices.data_snapshot import get_snapshot

        maker, url, name = key
        found = None
        for by_id, by_url in [(None, url), (maker, None)] if url else [(maker, None)]:
            with contextlib.suppress(LookupError):
                found = found or get_snapshot().find_provider_model(name, None, by_id, by_url)
        _listings[key] = Listing(found[1]) if found else None
    return _listings[key]
