"""Sees a run through, as a patient caller would, and answers its approvals."""

import asyncio

from temporalio.service import RPCError

from stretto import RunFailed

from . import ledger
from .answers import MIX

_TRIES = 30
_THINKING = 0.3
"""Seconds in which something that doesn't wait for its approval would show."""


async def see_through(client, shape, id):
    """Its `text`, its output `tokens` and any `fault`. Starting an id again resumes or joins it."""

    async def decide(request):
        await asyncio.sleep(_THINKING)
        if shape != "denial":
            ledger.write("approval", f"{id} {request.step}")
        return shape != "denial"

    tries = 0
    while True:
        try:
            result = await client.run(shape, id, id=id, on_approval=decide)
            fault = None if result.text in MIX[shape](id) else f"it gave {result.text!r}"
            return {"fault": fault, "text": result.text, "tokens": result.usage.output_tokens}
        except RunFailed as failure:
            ledger.write("resume", failure.error.kind)
            # No injected fault looks like a bug of the engine's, so a resume must not hide one.
            if failure.error.kind in ("error", "config") or (tries := tries + 1) == _TRIES:
                return {"fault": str(failure)}
        except RPCError:
            await asyncio.sleep(1)
        except Exception as error:
            return {"fault": repr(error)}
