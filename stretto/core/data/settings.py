"""What only a worker's owner decides: URLs, commands, keys, prices and permissions.

`Settings` is the schema of `stretto.toml`. None of it travels in a plan.
"""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SecretStr, model_validator

from stretto.core.data.plain import Data


class Provider(Data):
    """A model API. Its name is the part of a model before the colon."""

    api: str = "openai"
    base_url: str | None = None
    api_key_env: str | None = None
    api_key: SecretStr | Callable[[Any], str | Awaitable[str]] | None = None
    """The key, or a function from the `Context` to it, which the worker calls for each request."""
    api_key_function: str | None = None
    """The name of such a function in `steps.py`."""
    headers: dict[str, SecretStr] = {}
    max_concurrency: int | None = Field(default=None, ge=1)
    requests_per_second: float | None = Field(default=None, gt=0)
    stall_timeout: float = Field(default=300, gt=0)
    """Seconds without a byte after which a call counts as stalled."""


class Price(Data):
    """USD per million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cached_input: float | None = Field(default=None, ge=0)
    cache_write: float | None = Field(default=None, ge=0)
    """For tokens that the server reports as written to its cache. Default: 1.25 times `input`."""
    context_window: int | None = Field(default=None, ge=1)
    """The most tokens that the model takes."""


class AcpAgent(Data):
    """A coding agent that speaks the Agent Client Protocol."""

    command: list[str] | None = None
    permission: Literal["deny", "read", "ask", "allow"] = "deny"
    workspace: Path | None = None
    isolate: Literal["worktree"] | None = None
    env: dict[str, SecretStr] = {}
    pass_env: list[str] = []
    reports_cost: bool | None = None
    """Whether it says what its turns cost. Known for the built-in agents."""
    start_timeout: float = Field(default=60, gt=0)
    """Seconds to start, and again to open a session."""
    stall_timeout: float = Field(default=900, gt=0)
    """Seconds without a message after which a turn counts as stalled."""


class McpServer(Data):
    """An MCP server: a `command` for stdio, or a `url` for streamable HTTP."""

    command: list[str] | None = None
    url: str | None = None
    sse: bool = False
    """The `url` speaks the older HTTP+SSE transport."""
    headers: dict[str, SecretStr] = {}
    env: dict[str, SecretStr] = {}
    pass_env: list[str] = []
    approval: bool = False
    connect_timeout: float = Field(default=60, gt=0)
    """Seconds to start or connect, and again to list the tools."""
    stall_timeout: float = Field(default=300, gt=0)
    """Seconds without an answer or progress that end a call which has no timeout of its own."""

    @model_validator(mode="after")
    def _has_one_address(self) -> McpServer:
        if bool(self.command) == bool(self.url):
            raise ValueError("an MCP server needs either a command or a url")
        return self


class McpJsonServer(McpServer):
    """An entry of `.mcp.json`."""

    fault: str | None = None
    """Why it can't be used."""


class PoolSettings(Data):
    agents: list[str] = Field(min_length=1)
    capacity: int = Field(ge=1)


class Settings(Data):
    """Relative paths and commands are taken from `folder`."""

    name: str | None = Field(default=None, min_length=1, max_length=200)
    """The project's name, and its default task queue. Without one, it is known by its folder."""
    providers: dict[str, Provider] = {}
    prices: dict[str, Price] = {}
    acp: dict[str, AcpAgent] = {}
    mcp: dict[str, McpServer] = {}
    pools: dict[str, PoolSettings] = {}
    model: str | None = None
    """The model of agents that name none and inherit none."""
    retry_delay: float = Field(default=1.0, ge=0)
    """Seconds before the first retry. Each next one waits twice as long."""
    folder: Path = Field(default_factory=Path.cwd)


def default_home() -> Path:
    """Where the local server's data and the blobs live."""
    if home := os.environ.get("STRETTO_HOME"):
        return Path(home).expanduser().resolve()
    import platformdirs

    return platformdirs.user_data_path("stretto")
