"""A worker's HTTP connections to model servers. Importing this takes a while."""

import asyncio
import contextlib
import functools
import json
import os
import ssl
import time
import urllib.request
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from stretto.activities.models.api import ModelApi, ServerFault
from stretto.activities.models.failures import Failure
from stretto.activities.models.providers import Endpoint
from stretto.activities.models.sse import EventReader
from stretto.activities.services import Services
from stretto.core.data import Json
from stretto.core.errors import StepError, TransientError

MAX_RESPONSE_BYTES = 256 * 2**20
_MAX_ERROR_BYTES = 2**16
_CONNECT_SECONDS = 10.0
_LINGER_SECONDS = 0.1
"""How long to wait, after the last event, for the end that lets a connection be used again."""
_STALE_TRIES, _STALE_SECONDS = 3, 2.0
"""A kept-alive connection that breaks this soon had been closed by the server while idle."""

_HEADERS = {"content-type": "application/json", "user-agent": "stretto"}
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class Connections:
    """No redirects, no cookies, no URL in a log, and no limit on how many are open."""

    def __init__(self, services: Services) -> None:
        async def connected(reused: bool, _: Any, request: SimpleNamespace, __: Any) -> None:
            request.trace_request_ctx["connected"](reused)

        trace = aiohttp.TraceConfig()
        trace.on_connection_create_end.append(functools.partial(connected, False))
        trace.on_connection_reuseconn.append(functools.partial(connected, True))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding"),
            trace_configs=[trace],
        )
        self._routes: dict[str, dict[str, Any]] = {}

    async def aclose(self) -> None:
        await self._session.close()

    async def exchange(
        self,
        endpoint: Endpoint,
        body: bytes,
        idempotency_key: str,
        api: ModelApi,
        billable: Callable[[bool], None],
    ) -> None:
        """Sends the request and feeds `api` its answer. Raises `Failure` or a `StepError`.

        `billable` is told whenever it changes whether the server may be charging for this.
        """
        headers = {**_HEADERS, "idempotency-key": idempotency_key, **endpoint.headers}
        try:
            # The read timeout starts only after the upload.
            async with asyncio.timeout(endpoint.limits.stall_timeout):
                response = await self._send(endpoint, headers, body, billable)
            try:
                if not 200 <= response.status < 300:
                    billable(False)
                    raise Failure(await _error(response), response.status, response.headers)
                await _read(response, api, endpoint)
            finally:
                response.release()  # which closes the connection unless the answer has ended
        except _BROKEN as error:
            if api.ending is None:  # otherwise the answer is whole, and paid for
                raise _broken(error, endpoint) from None
        except ServerFault as fault:
            raise Failure(fault.body, None, response.headers) from None

    async def _send(
        self,
        endpoint: Endpoint,
        headers: dict[str, str],
        body: bytes,
        billable: Callable[[bool], None],
    ) -> aiohttp.ClientResponse:
        reused = False

        def connected(again: bool) -> None:
            nonlocal reused
            reused = again
            billable(True)

        if endpoint.address not in self._routes:
            self._routes[endpoint.address] = _route(endpoint)
        post = functools.partial(
            self._session.post,
            endpoint.url,
            headers=headers,
            data=body,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(
                connect=_CONNECT_SECONDS, sock_read=endpoint.limits.stall_timeout
            ),
            trace_request_ctx={"connected": connected},
            **self._routes[endpoint.address],
        )
        started = time.monotonic()
        for _ in range(_STALE_TRIES):
            try:
                return await post()
            except aiohttp.ClientError as error:
                soon = time.monotonic() - started <= _STALE_SECONDS
                if not (reused and soon) or isinstance(error, TimeoutError):
                    raise
                reused = False
                billable(False)
        return await post()


def _route(endpoint: Endpoint) -> dict[str, Any]:
    """The proxy and the certificates for this address, as the environment gives them."""
    url, proxies = urlsplit(endpoint.address), urllib.request.getproxies()
    route: dict[str, Any] = {}
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if proxy and not urllib.request.proxy_bypass(url.netloc):
        route["proxy"] = proxy if "://" in proxy else f"http://{proxy}"
    if url.scheme == "https":
        route["ssl"] = _trusted(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    return route


@functools.cache
def _trusted(file: str | None, folder: str | None) -> ssl.SSLContext:
    import certifi  # some builds of Python don't find the system's certificates

    return ssl.create_default_context(
        cafile=file if file or folder else certifi.where(), capath=folder
    )


async def _read(response: aiohttp.ClientResponse, api: ModelApi, endpoint: Endpoint) -> None:
    kind, piece = response.headers.get("content-type", "").lower(), b""
    if "event-stream" not in kind:
        piece = await _content(response, MAX_RESPONSE_BYTES)
        if not piece.lstrip().startswith((b"data:", b"event:", b":")):
            if piece and "json" not in kind and not piece.lstrip().startswith(b"{"):
                raise StepError(
                    f"{endpoint.address} answered with {kind or 'no content type'}, which is not "
                    f"a model's answer. Check the base URL of {endpoint.name}.",
                    "config",
                )
            _feed(api.read_whole, piece)
            return
    events, size = EventReader(), 0
    while piece := piece or await response.content.readany():
        for name, data in events.feed(piece):
            if name == "error":
                raise ServerFault(_loaded(data))
            if (data := data.strip()) == "[DONE]":
                api.read_done()
            elif data and name != "ping":
                _feed(api.read_event, data)
            if api.closed:
                await _linger(response)
                return
        size, piece = size + len(piece), b""
        if size > MAX_RESPONSE_BYTES:
            raise StepError(
                f"{endpoint.name} sent over {MAX_RESPONSE_BYTES:,} bytes. Set `max_tokens`.",
                "limit",
            )


async def _linger(response: aiohttp.ClientResponse) -> None:
    if not response.content.is_eof():
        async with asyncio.timeout(_LINGER_SECONDS):
            while await response.content.readany():
                pass


def _feed(read: Callable[[dict[str, Json]], None], data: str | bytes) -> None:
    try:
        event = json.loads(data)
        if event.get("error") or "error" in (event.get("type"), event.get("object")):
            raise ServerFault(event)
        read(event)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        # Skipping it could leave a hole in the answer.
        raise ServerFault(f"something that is not in its API's form ({error!r})") from None


async def _content(response: aiohttp.ClientResponse, limit: int) -> bytes:
    content = bytearray()
    async for chunk in response.content.iter_any():
        content += chunk
        if len(content) > limit:
            break
    return bytes(content)


async def _error(response: aiohttp.ClientResponse) -> Json:
    with contextlib.suppress(*_BROKEN):  # the status still says what is wrong
        async with asyncio.timeout(_CONNECT_SECONDS):
            return _loaded((await _content(response, _MAX_ERROR_BYTES)).decode(errors="replace"))
    return ""


def _loaded(text: str) -> Json:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _broken(error: Exception, endpoint: Endpoint) -> StepError:
    name = endpoint.name
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        reason = getattr(error, "os_error", "timed out")
        return TransientError(
            f"can't connect to {name} at {endpoint.address} ({reason}). "
            "Check that the server is up and the URL is right.",
            "connection",
        )
    if isinstance(error, TimeoutError):
        return TransientError(
            f"{name} sent nothing for {endpoint.limits.stall_timeout:g} s. If the model needs "
            f"longer to think, raise stall_timeout in [providers.{name}].",
            "stall",
        )
    return TransientError(
        f"the connection to {name} broke before the answer was whole ({type(error).__name__}).",
        "connection",
    )
