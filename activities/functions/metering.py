"""Prices what a function reports to its `Meter`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stretto.activities.models.prices import has_price, spend_of, unpriced
from stretto.activities.runtime.call import Call
from stretto.core.code.meter import Meter, Reading
from stretto.core.data.usage import NOTHING, Spend


@asynccontextmanager
async def metering(meter: Meter, call: Call) -> AsyncIterator[None]:
    """A model is known only once it is paid for. So that call is kept, and the next refused."""
    settings, note, known = call.services.settings, call.note, call.services.unpriced
    if note.priced and note.lineage in known:
        raise unpriced(known[note.lineage])

    def price(reading: Reading) -> Spend:
        return spend_of(
            reading.model,
            settings,
            reading.input_tokens,
            reading.output_tokens,
            cache_read_tokens=reading.cached_tokens,
            cost_usd=reading.cost_usd,
        )

    call.meter = lambda: sum(map(price, meter.readings), NOTHING)
    yield
    call.answered = True
    for model in {reading.model for reading in meter.readings if reading.cost_usd is None}:
        if not await has_price(model, settings) and note.priced:
            known[note.lineage] = model
