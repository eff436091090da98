"""`stretto key`, and `stretto codec` with the rule of whom it gives content to."""

import asyncio
import base64
import dataclasses
import os
import socket
import sys
from contextlib import suppress
from typing import Annotated

from aiohttp import web
from aiohttp.typedefs import Handler
from cyclopts import Parameter
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.client import Client
from temporalio.service import RPCError, ServiceClient, TLSConfig

from stretto.cli.connecting import open_client
from stretto.cli.output import emit, note
from stretto.core.data.errors import UsageError
from stretto.workers.codec_endpoint import serve
from stretto.workers.local_server.confinement import Peers


def key() -> None:
    """Print a new key for STRETTO_ENCRYPTION_KEY. Runs sealed with it are lost without it."""
    emit(base64.b64encode(os.urandom(32)).decode())


async def codec(
    *,
    origin: Annotated[list[str] | None, Parameter(metavar="URL")] = None,
    host: str = "127.0.0.1",
    port: int = 8081,
) -> None:
    """Serve the codec endpoint, through which Temporal's web UI shows large and sealed payloads.

    It answers your own account on this machine, and whoever sends a token with which the cluster
    lets them read the namespace.

    Args:
        origin: The web UI's address, such as https://temporal.example.com. Can be repeated.
        host: The address to listen at.
        port: The port to listen at; 0 takes a free one.
    """
    if not 0 <= port < 2**16:
        raise UsageError(f"{port} is not a port. Give 0 to 65535.")
    origins = {"/".join(each.lower().split("/")[:3]) for each in origin or ()}
    async with open_client() as client:

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if (site := request.headers.get("Origin")) is not None and site not in origins:
                raise web.HTTPForbidden(text="Name this site with `stretto codec --origin`.")
            if request.method == "OPTIONS":
                response: web.StreamResponse = web.Response()
            elif await _is_reader(request, client.temporal):
                response = await handler(request)
            else:
                response = web.Response(status=403, text="You may not read this namespace.")
            if site:
                response.headers["Access-Control-Allow-Origin"] = site
                response.headers["Access-Control-Allow-Credentials"] = "true"
                asked = request.headers.get("Access-Control-Request-Headers", "")
                response.headers["Access-Control-Allow-Headers"] = asked
            return response

        with socket.create_server((host, port)) as listener:
            note(f"Serving the codec endpoint at http://{host}:{listener.getsockname()[1]}")
            await serve(listener, client.connection.blobs, guard)


async def _is_reader(request: web.Request, temporal: Client) -> bool:
    if request.headers.get("X-Namespace", temporal.namespace) != temporal.namespace:
        return False
    token = request.headers.get("Authorization")
    return _is_from_this_account(request) or bool(token and await _admits(temporal, token))


async def _admits(temporal: Client, token: str) -> bool:
    """Asks the cluster, with none of our own credentials. One that takes any token can't say."""
    config = temporal.service_client.config
    tls = bool(config.api_key) if config.tls is None else config.tls
    if isinstance(tls, TLSConfig):
        tls = dataclasses.replace(tls, client_cert=None, client_private_key=None)
    theirs = dataclasses.replace(
        config, api_key=None, rpc_metadata={"authorization": token}, tls=tls
    )
    asking = ListWorkflowExecutionsRequest(namespace=temporal.namespace, page_size=1)
    with suppress(RPCError, RuntimeError, ValueError, TimeoutError):
        async with asyncio.timeout(10):
            read = (await ServiceClient.connect(theirs)).workflow_service.list_workflow_executions
            await read(asking)
            try:
                await read(asking, metadata={"authorization": "Bearer nobody"})
            except RPCError as error:
                return error.status.name in ("PERMISSION_DENIED", "UNAUTHENTICATED")
    return False


def _is_from_this_account(request: web.Request) -> bool:
    """Not through a proxy, which may be this account's and speak for anybody."""
    direct = not any("forwarded" in name.lower() or name == "Via" for name in request.headers)
    local = request.remote == "127.0.0.1" and request.url.host in ("127.0.0.1", "localhost")
    if not (direct and local and request.transport and sys.platform == "linux"):
        return False
    return Peers().uid(request.transport.get_extra_info("socket")) == os.geteuid()
