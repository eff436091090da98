"""A worker's HTTP connections to model servers. Importing this takes a while."""

import asyncio
import contextlib
import functools
import json
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import aiohttp
import httpx
import pydantic_core
from httpx_aiohttp import AiohttpTransport
from httpx_sse import EventSource

from stretto.activities.models.answer import Answer
from stretto.activities.models.api import ModelApi, ServerFault
from stretto.activities.models.failures import Failure, proxy_refusal
from stretto.activities.models.providers import Endpoint
from stretto.activities.runtime.services import Services
from stretto.core.data.errors import StepError, TransientError
from stretto.core.data.plain import Json

MAX_RESPONSE_BYTES = 256 * 2**20
_MAX_ERROR_BYTES = 2**16
_CONNECT_SECONDS = 10.0
_SLOWEST_UPLOAD = 100_000
"""Bytes a second."""
_KEEP_ALIVE_SECONDS = 30.0
_LINGER_SECONDS = 0.1
"""How long to wait, after the last event, for the end that lets a connection be used again."""
_STALE_TRIES, _STALE_SECONDS = 3, 2.0
"""A kept-alive connection that breaks this soon had been closed by the server while idle."""

_HEADERS = {"content-type": "application/json", "user-agent": "stretto"}
_BROKEN = (httpx.RequestError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_on_connect: ContextVar[Callable[[bool], None]] = ContextVar("on_connect")
_url = functools.lru_cache(maxsize=64)(httpx.URL)


class _Connector(aiohttp.TCPConnector):
    """Tells each request when it has a connection, and whether that one was used before."""

    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        self._used: WeakSet[Any] = WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*arguments, **options)
        reused = connection.protocol in self._used
        if not reused:
            self._used.add(connection.protocol)
        _on_connect.get()(reused)
        return connection


