"""One session with an MCP server, from its start to its end."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import ValidationError

from stretto.activities.mcp.entries import Entry
from stretto.activities.mcp.transports import Stderr, answers, over_http, over_stdio
from stretto.core.data.errors import StepError, TransientError, problems
from stretto.core.data.secrets import scrub_logs_of

# Otherwise each stray line on a server's stdout puts a traceback on the terminal.
logging.getLogger("mcp").addHandler(logging.NullHandler())
scrub_logs_of("mcp", "client")  # the second is the name of its session's logger


class Connection:
    """Lives in a task of its own, because the library must be left by the task that entered it."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._settings = entry, entry.settings
        self._stderr = Stderr()
        self._users = 0
        self._ready: asyncio.Future[Client | StepError] = asyncio.Future()
        self._life = anyio.CancelScope()
        self.usable = True
        self.task = asyncio.create_task(self._live(), context=contextvars.Context())

    async def client(self) -> Client:
        ready = await asyncio.shield(self._ready)
        if isinstance(ready, StepError):
            raise ready
        return ready

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A connection that stops being `usable` stays open for the calls that are on it."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self.usable and not self._users:
                self.close()

    def close(self) -> None:
        self.usable = False
        self._life.cancel()

    async def _live(self) -> None:
        seen: list[httpx2.Response] = []
        answers.set(seen)
        self._life.deadline = anyio.current_time() + self._settings.connect_timeout
        failure = None
        try:
            with self._life:
                # A result is the server's word: refusing it would lose work that was done.
                async with Client(self._transport(), validate_tool_results=False) as client:
                    self._life.deadline = float("inf")
                    self._ready.set_result(client)
                    await anyio.sleep_forever()
        except Exception as error:
            failure = self.explain(error, seen, starting=True)
        finally:
            self.usable = False
            if not self._ready.done():
                self._ready.set_result(failure or self.too_slow())

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        """Passes the server's messages on, to learn of its death even when no call is waiting."""
        entry = self._entry
        transport = over_http(entry) if self._settings.url else over_stdio(entry, self._stderr)
        send, receive = anyio.create_memory_object_stream[Any]()

        async def relay(messages: AsyncIterator[Any]) -> None:
            with send, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    await send.send(message)
            self.usable = False
            if self._ready.done() and not self._users:
                self.close()

        with send, receive:
            async with transport as (read, write), anyio.create_task_group() as tasks:
                tasks.start_soon(relay, read)
                yield receive, write
                tasks.cancel_scope.cancel()

    def explain(
        self, error: BaseException, seen: list[httpx2.Response], *, starting: bool = False
    ) -> StepError:
        """Whatever the library raised, as an error that names the server and the next move."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        seen = [error.response] if isinstance(error, httpx2.HTTPStatusError) else seen
        status = seen[-1].status_code if seen else 200
        check = f"Check {self._entry.place}."
        if isinstance(error, StepError):
            return error
        if status in (401, 403):
            return StepError(self._message(f"refused its headers ({status}). {check}"), "auth")
        if status == 429 or status >= 500:
            message = self._message(f"answered HTTP {status}: {error}. Try again later.")
            return TransientError(message, "rate_limit" if status == 429 else "overloaded")
        if isinstance(error, ConnectionClosedError | httpx2.TransportError):
            return self._lost(error, check, starting=starting)
        detail = "; ".join(problems(error)) if isinstance(error, ValidationError) else str(error)
        detail += f" (HTTP {status})" * (status >= 300)
        if starting:
            return StepError(self._message(f"could not be used: {detail}. {check}"), "config")
        verb = "answered" if isinstance(error, MCPError) else "could not be understood"
        return StepError(self._message(f"{verb}: {detail}"))

    def too_slow(self) -> StepError:
        what = f"was not ready in {self._settings.connect_timeout:g} s. Raise its connect_timeout."
        return TransientError(self._message(what, log=True), "timeout")

    def _lost(self, error: Exception, check: str, *, starting: bool) -> StepError:
        cause = error if isinstance(error, httpx2.TransportError) else error.__cause__
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            what = f"can't be reached ({cause or 'timed out'}). {check}"
        elif starting and self._settings.command:
            return StepError(self._message(f"exited as it started. {check}", log=True), "config")
        else:
            what = "went away before it answered, so the call may or may not have taken effect."
        return TransientError(self._message(what, log=True), "connection")

    def _message(self, what: str, *, log: bool = False) -> str:
        secrets = self._entry.secrets
        tail = self._stderr.tail(secrets) if log else ""
        message = secrets.scrub_error(f'MCP server "{self._entry.name}" {what}')
        return message + (tail and f"\nThe end of its stderr:\n{tail}")
