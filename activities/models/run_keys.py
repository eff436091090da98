"""A provider's key that depends on the run. It never leaves the worker."""

import asyncio
import inspect
from functools import partial

from stretto.activities.models.providers import entry_of
from stretto.activities.runtime.call import Call, in_thread
from stretto.core.data.errors import StepError


async def key_for_run(model: str, call: Call) -> str | None:
    """None unless the provider's key is a function. No other key stands in if that fails."""
    name, provider, _ = entry_of(model, call.services.settings)
    if not callable(function := provider.api_key):
        return None
    try:
        async with asyncio.timeout(provider.stall_timeout):
            key = await asyncio.wrap_future(in_thread(partial(function, call.context(call.values))))
            key = await key if inspect.isawaitable(key) else key
    except StepError:
        raise
    except Exception as error:
        problem = f"raised {error!r}"
    else:
        if isinstance(key, str) and key.strip():
            return key.strip()
        problem = "gave no text"
    raise StepError(
        f"the api_key function of provider {name} {problem}. Check the run's `context=`.", "auth"
    )
