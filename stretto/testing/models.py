"""A model server on loopback that says what it is told to."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from aiohttp import web
from pydantic import SecretStr

from stretto.core.data.settings import Provider, Settings
from stretto.testing.batches import Batches
from stretto.testing.exchange import serve
from stretto.testing.limits import Bucket, Limit
from stretto.testing.log import Request
from stretto.testing.replies import Gate
from stretto.testing.script import Match, Rule, Script, is_named

_KEY = "sk-scripted-0000-not-a-real-key"
_POLL = 0.005


class Models:
    """Speaks OpenAI chat completions, OpenAI Responses and Anthropic Messages, streamed or not.

    It runs on a thread of its own, so it serves sync tests and other processes too. Leaving the
    `with` block fails if a call was unscripted, or if a reply function raised. Unless `strict` is
    false, it refuses what the real API would, with that API's own error.
    """

    def __init__(self, port: int = 0, *, strict: bool = True) -> None:
        self._port = port
        self._script = Script()
        self.strict: bool = strict
        """Whether it refuses what the real API would. This can be set at any time."""
        self.requests: list[Request] = self._script.requests
        """Every model call that was not `refused`, in order of arrival."""
        self.batches: Batches = self._script.batches
        """Every batch that it has accepted. Their requests get the same replies as others."""

    def on(self, match: Match, *replies: Any, instructions: str = "", prompt: str = "") -> Self:
        """Answer the matching calls with `replies` in order, the last of them from then on.

        `match` is a model's name, `"*"`, or a predicate on the `Request`. The call must also
        contain `instructions` and `prompt`. The latest rule that matches wins.

        A reply is text, a value to send as JSON, a `Say`, `Use`, `Fail`, `Cut`, `Stall` or `Raw`,
        or a function from the request to a reply. Functions run on the server's own loop.
        """
        if not replies:
            raise TypeError(f"on({match!r}) needs a reply: models.on({match!r}, 'its reply')")
        self._script.rules.append(Rule(match, instructions, prompt, list(replies)))
        return self

    def limit(
        self,
        name: str = "*",
        *,
        window: int | None = None,
        requests_per_second: float | None = None,
        tokens_per_second: float | None = None,
        burst: float = 1,
        retry_after: bool = True,
    ) -> Self:
        """Refuse calls that are over `window` tokens long, or that come too fast.

        `name` is as in `on`, and all that it matches share the rate. `burst` seconds' worth may
        come at once. A 429 has the header `Retry-After` unless `retry_after` is false.
        """
        requests, tokens = (
            Bucket(rate, burst) if rate else None
            for rate in (requests_per_second, tokens_per_second)
        )
        self._script.limits.append(Limit(name, window, requests, tokens, retry_after))
        return self

    @property
    def refused(self) -> list[Request]:
        """The calls that `strict` or a `limit` turned down. They used up no reply."""
        return self._script.refused

    def meter(self) -> Self:
        """Count tokens and cache prompts as the providers do, whatever a reply's `usage` says."""
        self._script.billing.metered = True
        return self

    def age_cache(self, seconds: float) -> None:
        """As if so much time had passed since each prompt was cached."""
        self._script.billing.skipped += seconds

    @property
    def bill(self) -> float:
        """What the providers would charge for the calls so far, in USD."""
        if unknown := {request.model for request in self.requests if request.cost is None}:
            raise LookupError(f"the scripted server has no price or no usage for {min(unknown)}.")
        return sum(request.cost or 0 for request in self.requests)

    def calls(self, name: str | None = None) -> list[Request]:
        """The calls so far that a rule with this name would match, or all of them."""
        return [request for request in self.requests if is_named(name or "*", request)]

    @property
    def unscripted(self) -> list[Request]:
        """The calls that matched no rule. Clear this list to let them pass."""
        return self._script.unscripted

    def check(self) -> None:
        """Fails if a call was unscripted, or if a reply function raised."""
        __tracebackhide__ = True
        self._script.check()

    async def wait_for[Found](self, condition: Callable[[], Found], timeout: float = 10) -> Found:
        """Return what `condition()` gives once that is true. Fails after `timeout` seconds."""
        pauses = self._pauses(timeout)
        while not (found := condition()):
            await asyncio.sleep(next(pauses))
        return found

    def wait_for_sync[Found](self, condition: Callable[[], Found], timeout: float = 10) -> Found:
        """`wait_for`, blocking."""
        pauses = self._pauses(timeout)
        while not (found := condition()):
            time.sleep(next(pauses))
        return found

    def _pauses(self, timeout: float) -> Iterator[float]:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            yield _POLL
        raise AssertionError(
            f"the condition was still false after {timeout:g} s. "
            f"The last of {len(self.requests)} calls: {self.requests[-5:]}"
        )

    @property
    def url(self) -> str:
        """Without `/v1`."""
        return f"http://127.0.0.1:{self._port}"

    @property
    def env(self) -> dict[str, str]:
        """Variables that point a process at this server."""
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": _KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": _KEY,
        }

    def provider(self, api: str = "openai") -> Provider:
        """A provider's settings that point at this server."""
        base_url = self.url if api == "anthropic" else f"{self.url}/v1"
        return Provider(api=api, base_url=base_url, api_key=SecretStr(_KEY))

    @property
    def settings(self) -> Settings:
        """The built-in providers pointed at this server, and no wait between retries."""
        apis = ("openai", "openai-responses", "anthropic")
        return Settings(providers={api: self.provider(api) for api in apis}, retry_delay=0)

    def __enter__(self) -> Self:
        # Listening starts here, so calls queue up until the thread takes them.
        listener = socket.create_server(("127.0.0.1", self._port), backlog=4096)
        self._port = listener.getsockname()[1]
        self._stop = Gate()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(listener)), name="scripted-models", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        __tracebackhide__ = True
        self._stop.open()
        self._thread.join()
        if error is None or isinstance(error, Exception):
            self.check()

    async def _serve(self, listener: socket.socket) -> None:
        server = web.Server(
            lambda http: serve(http, self._script, self.strict),
            handler_cancellation=True,
            access_log=None,
        )
        async with await asyncio.get_running_loop().create_server(
            server, sock=listener, backlog=4096
        ):
            await self._stop.wait()
            for connection in server.connections:
                if connection.transport:
                    connection.transport.abort()
