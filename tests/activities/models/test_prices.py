import random

import pytest
from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot

from stretto.activities.models.listings import Listing, Tokens


def test_every_listed_model_costs_what_the_library_says():
    dice, tiered = random.Random(7), 0
    for provider in get_snapshot().providers:
        for model in provider.models:
            if "whisper" in model.id:  # billed by the second
                continue
            listing = Listing(model)
            starts = [
                tier.start
                for price in vars(model.calc_price(Usage(), provider).model_price).values()
                for tier in getattr(price, "tiers", ())
            ]
            tiered += bool(starts)
            for read in {dice.randrange(3000), *starts, *(start + 1 for start in starts)}:
                cached = dice.randint(0, read)
                caching, written = dice.randint(0, read - cached), dice.randrange(5000)
                usage = Usage(
                    input_tokens=read,
                    output_tokens=written,
                    cache_read_tokens=cached,
                    cache_write_tokens=caching,
                )
                cost = listing.cost(Tokens(read - cached - caching, cached, caching, written))
                wanted = float(model.calc_price(usage, provider).total_price)
                assert cost == pytest.approx(wanted, rel=1e-12), (provider.id, model.id, usage)
    assert tiered
