"""A standing worker, from its start to a signal that stops it."""

import asyncio
import logging
import signal
from collections.abc import Callable
from datetime import timedelta

from temporalio.client import Client

from stretto.activities.runtime.deliveries import Deliveries
from stretto.core.data.errors import ServerError, UsageError
from stretto.workers.plugin import StrettoPlugin
from stretto.workers.storage import enrol
from stretto.workers.worker import GRACE, make_worker

_LAST_WORDS = 3.0
"""Seconds to tell Temporal of the calls that were cut off, so that it hands them on at once."""
_SIGNALS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger("stretto")


async def serve(
    temporal: Client,
    plugin: StrettoPlugin,
    task_queue: str,
    *,
    grace: float = GRACE,
    on_ready: Callable[[], object] = lambda: None,
) -> None:
    """Serve `task_queue` until SIGTERM or SIGINT. Call it on the main thread.

    The signal ends the taking of work, and calls in flight get `grace` seconds to finish. A second
    signal cuts that short. Other workers make the calls that were cut off.
    """
    if not 0 <= grace <= 86_400:
        raise UsageError(f"the grace is {grace:g} s. Give 0 to 86400 seconds.")
    import genai_prices  # noqa: F401 (these are slow, and the first call shouldn't wait for them)

    from stretto.activities.models import ask, connections  # noqa: F401

    await enrol(plugin.services.blobs, temporal)
    patience = timedelta(seconds=grace)
    worker = make_worker(temporal, plugin, task_queue, graceful_shutdown_timeout=patience)
    loop, signals = asyncio.get_running_loop(), asyncio.Semaphore(0)
    for number in _SIGNALS:
        loop.add_signal_handler(number, signals.release)
    deliveries = plugin.services.get(Deliveries)

    async def work() -> None:
        await worker.run()
        await deliveries.all_ended()

    async with plugin.serving():
        working = asyncio.create_task(work())
        tasks = [working]
        try:
            on_ready()
            await _until(working, signals, None)
            if not working.done():
                deliveries.winding_down = True
                log.warning("stopping: calls have %g s to finish. Signal again to stop now.", grace)
                tasks.append(asyncio.create_task(worker.shutdown()))
                await _until(working, signals, grace)
                deliveries.hand_back()
                await _until(working, signals, _LAST_WORDS)
            if working.done() and (error := working.exception()):
                raise ServerError(f"the worker stopped: {error.__cause__ or error}") from error
        finally:
            for number in _SIGNALS:
                loop.remove_signal_handler(number)
            for task in tasks:  # they are still running only if Temporal is out of reach
                task.cancel()


async def _until(
    task: asyncio.Task[None], signals: asyncio.Semaphore, seconds: float | None
) -> None:
    signalled = asyncio.create_task(signals.acquire())
    await asyncio.wait([task, signalled], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    signalled.cancel()
