"""Calls a user's function."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from stretto.activities.runtime.call import Call
from stretto.core.code import registry
from stretto.core.code.context import Context
from stretto.core.code.meter import Meter
from stretto.core.code.signatures import Signature
from stretto.core.code.typed import restore
from stretto.core.data.errors import DefinitionError, StepError
from stretto.core.wire.calls import FunctionCall, Returned


async def call_function(request: FunctionCall, call: Call) -> Returned:
    signature: Signature = registry.find(request.code)
    meter = Meter()
    ready = signature.bind(request.value, _context(request, call), meter)
    counting: AbstractAsyncContextManager[None] = nullcontext()
    if signature.meters:
        from stretto.activities.functions.metering import metering  # with it come the model APIs

        counting = metering(meter, call)
    async with counting, call.timed():
        if inspect.iscoroutinefunction(signature.function):
            output = await ready()
        else:
            output = await in_thread(ready)
            output = await output if inspect.isawaitable(output) else output
    try:
        value = await call.services.blobs.put_value(signature.returned(output), call.note.path)
    except DefinitionError as error:
        raise StepError(str(error), "invalid_output") from None
    restore(value.data, signature.output_type, "invalid_output")
    return Returned(output=value.data, text=value.text, files=value.files)


def _context(request: FunctionCall, call: Call) -> Context:
    note = call.note
    ends = [note.deadline, note.timeout and time.time() + note.timeout]
    return Context(
        run_id=note.run,
        path=note.path,
        idempotency_key=call.idempotency_key,
        attempt=note.attempt,
        deadline=min(filter(None, ends), default=None),
        values=request.values,
        cancelled=call.cancelled,
    )


def in_thread(function: Callable[[], Any]) -> asyncio.Future[Any]:
    """A daemon thread each: in a pool, stuck functions would hold up other calls, and exit."""
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except StopIteration as error:  # asyncio can't carry this one
                outcome.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return asyncio.wrap_future(outcome)
