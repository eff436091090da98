"""What tokens cost: by `[prices]` in the settings, or else by the genai-prices library."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from stretto.activities.models.listings import Listing, Tokens
from stretto.activities.models.providers import BRIDGE, maker_of
from stretto.core.data.errors import StepError
from stretto.core.data.settings import Settings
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
    input_estimate: int = 0,
    output_estimate: int = 0,
    cut_off: bool = False,
    cost_usd: float | None = None,
) -> Spend:
    """The usage of one call, and what budgets are charged for it.

    `input_tokens` includes the cached ones. A count of None stays unknown in `usage`, while
    budgets are charged its estimate. For a call that was `cut_off`, `usage` holds the estimates
    too, and says so. `cost_usd` is a cost that the other side reported.

    The first look-up in the library blocks: await `has_price` beforehand.
    """
    read = input_estimate if input_tokens is None else input_tokens
    written = output_estimate if output_tokens is None else output_tokens
    usd = cost_usd
    if usd is None:
        usd = _cost(model, settings, read, written, cache_read_tokens, cache_write_tokens)
    if cut_off:
        usage = Usage(input_tokens=read, output_tokens=written, cost_usd=usd, estimated=True)
    else:
        known = usd if input_tokens is not None and output_tokens is not None else cost_usd
        usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens, cost_usd=known)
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


def _cost(
    model: str, settings: Settings, read: int, written: int, cached: int, caching: int
) -> float | None:
    cached = min(cached, read)
    if price := settings.prices.get(model):
        cached_price = price.input if price.cached_input is None else price.cached_input
        return (
            (read - cached) * price.input + cached * cached_price + written * price.output
        ) / 1e6
    if (listed := listing(_key(model, settings))) is None:
        return None
    caching = min(caching, read - cached)
    return listed.cost(Tokens(read - cached - caching, cached, caching, written))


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
