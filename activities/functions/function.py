"""Calls a user's function."""

import asyncio
import contextlib
import inspect
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from stretto.activities.runtime.call import Call, in_thread
from stretto.core.code import registry
from stretto.core.code.meter import Meter
from stretto.core.code.signatures import Signature
from stretto.core.data.errors import DefinitionError, StepError
from stretto.core.data.origins import Handed
from stretto.core.data.values import Value
from stretto.core.wire.calls import FunctionCall, Returned


async def call_function(request: FunctionCall, call: Call) -> Returned:
    signature: Signature = registry.find(request.code)
    meter = Meter()
    ready = signature.bind(request.value, call.context(request.values), meter)
    counting: AbstractAsyncContextManager[None] = nullcontext()
    if signature.meters:
        from stretto.activities.functions.metering import metering  # with it come the model APIs

        counting = metering(meter, call)
    async with counting, call.timed():
        if inspect.iscoroutinefunction(signature.function):
            output = await ready()
        else:
            thread = in_thread(ready)

            async def late() -> Returned:
                return await _returned(thread.result(), request.value, signature, call)

            call.late = late
            with contextlib.suppress(Exception):  # raised by the next line
                await asyncio.wrap_future(thread)
            call.late, output = None, thread.result()
            output = await output if inspect.isawaitable(output) else output
        call.answered = True
    return await _returned(output, request.value, signature, call)


async def _returned(output: Any, given: Value, signature: Signature, call: Call) -> Returned:
    blobs, secrets = call.services.blobs, call.services.secrets
    try:
        value = await blobs.put_value(signature.returned(output), call.note.path, secrets)
    except DefinitionError as error:
        raise StepError(str(error), "invalid_output") from None
    value = signature.checked(value, Handed(given.data, given.origin))
    return Returned(output=value.data, text=value.text, files=value.files, origin=value.origin)
