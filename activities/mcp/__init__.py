"""The tools of MCP servers."""

import asyncio
from typing import TYPE_CHECKING

from stretto.activities.mcp.entries import Entry
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.services import Services
from stretto.core.wire.calls import McpCall, McpListing, McpTools, Returned

if TYPE_CHECKING:
    from stretto.activities.mcp.server import Server


async def list_tools(request: McpListing, call: Call) -> McpTools:
    """Each of the server's tools, once."""
    server = await call.services.get(_Servers).get(request.server)
    return await server.list_tools()


async def call_tool(request: McpCall, call: Call) -> Returned:
    """A call that may have reached the server is never sent a second time."""
    server = await call.services.get(_Servers).get(request.server)
    return await server.call_tool(request, call)


class _Servers:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._servers: dict[str, Server] = {}

    async def get(self, name: str) -> Server:
        if name not in self._servers:
            entry = Entry(name, self._services.settings, self._services.secrets)
            # The library takes a second to import, which would hold up every other call.
            server = await asyncio.to_thread(_server_class)
            self._servers.setdefault(name, server(entry))
        return self._servers[name]

    async def aclose(self) -> None:
        await asyncio.gather(*(server.aclose() for server in self._servers.values()))


def _server_class() -> type[Server]:
    from stretto.activities.mcp.server import Server

    return Server
