"""A call's text as it streams. Deltas never enter history."""

from __future__ import annotations

from stretto.activities.services import Services
from stretto.core.calls import CallNote
from stretto.core.data import Json
from stretto.core.results import ToolCall


class Stream:
    def __init__(self, note: CallNote, services: Services) -> None:
        self.parts: list[str] = []
        self.tools: list[ToolCall] = []

    def text(self, delta: str) -> None:
        """More of the answer."""
        self.parts.append(delta)

    def tool(self, call: ToolCall) -> None:
        """A coding agent started or finished one of its own tools."""
        self.tools.append(call)

    def details(self) -> list[Json]:
        """What the next heartbeat carries to readers on other hosts."""
        return []
