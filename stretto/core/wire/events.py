"""What a run tells its readers. `match` on the class, or look at `type`."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from stretto.core.data.errors import ErrorInfo
from stretto.core.data.files import File
from stretto.core.data.plain import Json
from stretto.core.data.results import Result, Status
from stretto.core.data.usage import Usage
from stretto.core.wire.calls import Approval, Expected


class _Event(BaseModel):
    # A newer worker may record more fields than this reader knows.
    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)

    type: str
    cursor: str = ""
    """Give it to `events()` to get all that follows this event, and nothing twice."""
    path: str
    """The step's place in the run, such as `blog-review/editor`."""
    attempt: int = 1
    """Which try of its call this belongs to. It is 1 outside calls."""
    time: datetime
    span: str = ""
    """Tells apart the runs of one step, which share a `path`."""


class RunStarted(_Event):
    type: Literal["run_started"] = "run_started"
    id: str
    resumed: bool = False


class RunFinished(_Event):
    """Always the last event."""

    type: Literal["run_finished"] = "run_finished"
    status: Status
    result: Result[Any]


class StepStarted(_Event):
    type: Literal["step_started"] = "step_started"
    kind: str
    parent: str = ""
    """The `span` of the step that runs this one."""


class StepFinished(_Event):
    """`usage` includes the steps under it, and calls that an earlier run paid for."""

    type: Literal["step_finished"] = "step_finished"
    status: Status = "completed"
    duration_ms: int = 0
    usage: Usage = Usage()
    error: ErrorInfo | None = None
    resumed: bool = False
    winner: str | None = None


class StageStarted(_Event):
    type: Literal["stage_started"] = "stage_started"
    index: int
    stage: str
    name: str | None = None


class StageFinished(_Event):
    type: Literal["stage_finished"] = "stage_finished"
    index: int
    stage: str
    name: str | None = None
    selected_case: str | None = None
    duration_ms: int = 0
    resumed: bool = False
    winner: str | None = None


class StageSkipped(_Event):
    type: Literal["stage_skipped"] = "stage_skipped"
    name: str


class AttemptFinished(_Event):
    """A candidate of the failover, race or cascade at `path` has been judged."""

    type: Literal["attempt_finished"] = "attempt_finished"
    step: str
    outcome: Literal["won", "failed", "rejected", "cancelled"]


class RowFinished(_Event):
    """One item of a map has ended."""

    type: Literal["row_finished"] = "row_finished"
    index: int
    key: Json = None
    status: Status = "completed"
    output: Json = None
    error: ErrorInfo | None = None


class Compacted(_Event):
    """An agent's older turns were summarised. `handle.transcript(event)` has them whole."""

    type: Literal["compacted"] = "compacted"
    summary: str
    transcript: str


class CallStarted(_Event):
    """A request to a model, a function or a tool server. One that a resume reuses has none."""

    type: Literal["call_started"] = "call_started"
    call: str
    kind: str


class CallFinished(_Event):
    type: Literal["call_finished"] = "call_finished"
    call: str
    kind: str
    status: Status = "completed"
    model: str | None = None
    usage: Usage = Usage()
    error: ErrorInfo | None = None


class TextDelta(_Event):
    """The deltas of a call since its last `TextVoid` add up to its text."""

    type: Literal["text_delta"] = "text_delta"
    call: str
    text: str


class TextVoid(_Event):
    """Discard what this call has streamed so far."""

    type: Literal["text_void"] = "text_void"
    call: str


class ToolStarted(_Event):
    """`call` is set for a tool that a coding agent runs by itself. Long arguments are cut."""

    type: Literal["tool_started"] = "tool_started"
    id: str
    tool: str
    arguments: Json = None
    call: str | None = None


class ToolFinished(_Event):
    type: Literal["tool_finished"] = "tool_finished"
    id: str
    tool: str
    is_error: bool = False
    call: str | None = None


class BackgroundStarted(_Event):
    type: Literal["background_started"] = "background_started"
    task_id: str


class BackgroundFinished(_Event):
    """The agent has been given the task's result."""

    type: Literal["background_finished"] = "background_finished"
    task_id: str
    status: Status


class ApprovalRequested(_Event):
    type: Literal["approval_requested"] = "approval_requested"
    id: str
    input: Json = None
    step: str = ""
    files: list[File] = []
    covers: str = ""
    kind: Literal["approval", "question"] = "approval"
    expects: Expected | None = None
    timeout: float | None = None

    @property
    def approval(self) -> Approval:
        return Approval(**{name: getattr(self, name) for name in Approval.model_fields})


class ApprovalResolved(_Event):
    """It comes without a request where an earlier answer covers it."""

    type: Literal["approval_resolved"] = "approval_resolved"
    id: str
    approved: bool
    always: bool = False
    reason: str = ""
    value: Json = None
    """The answer to a question, or an edited input."""
    timed_out: bool = False


class AnswerRefused(_Event):
    """The request stays open."""

    type: Literal["answer_refused"] = "answer_refused"
    id: str
    problem: str


class MessageReceived(_Event):
    """One that no agent could still get is not `accepted`."""

    type: Literal["message_received"] = "message_received"
    number: int
    text: str
    to: str | None = None
    accepted: bool


class MessageDelivered(_Event):
    """This agent reads it before its next model call."""

    type: Literal["message_delivered"] = "message_delivered"
    number: int
    text: str


class MessageUnread(_Event):
    """It was kept for an agent that a flow or a branch never started."""

    type: Literal["message_unread"] = "message_unread"
    number: int
    text: str


class ApprovalWithdrawn(_Event):
    type: Literal["approval_withdrawn"] = "approval_withdrawn"
    id: str


Event = Annotated[
    RunStarted
    | RunFinished
    | StepStarted
    | StepFinished
    | StageStarted
    | StageFinished
    | StageSkipped
    | AttemptFinished
    | RowFinished
    | Compacted
    | CallStarted
    | CallFinished
    | TextDelta
    | TextVoid
    | ToolStarted
    | ToolFinished
    | BackgroundStarted
    | BackgroundFinished
    | ApprovalRequested
    | ApprovalResolved
    | AnswerRefused
    | MessageReceived
    | MessageDelivered
    | MessageUnread
    | ApprovalWithdrawn,
    Field(discriminator="type"),
]


def brief(arguments: Json) -> Json:
    """A tool's arguments, cut to what an event carries."""

    def cut(value: Json) -> Json:
        return value if len(text := str(value)) <= 200 else f"{text[:200]}…"

    if isinstance(arguments, dict):
        return {name: cut(value) for name, value in arguments.items()}
    return cut(arguments)
