"""What a step gives back."""

from typing import Any, Generic, Literal, TypeVar, cast

from pydantic import BaseModel, Field

from stretto.core.data.errors import ErrorInfo
from stretto.core.data.files import File
from stretto.core.data.origins import Origin
from stretto.core.data.plain import Data, Json, as_text
from stretto.core.data.sampling import Estimate
from stretto.core.data.usage import Usage

Out = TypeVar("Out", covariant=True, default=Any)

Status = Literal["running", "waiting", "completed", "failed", "cancelled"]


class ToolCall(Data):
    """A tool that an agent used. `result` is the start of what the model was told."""

    id: str
    name: str
    arguments: Json = None
    result: str = ""
    is_error: bool = False


class Attempt(BaseModel):
    """One candidate's try in a failover, race or cascade."""

    step: str
    index: int
    outcome: Literal["won", "failed", "rejected", "cancelled"]
    error: ErrorInfo | None = None
    skipped: bool = False
    """Passed over after a transient error."""
    text: str | None = None
    """The answer that was rejected."""
    score: float | None = Field(default=None, exclude_if=lambda score: score is None)
    usage: Usage = Usage()


class StageResult(Data):
    """One stage of a pipeline, node of a graph or round of a loop."""

    type: Literal["serial", "parallel", "branch"]
    name: str | None = None
    selected_case: str | None = None
    duration_ms: int = 0
    resumed: bool = False
    """Every call in it was answered from an earlier run."""
    skipped: bool = False
    usage: Usage = Usage()
    winner: str | None = None
    attempts: list[Attempt] = []


class Result(BaseModel, Generic[Out]):
    """The end of a step. After a failure it holds whatever had finished.

    `usage` counts everything spent, losers and rejected answers too.
    """

    id: str = ""
    status: Status = "completed"
    output: Out = cast(Any, None)
    text: str = ""
    files: list[File] = Field(default_factory=list)
    usage: Usage = Usage()
    error: ErrorInfo | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)
    stages: list[StageResult] = Field(default_factory=list)
    winner: str | None = None
    attempts: list[Attempt] = Field(default_factory=list)
    unread: list[str] = Field(default_factory=list, exclude_if=lambda unread: not unread)
    """Messages that were sent to the run, and that no agent came to read. A resume keeps them."""
    estimate: Estimate | None = Field(default=None, exclude_if=lambda estimate: estimate is None)
    """Of a map with a `sample`."""
    saved_by_resume_usd: float = Field(default=0, exclude_if=lambda usd: not usd)
    """Of a whole run: the cost of the calls that it took from earlier runs."""
    origin: Origin = Field(default=None, repr=False, exclude_if=lambda origin: origin is None)
    """The classes that the output had in Python, by which it is not validated again."""

    @staticmethod
    def of(output: Json, files: list[File] | None = None, origin: Origin = None) -> Result[Any]:
        return Result(output=output, text=as_text(output), files=files or [], origin=origin)

    @property
    def losers(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome != "won"]

    @property
    def rejections(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome == "rejected"]

    @property
    def winning_stage_index(self) -> int | None:
        return next((attempt.index for attempt in self.attempts if attempt.outcome == "won"), None)


class Row(BaseModel, Generic[Out]):
    """How one row of a map ended. Without a `key`, rows are numbered from 1."""

    key: str | int
    status: Literal["completed", "failed", "cancelled"]
    output: Out | None = None
    error: ErrorInfo | None = None
