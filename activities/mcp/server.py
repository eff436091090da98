"""A configured MCP server: one warm connection, and a new one when that is lost."""

import asyncio
from collections.abc import Awaitable, Callable

import anyio
import httpx2
from mcp import Client
from mcp.types import CallToolResult, Tool

from stretto.activities.mcp.arguments import fitted
from stretto.activities.mcp.connection import Connection
from stretto.activities.mcp.content import returned
from stretto.activities.mcp.entries import Entry
from stretto.activities.mcp.transports import answers
from stretto.activities.runtime.call import Call
from stretto.core.data.errors import StepError, TransientError
from stretto.core.data.plain import Schema
from stretto.core.wire.calls import McpCall, McpTools, Returned
from stretto.core.wire.turns import ToolSpec

_MAX_PAGES = 200


class Server:
    def __init__(self, entry: Entry) -> None:
        self.settings = entry.settings
        self._entry = entry
        self._connections: list[Connection] = []
        self._schemas: dict[str, Schema] = {}

    async def list_tools(self) -> McpTools:
        async def ask(client: Client, connection: Connection) -> list[Tool]:
            try:
                async with asyncio.timeout(self.settings.connect_timeout):
                    return await self._pages(client)
            except TimeoutError:
                connection.usable = False
                raise connection.too_slow() from None

        tools = await self._request(ask)
        self._schemas = {tool.name: tool.input_schema for tool in tools}
        return McpTools(
            tools=[_spec(tool) for tool in tools],
            gated=[tool.name for tool in tools if self.settings.approval],
            read_only=[t.name for t in tools if t.annotations and t.annotations.read_only_hint],
        )

    async def _pages(self, client: Client) -> list[Tool]:
        tools: dict[str, Tool] = {}
        cursor = None
        for _ in range(_MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            for tool in page.tools:
                tools.setdefault(tool.name, tool)
            cursor = page.next_cursor
            # Only since 2026 is an empty cursor one to follow.
            if cursor is None or (not cursor and str(client.protocol_version) < "2026"):
                return list(tools.values())
        raise StepError(
            f'MCP server "{self._entry.name}" was still listing tools after {_MAX_PAGES} pages. '
            "Its last page must have no cursor.",
            "limit",
        )

    async def call_tool(self, request: McpCall, call: Call) -> Returned:
        request = await self._checked(request)

        async def ask(client: Client, connection: Connection) -> CallToolResult:
            async with call.timed():
                if call.note.timeout:
                    return await client.call_tool(request.tool, request.arguments)
                return await self._until_stalled(client, request)

        return await returned(await self._request(ask), call)

    async def _checked(self, request: McpCall) -> McpCall:
        """Refuses only by a fresh listing, since a tool may change while the worker runs."""
        for fresh in (not self._schemas, True):
            if fresh:
                await self.list_tools()
            schema = self._schemas.get(request.tool, {})
            arguments, problems = await asyncio.to_thread(fitted, request.arguments, schema)
            if not problems:
                return request.model_copy(update={"arguments": arguments})
        raise StepError(
            f"the tool did not run, because its arguments are wrong: {'; '.join(problems)}. "
            "Correct them and call it again.",
            "invalid_input",
        )

    async def _until_stalled(self, client: Client, request: McpCall) -> CallToolResult:
        seconds = self.settings.stall_timeout
        with anyio.move_on_after(seconds) as patience:

            async def progressed(progress: float, total: float | None, message: str | None) -> None:
                patience.deadline = anyio.current_time() + seconds

            return await client.call_tool(
                request.tool, request.arguments, progress_callback=progressed
            )
        raise TransientError(
            f'MCP server "{self._entry.name}" was silent for {seconds:g} s, so the call may or '
            "may not have taken effect. Raise its stall_timeout.",
            "stall",
        )

    async def _request[Answer](
        self, ask: Callable[[Client, Connection], Awaitable[Answer]], *, again: bool = True
    ) -> Answer:
        connection = self._connection()
        seen: list[httpx2.Response] = []
        answers.set(seen)
        with connection.in_use():
            client = await connection.client()
            try:
                return await ask(client, connection)
            except Exception as error:
                if not (again and seen and _session_is_gone(seen[-1])):
                    raise connection.explain(error, seen) from None
                connection.usable = False
        return await self._request(ask, again=False)

    def _connection(self) -> Connection:
        if not self._connections or not self._connections[-1].usable:
            closing = [old for old in self._connections if not old.task.done()]
            self._connections = [*closing, Connection(self._entry)]
        return self._connections[-1]

    async def aclose(self) -> None:
        for connection in self._connections:
            connection.close()
        if self._connections:
            await asyncio.wait([connection.task for connection in self._connections])


def _spec(tool: Tool) -> ToolSpec:
    about = tool.description or tool.title or ""
    return ToolSpec(name=tool.name, description=about, parameters=tool.input_schema)


def _session_is_gone(response: httpx2.Response) -> bool:
    """A restarted server turns the request away unread: with 404 by the spec, or often with 400."""
    return response.status_code in (400, 404) and "mcp-session-id" in response.request.headers
