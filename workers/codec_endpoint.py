"""Lets Temporal's web UI and command show payloads that are sealed or in the blob store.

The local server's gate starts this as `python -m`, and passes on only its owner's requests.
"""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Middleware
from google.protobuf import json_format
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.common import RawValue
from temporalio.converter import DataConverter

from stretto.activities.storage.blobs import Blobs
from stretto.core.wire.payloads import INLINE, content
from stretto.workers.storage import open_blobs, with_blobs

_LARGEST_REQUEST = 64 * 2**20


async def serve(listener: socket.socket, blobs: Blobs, *guards: Middleware) -> None:
    """Answers `POST /decode` and `/encode` until it is cancelled."""
    converter = with_blobs(DataConverter.default, blobs)

    async def decoded(payload: Payload) -> Payload:
        try:
            [raw] = await converter.decode([payload], [RawValue])
            content(raw)
            raw.payload.metadata.pop(INLINE, None)  # or the command would print it as base64
            return raw.payload  # type: ignore[no-any-return]
        except Exception as error:  # the UI would show no cause, and none of the other payloads
            said = f"Stretto's codec endpoint can't read this: {error} Then restart the endpoint."
            return converter.payload_converter.to_payloads([said])[0]

    async def encoded(payload: Payload) -> Payload:
        codec = converter.payload_codec
        return (await codec.encode([payload]))[0] if codec else payload

    def route(path: str, change: Callable[[Payload], Awaitable[Payload]]) -> web.RouteDef:
        async def answer(request: web.Request) -> web.Response:
            try:
                given = json_format.Parse(await request.read(), Payloads(), True).payloads
            except json_format.ParseError, UnicodeError:
                raise web.HTTPBadRequest(text='Send JSON such as {"payloads": [...]}.') from None
            changed = [json_format.MessageToDict(await change(each)) for each in given]
            return web.json_response({"payloads": changed})

        return web.post(path, answer)

    app = web.Application(middlewares=guards, client_max_size=_LARGEST_REQUEST)
    app.add_routes([route("/decode", decoded), route("/encode", encoded)])
    await (runner := web.AppRunner(app, access_log=None)).setup()
    try:
        await web.SockSite(runner, listener).start()
        await asyncio.Future()
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    given_socket = socket.socket(fileno=int(sys.argv[1]))
    asyncio.run(serve(given_socket, open_blobs(home=Path(sys.argv[2]))))
