"""A request as the scripted server saw it, in the same form for every API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stretto.core.data.plain import Json

_READ = ("system", "instructions", "messages", "input", "tools")
_NOT_TEXT = {"type", "role", "id", "data", "image_url", "file_data", "signature"}


class Message(NamedTuple):
    role: str
    """`user`, `assistant` or `tool`."""
    text: str


@dataclass(eq=False)
class Request:
    """Times are `time.time()`. `headers` ignores letter case."""

    model: str
    api: str
    instructions: str = field(repr=False)
    prompt: str = field(init=False)
    """The last user message."""
    messages: list[Message] = field(repr=False)
    tools: list[str]
    body: Json = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    path: str = field(repr=False)
    started_at: float = field(repr=False)
    ended_at: float | None = field(default=None, repr=False)
    step: str = ""
    """The path of the agent that called, such as `review/tone`. Only a `Sandbox` knows it."""
    batched: bool = False
    """It came in a batch."""
    status: int | None = None
    finished: bool = False
    """A whole answer was written. An error or a cut stream is none."""
    disconnected: bool = False
    """The client left first."""
    cost: float | None = 0
    """In USD, once its answer has begun. None for a model whose price the server doesn't know."""

    def __post_init__(self) -> None:
        self.prompt = next((m.text for m in reversed(self.messages) if m.role == "user"), "")

    @cached_property
    def tokens(self) -> int:
        """The request's size as limits count it: a token for four characters of text."""
        return -(-characters([self.body.get(name) for name in _READ]) // 4)

    @property
    def tool_results(self) -> list[str]:
        """The texts of the tool messages since the last assistant turn."""
        results: list[str] = []
        for role, text in self.messages:
            if role == "assistant":
                results.clear()
            elif role == "tool":
                results.append(text)
        return results


def characters(value: Json) -> int:
    if isinstance(value, dict):
        value = [inner for name, inner in value.items() if name not in _NOT_TEXT]
    return sum(map(characters, value)) if isinstance(value, list) else len(str(value or ""))


def text_of(content: Json) -> str:
    """Every API gives content as a string, or as parts of which some have a `text`."""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content or () if "text" in part)
