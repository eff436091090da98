"""The two ways to reach an MCP server."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from stretto.activities.mcp.entries import Entry
from stretto.activities.runtime.processes import guarded
from stretto.core.data.files import MAX_FILE_BYTES
from stretto.core.data.secrets import Secrets

_TAIL_BYTES = 16_384

answers: ContextVar[list[httpx2.Response]] = ContextVar("answers")
"""The HTTP responses to this task's requests. The library's errors don't tell their status."""


class Stderr:
    """Keeps the end of what a server writes to stderr, and keeps it off the terminal."""

    def __init__(self) -> None:
        self._tail = b""
        self._pipe: int | None = None

    @asynccontextmanager
    async def capture(self) -> AsyncIterator[Any]:
        self._pipe, sink = os.pipe()
        os.set_blocking(self._pipe, False)
        loop = asyncio.get_running_loop()
        loop.add_reader(self._pipe, self._read)
        try:
            with open(sink, "w") as file:
                yield file
        finally:
            self._read()
            loop.remove_reader(self._pipe)
            os.close(self._pipe)
            self._pipe = None

    def tail(self, secrets: Secrets) -> str:
        self._read()
        # Scrubbed before it is cut, since half a secret would not be recognised.
        text = secrets.scrub_error(self._tail.decode(errors="replace"))
        return "\n".join(text[-1500:].strip().splitlines()[-15:])

    def _read(self) -> None:
        if self._pipe is not None:
            with suppress(BlockingIOError):
                self._tail = (self._tail + os.read(self._pipe, 2**16))[-_TAIL_BYTES:]


@asynccontextmanager
async def over_stdio(entry: Entry, stderr: Stderr) -> AsyncIterator[Any]:
    command, env = entry.command()
    guard, *rest = guarded(command)
    parameters = StdioServerParameters(command=guard, args=rest, env=env, cwd=entry.folder)
    async with stderr.capture() as log, stdio_client(parameters, log) as streams:
        yield streams


@asynccontextmanager
async def over_http(entry: Entry) -> AsyncIterator[Any]:
    url, settings = entry.url(), entry.settings
    http = await asyncio.to_thread(  # it loads the certificates
        httpx2.AsyncClient,
        headers=entry.headers(),
        timeout=httpx2.Timeout(None, connect=settings.connect_timeout),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        event_hooks={"response": [_note_answer]},
    )
    if settings.sse:
        older = sse_client(
            url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=MAX_FILE_BYTES
        )
        async with older as streams:
            yield streams
        return
    async with (
        http,
        streamable_http_client(
            url,
            http_client=http,
            max_sse_event_size=MAX_FILE_BYTES,
            keep_open_on_network_error=True,  # one failed request must not end the others
        ) as streams,
    ):
        yield streams


async def _note_answer(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        answers.get([]).append(response)
