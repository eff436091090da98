"""`.mcp.json`: the MCP servers that a project already has for Claude Code."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stretto.core.data.settings import McpJsonServer
from stretto.project.sources import place_of, read_text

MCP_FILE = ".mcp.json"

_TYPES = ("stdio", "http", "streamable-http", "streamableHttp", "sse")
_MAPPED = ("type", "command", "args", "env", "url", "headers", "timeout")
_COSMETIC = ("name", "description", "comment", "note", "alwaysLoad", "autoApprove", "alwaysAllow")


def read_servers(root: Path) -> dict[str, McpJsonServer]:
    """The file serves other programs too, so an entry's fault shows only once an agent names it."""
    path = root / MCP_FILE
    if not path.exists() or not (text := read_text(path)).strip():
        return {}
    try:
        given = json.loads(text)
    except json.JSONDecodeError as error:
        raise place_of(path, error.lineno).error(
            f"this is not valid JSON: {error.msg}. It takes straight double quotes, no comments, "
            "and no comma after a last item."
        ) from None
    except RecursionError, ValueError:
        raise place_of(path).error("its values are too large or nested too deeply.") from None
    servers = given.get("mcpServers", given.get("servers", given)) if type(given) is dict else None
    if not isinstance(servers, dict):
        raise place_of(path).error('it must look like {"mcpServers": {"name": {"command": …}}}.')
    return {name: _server(entry) for name, entry in servers.items() if isinstance(entry, dict)}


def _server(entry: dict[str, Any]) -> McpJsonServer:
    try:
        return McpJsonServer.model_validate(_fields(entry))
    except ValidationError as error:  # without the value, which may be a key
        first = error.errors()[0]
        fault = ": ".join([*map(str, first["loc"][:2]), first["msg"].removeprefix("Value error, ")])
    except ValueError as error:
        fault = str(error)
    return McpJsonServer(command=[""], fault=fault)


def _fields(entry: dict[str, Any]) -> dict[str, Any]:
    entry = {name: value for name, value in entry.items() if value not in (None, False, {})}
    if "disabled" in entry:
        raise ValueError('it is "disabled"')
    for name in entry:
        if name not in _MAPPED + _COSMETIC and name[:1].isalpha():  # "//" and "_x" are comments
            raise ValueError(f'Stretto can\'t honour its field "{name}"')
    if entry.get("type", "stdio") not in _TYPES:
        raise ValueError('its "type" must be "stdio", "http" or "sse"')
    if not isinstance(arguments := entry.get("args", []), list):
        raise ValueError('its "args" must be a list')
    fields: dict[str, Any] = {n: entry[n] for n in ("url", "env", "headers") if n in entry}
    if isinstance(fields.get("env"), dict):
        fields["env"] = {name: _word(value) for name, value in fields["env"].items()}
    if "command" in entry:
        fields["command"] = [entry["command"], *map(_word, arguments)]
    # Claude Code takes milliseconds, and ignores less than a second.
    if isinstance(timeout := entry.get("timeout"), int | float) and 1000 <= timeout < 1e12:
        fields["stall_timeout"] = timeout / 1000
    return fields | {"sse": entry.get("type") == "sse"}


def _word(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value
