"""What an `[mcp.<name>]` entry comes to on this worker. Nothing here starts or sends anything."""

from pathlib import Path

from stretto.activities.runtime.processes import child_env, expanded, find_program
from stretto.core.data.errors import StepError, suggest
from stretto.core.data.secrets import Secrets
from stretto.core.data.settings import McpJsonServer, McpServer, Settings


def server_named(name: str, settings: Settings) -> McpServer:
    if name not in settings.mcp:
        raise StepError(
            f'this worker has no MCP server "{name}".{suggest(name, settings.mcp)} '
            f"Define it as [mcp.{name}] in stretto.toml, or in .mcp.json.",
            "config",
        )
    if isinstance(server := settings.mcp[name], McpJsonServer) and server.fault:
        raise StepError(
            f"{section_of(name, server)} can't be used: {server.fault}. Correct it, or define "
            f"[mcp.{name}] in stretto.toml.",
            "config",
        )
    return server


def section_of(name: str, server: McpServer) -> str:
    shared = isinstance(server, McpJsonServer)
    return f'"{name}" in .mcp.json' if shared else f"[mcp.{name}] in stretto.toml"


def command_of(
    server: McpServer, folder: Path, secrets: Secrets, place: str
) -> tuple[list[str], dict[str, str]]:
    """The command that starts the server, and its whole environment."""
    assert server.command
    env = child_env(server.env, server.pass_env, secrets, place)
    name, *arguments = (expanded(word, secrets, place) for word in server.command)
    if not (program := find_program(name, folder, env)):
        raise StepError(  # as it was written, since a variable in it may be a secret
            f'{place}: can\'t find a program "{server.command[0]}" to run. Install it on the '
            "worker, or give its path. Each word of a command is an item of its own: "
            '["npx", "-y", "a-server"].',
            "config",
        )
    return [program, *arguments], env


def url_of(server: McpServer, secrets: Secrets, place: str) -> str:
    url = expanded(server.url or "", secrets, f"{place}: url")
    secrets.note("url", url)
    if not url.lower().startswith(("http://", "https://")):
        raise StepError(f"{place}: url must start with http:// or https://.", "config")
    return url


def headers_of(server: McpServer, secrets: Secrets, place: str) -> dict[str, str]:
    headers = {}
    for name, value in server.headers.items():
        text = expanded(value.get_secret_value(), secrets, f"{place}: headers.{name}").strip()
        secrets.note(name, text)
        if not (text.isascii() and text.isprintable()):
            raise StepError(f"{place}: headers.{name} must be one line of ASCII.", "config")
        headers[name] = text
    return headers
