"""What an `[mcp.<name>]` entry comes to on this worker. Nothing here starts or sends anything."""

from stretto.activities.runtime.processes import child_env, expanded, find_program
from stretto.core.data.errors import StepError, suggest
from stretto.core.data.secrets import Secrets
from stretto.core.data.settings import McpJsonServer, Settings


class Entry:
    def __init__(self, name: str, settings: Settings, secrets: Secrets) -> None:
        if name not in settings.mcp:
            raise StepError(
                f'this worker has no MCP server "{name}".{suggest(name, settings.mcp)} '
                f"Define it as [mcp.{name}] in stretto.toml, or in .mcp.json.",
                "config",
            )
        self.name, self.settings, self.secrets = name, settings.mcp[name], secrets
        self.folder = settings.folder.absolute()
        self.place = f"[mcp.{name}] in stretto.toml"
        if isinstance(self.settings, McpJsonServer):
            self.place = f'"{name}" in .mcp.json'
            if fault := self.settings.fault:
                raise StepError(
                    f"{self.place} can't be used: {fault}. Correct it, or define "
                    f"[mcp.{name}] in stretto.toml.",
                    "config",
                )

    def command(self) -> tuple[list[str], dict[str, str]]:
        """The command that starts the server, and its whole environment."""
        server = self.settings
        assert server.command
        env = child_env(server.env, server.pass_env, self.secrets, self.place)
        name, *arguments = (expanded(word, self.secrets, self.place) for word in server.command)
        if not (program := find_program(name, self.folder, env)):
            raise StepError(  # as it was written, since a variable in it may be a secret
                f'{self.place}: can\'t find a program "{server.command[0]}" to run. Install it on '
                "the worker, or give its path. Each word of a command is an item of its own: "
                '["npx", "-y", "a-server"].',
                "config",
            )
        return [program, *arguments], env

    def url(self) -> str:
        url = expanded(self.settings.url or "", self.secrets, f"{self.place}: url")
        self.secrets.note("url", url)
        if not url.lower().startswith(("http://", "https://")):
            raise StepError(f"{self.place}: url must start with http:// or https://.", "config")
        return url

    def headers(self) -> dict[str, str]:
        headers = {}
        for name, value in self.settings.headers.items():
            place = f"{self.place}: headers.{name}"
            headers[name] = text = expanded(value.get_secret_value(), self.secrets, place).strip()
            self.secrets.note(name, text)
            if not (text.isascii() and text.isprintable()):
                raise StepError(f"{place} must be one line of ASCII.", "config")
        return headers
