"""One turn of a conversation with a model: what the agent loop sends, and what comes back."""

from typing import Literal

from pydantic import Field

from stretto.core.data.files import File
from stretto.core.data.origins import Origin
from stretto.core.data.plain import Data, Json, Schema
from stretto.core.data.results import ToolCall

WRITE_FILE = "write_file"
"""The tool through which a model API delivers an agent's `outputs`."""

MISFIT = "Your answer doesn't fit the schema:"
"""How a request to mend an answer starts."""

CLAUDE_CODE = "claude_code"
"""In `options`: the limits in an agent's file that Claude Code must keep, if it is the model."""


Effects = dict[str, tuple[int, list[str]]]
"""By tool: how often it was called, and a line for each of its latest calls."""

Caching = Literal["off", "once", "shared", "conversation"]
"""What of a request will be sent again: nothing known, its instructions, or all of it."""


class Compact(Data):
    """When an agent's older turns are summarised, and by which model."""

    at: int | None = Field(default=None, ge=1)
    """Tokens in a request. Default: three quarters of the model's window."""
    model: str | None = None
    """Default: the agent's own."""


class ToolSpec(Data):
    """A tool as the model sees it."""

    name: str
    description: str = ""
    parameters: Schema


class ToolRequest(Data):
    """A model's request for a tool. `problem` is set when its arguments can't be used."""

    id: str
    name: str
    arguments: dict[str, Json] = {}
    problem: str | None = None
    answer: str | None = None
    """Set where the worker has answered it already."""


class Message(Data):
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    files: list[File] = []
    tool_requests: list[ToolRequest] = []
    tool_id: str | None = None
    is_error: bool = False
    model: str | None = None
    reasoning: Json = None
    """Thinking blocks in their API's own form. They go back to `model`, and to no other."""
    tokens: int = 0
    """Of an answer: the size of its request, as the server counted it."""
    is_task: bool = False
    from_person: bool = False
    minor: bool = False
    """A summary may replace it altogether: no person said it, and it reports no effect."""
    whole: str | None = None
    """The blob with all of a result, of which `text` has only the start."""
    effects: Effects | None = None
    """Set on a summary: the calls that it replaces, apart from `minor` ones."""
    afresh: bool = False
    """`model` refused its earlier reasoning, and wrote this without it."""


class Setup(Data):
    """What stays the same from turn to turn."""

    model: str | None = None
    """None means the worker's default model."""
    instructions: str = ""
    tools: list[ToolSpec] = []
    output: Schema | None = None
    outputs: list[str] = []
    temperature: float | None = None
    options: dict[str, Json] = {}
    """Further fields for the request's body, such as `reasoning_effort`."""


class PoolRoom(Data):
    """The pool that a turn must find room in."""

    pool: str
    capacity: int


class Turn(Data):
    """Only what is new: the conversation so far is the blob `prior`, so history grows linearly."""

    prior: str | None = None
    setup: Setup | None = None
    """Sent with the first turn of each run of an agent."""
    messages: list[Message]
    max_tokens: int | None = None
    output_type: str | None = None
    """The registered Python type that checks the answer, where the worker has it."""
    keep: bool = False
    """Store the transcript even after a final answer, for a follow-up."""
    seat: PoolRoom | None = None
    repairs: int = 2
    """For a coding agent, whose answer is mended within the turn."""
    compact: Compact | bool = True
    max_tool_result: int | None = None
    cache: Caching = "once"
    values: dict[str, Json] = {}
    """The run's `context=`, for a key that depends on it."""


class Reply(Data):
    model: str
    text: str = ""
    output: Json = None
    """The parsed answer, when the setup has a schema and there are no `problems`."""
    origin: Origin = None
    problems: list[str] = []
    """Where a final answer breaks the schema."""
    tool_requests: list[ToolRequest] = []
    tool_calls: list[ToolCall] = []
    """Tools that a coding agent ran by itself."""
    files: list[File] = []
    transcript: str | None = None
    """The `prior` of a next turn. Set whenever one can follow."""
    again: bool = False
    """Room was made in place of an answer: ask again from `transcript`, with no new message."""
    summary: str = ""
