"""Stands between a process and Temporal, and holds back what it sends from a chosen moment on."""

import asyncio
import contextlib
import threading

from temporalio.client import Client
from temporalio.service import GrpcCompression

from stretto.client.connection import quiet_runtime


class Relay:
    """On a thread of its own, so that it goes on while a test blocks its loop."""

    def __init__(self, address):
        self._far = address.split(":")
        self._cue = None
        self._holding = threading.Event()
        self._loop = asyncio.new_event_loop()
        self._open = asyncio.Event()
        self._open.set()

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = self._there(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    def __exit__(self, *_):
        """What is held back never arrives."""
        if self._loop.is_closed():
            return
        self._there(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def hold_from(self, cue):
        """From the first message that has these bytes in it."""
        self._holding.clear()
        self._cue = cue

    def hold(self):
        self._loop.call_soon_threadsafe(self._open.clear)

    async def holding(self):
        assert await asyncio.to_thread(self._holding.wait, 60)

    def release(self):
        self._cue = None
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._open.set)

    def _there(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _stop(self):
        self._server.close()
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _serve(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection(*self._far)
            with contextlib.closing(far_writer):
                await asyncio.gather(
                    self._carry(reader, far_writer, held=True), self._carry(far_reader, writer)
                )

    async def _carry(self, source, sink, held=False):
        last = b""
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while data := await source.read(2**20):
                if held and self._cue and self._cue in last[1 - len(self._cue) :] + data:
                    self._cue = None
                    self._open.clear()
                    self._holding.set()
                if held:
                    await self._open.wait()
                sink.write(last := data)


async def temporal_at(address):
    """Uncompressed, so that a relay can read what it sends."""
    return await Client.connect(
        address, grpc_compression=GrpcCompression.NONE, runtime=quiet_runtime()
    )