class _Transport(AiohttpTransport):
    def get_client(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(connector=_Connector(), cookie_jar=aiohttp.DummyCookieJar())


class Connections:
    """Requests go straight to the transport: no redirects, no cookies, no URL in a log."""

    def __init__(self, services: Services) -> None:
        self._by_route: dict[tuple[str | None, str], _Transport] = {}
        self._by_address: dict[str, _Transport] = {}

    async def aclose(self) -> None:
        for transport in self._by_route.values():
            await transport.aclose()

    async def exchange(self, endpoint: Endpoint, body: bytes, answer: Answer) -> None:
        """Sends the request and fills in `answer`. Raises `Failure` or a `StepError`."""
        api, billable, key = answer.api, answer.set_billable, answer.call.idempotency_key
        stall = endpoint.limits.stall_timeout
        request = httpx.Request(
            "POST",
            _url(endpoint.url),
            headers={**_HEADERS, "idempotency-key": key, **endpoint.headers},
            stream=httpx.ByteStream(body),  # the transport adds the headers that `content` would
            extensions={"timeout": {"connect": _CONNECT_SECONDS, "read": stall}},
        )
        request.read()
        try:
            async with asyncio.timeout(stall):  # the read timeout starts only after the upload
                response = await self._send(self._transport(endpoint), request, billable)
            try:
                if not response.is_success:
                    billable(False)
                    raise Failure(await _error(response), response.status_code, response.headers)
                await _read(response, api, endpoint)
            finally:
                await response.aclose()
        except _BROKEN as error:
            if api.ending is None:  # otherwise the answer is whole, or of no use
                raise broken(error, endpoint) from None
        except ServerFault as fault:
            raise Failure(fault.body, None, response.headers) from None

    @contextlib.asynccontextmanager
    async def opened(
        self, endpoint: Endpoint, method: str, address: str, given: dict[str, Any]
    ) -> AsyncIterator[httpx.Response]:
        """The successful response to a request that is no model call. It is never sent again."""
        given |= {
            "headers": {"user-agent": "stretto"} | given.get("headers", {}) | endpoint.headers
        }
        stall, params = endpoint.limits.stall_timeout, given.pop("params", {})
        request = httpx.Request(
            method,
            httpx.URL(address, params=httpx.QueryParams(endpoint.query).merge(params)),
            extensions={"timeout": {"connect": _CONNECT_SECONDS, "read": stall}},
            **given,
        )
        _on_connect.set(lambda reused: None)
        try:
            async with asyncio.timeout(stall + len(request.read()) / _SLOWEST_UPLOAD):
                response = await self._transport(endpoint).handle_async_request(request)
            async with contextlib.aclosing(response):
                if not response.is_success:
                    raise Failure(await _error(response), response.status_code, response.headers)
                yield response
        except _BROKEN as error:
            raise broken(error, endpoint) from None

    async def _send(
        self, transport: _Transport, request: httpx.Request, billable: Callable[[bool], None]
    ) -> httpx.Response:
        reused = False

        def connected(again: bool) -> None:
            nonlocal reused
            reused = again
            billable(True)

        _on_connect.set(connected)
        started = time.monotonic()
        for _ in range(_STALE_TRIES):
            try:
                return await transport.handle_async_request(request)
            except httpx.ConnectError, aiohttp.ClientError:
                if not reused or time.monotonic() - started > _STALE_SECONDS:
                    raise
                reused = False
                billable(False)
        return await transport.handle_async_request(request)

    def _transport(self, endpoint: Endpoint) -> _Transport:
        if endpoint.address not in self._by_address:
            url, proxies = _url(endpoint.url), urllib.request.getproxies()
            direct = urllib.request.proxy_bypass(url.netloc.decode())
            proxy = None if direct else proxies.get(url.scheme) or proxies.get("all")
            if (route := (proxy, url.scheme)) not in self._by_route:
                through = proxy and httpx.Proxy(proxy if "://" in proxy else f"http://{proxy}")
                # Authorities are slow to load, so a route without TLS trusts none.
                trusted = route != (None, "http") or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                self._by_route[route] = _Transport(trusted, proxy=through or None)
            self._by_address[endpoint.address] = self._by_route[route]
        return self._by_address[endpoint.address]


async def _read(response: httpx.Response, api: ModelApi, endpoint: Endpoint) -> None:
    kind = response.headers.get("content-type", "").lower()
    if "event-stream" not in kind:
        content = await _content(response, MAX_RESPONSE_BYTES)
        if not content.lstrip().startswith((b"data:", b"event:", b":")):
            if content and "json" not in kind and not content.lstrip().startswith(b"{"):
                raise StepError(
                    f"{endpoint.address} answered with {kind or 'no content type'}, which is not "
                    f"a model's answer. Check the base URL of {endpoint.name}.",
                    "config",
                )
            _feed(api.read_whole, content)
            return
        response = httpx.Response(200, content=content)
    response.headers["content-type"] = "text/event-stream"
    response.encoding = "utf-8-sig"
    async with contextlib.aclosing(EventSource(response).aiter_sse()) as events:
        async for event in events:
            if event.event == "error":
                raise ServerFault(event.data)
            if (data := event.data.strip()) == "[DONE]":
                api.read_done()
            elif data and event.event != "ping":
                _feed(api.read_event, data)
            if api.closed:
                async with asyncio.timeout(_LINGER_SECONDS):
                    async for _ in events:
                        pass
            elif response.num_bytes_downloaded > MAX_RESPONSE_BYTES:
                raise StepError(
                    f"{endpoint.name} sent over {MAX_RESPONSE_BYTES:,} bytes. Set `max_tokens`.",
                    "limit",
                )


def _feed(read: Callable[[dict[str, Json]], None], data: str | bytes) -> None:
    try:
        try:
            event = pydantic_core.from_json(data, cache_strings="keys")
        except ValueError:  # it is quicker, but refuses half a character
            event = json.loads(data)
        if event.get("error") or "error" in (event.get("type"), event.get("object")):
            raise ServerFault(event)
        read(event)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        # Skipping it could leave a hole in the answer.
        raise ServerFault(f"something that is not in its API's form ({error!r})") from None


async def _content(response: httpx.Response, limit: int) -> bytes:
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > limit:
            break
    return bytes(content)


async def _error(response: httpx.Response) -> str:
    with contextlib.suppress(*_BROKEN):  # the status still says what is wrong
        async with asyncio.timeout(_CONNECT_SECONDS):
            return (await _content(response, _MAX_ERROR_BYTES)).decode(errors="replace")
    return ""


def broken(error: Exception, endpoint: Endpoint) -> StepError:
    name, cause = endpoint.name, error.__cause__ or error
    if isinstance(error, httpx.ReadTimeout | TimeoutError):
        return TransientError(
            f"{name} sent nothing for {endpoint.limits.stall_timeout:g} s. If the model needs "
            f"longer to think, raise stall_timeout in [providers.{name}].",
            "stall",
        )
    if isinstance(cause, aiohttp.ClientHttpProxyError) and cause.status in range(400, 429):
        return StepError(proxy_refusal(endpoint, cause.status), "config")
    root: BaseException | None = error
    while root and not hasattr(root, "verify_message"):
        root = root.__cause__ or root.__context__
    if reason := getattr(root, "verify_message", None):
        return StepError(
            f"the certificate of {name} at {endpoint.address} failed verification ({reason}). To "
            "trust an authority, set SSL_CERT_FILE to its PEM file where the worker runs.",
            "config",
        )
    if isinstance(cause, aiohttp.ClientHttpProxyError):
        return TransientError(f"a proxy can't reach {name} ({cause.status}).", "connection")
    bridged = getattr(error, "phase", None) == "connect"
    if bridged or isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        reason = cause if bridged else getattr(cause, "os_error", "timed out")
        return TransientError(
            f"can't connect to {name} at {endpoint.address} ({reason}). "
            "Check that the server is up and the URL is right.",
            "connection",
        )
    return TransientError(
        f"the connection to {name} broke before the answer was whole ({type(cause).__name__}).",
        "connection",
    )
