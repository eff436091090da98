"""What passes between a workflow and its activities."""

from typing import Literal

from stretto.core.data.errors import ErrorInfo
from stretto.core.data.files import File
from stretto.core.data.origins import Origin
from stretto.core.data.plain import Data, Json, Schema, digest
from stretto.core.data.usage import NOTHING, Spend
from stretto.core.data.values import Value
from stretto.core.wire.reuse import Depends, Needs, Place
from stretto.core.wire.turns import ToolSpec

CallKind = Literal[
    "model",
    "function",
    "mcp_tools",
    "mcp",
    "skill",
    "prices",
    "seat",
    "load",
    "today",
    "carry",
    "check",
    "keep",
    "turn",
    "batch",
    "unclaimed",
    "strays",
]
"""Each is the activity type `stretto.<kind>`."""

FREE_KINDS = ("prices", "load", "today", "check", "keep", "turn", "batch", "strays")
"""The kinds that are free and safe to repeat, so nothing remembers them."""

ELSEWHERE = "elsewhere"
"""The origin of a failure that says only that another worker must make the call."""

REUSED = "reused"
"""The log entry for a call that the journal has answered."""

FORKED = "+"
"""A fork's lineage is its first original's, then this, then a name of its own."""


def origin_of(lineage: str) -> str:
    """What a run shares with its forks: functions' idempotency keys, and flows' random numbers."""
    return lineage.partition(FORKED)[0]


class LogEntry(Data):
    """Something that happened in workflow code. Entries ride into history on other events."""

    type: str
    path: str
    span: str
    """Which run of the step at `path` this is about."""
    at: float
    data: dict[str, Json] = {}


class CallNote(Data):
    """The second argument of every activity: whose call it is, and how to carry it out."""

    run: str
    """The id of the root run."""
    lineage: str
    """Shared by a run and its resumes, and by nothing else."""
    key: str
    path: str
    span: str = ""
    attempt: int = 1
    retries: int = 0
    """How many are left after this try."""
    hurried: bool = False
    """Another candidate waits for its turn."""
    pulse: float = 1.0
    """Under 1 in a race. On a busy worker, the seconds between heartbeats that someone needs."""
    timeout: float | None = None
    deadline: float | None = None
    doubt: bool = False
    """An earlier run may have made this call without recording it."""
    priced: bool = False
    """A budget in USD applies, so a model without a price must be refused."""
    budgets: list[str] = []
    """The steps' budgets that it counts against, in later runs too."""
    quiet: bool = False
    """Kept out of the run's events."""
    roomy: bool = False
    """The outcome may stay in history up to `MEDIUM`, not only `SMALL`."""
    batch: Literal["", "gather", "take", "recall"] = ""
    """Only write the request; or look first for a batch's answer; or even end that batch for it."""
    marks: list[LogEntry] = []
    needs: Needs = Needs()
    place: Place | None = None
    ahead: bool | None = False
    """It may start before its workflow task is committed: all decisions so far are in history.

    None where no other try at that task may start it either, so it needs no lease against one.
    """

    def charged_as(self, outcome: Outcome) -> str:
        """A call is charged once for its answer, and once for each try that failed."""
        return f"{self.key}/{self.attempt}" if outcome.error else self.key

    @property
    def name(self) -> str:
        return f"{self.lineage}/{self.key}"

    @property
    def for_summary(self) -> CallNote:
        """For the request that a turn makes in place of its own, when the context is full."""
        return self.model_copy(update={"key": f"{self.key}-summary"})

    @property
    def idempotency_key(self) -> str:
        """A function's is its identity alone. A model that is asked something else gets another."""
        asked = self.needs.depends.values()
        return digest(self.name if asked else f"{origin_of(self.lineage)}/{self.key}", *asked)


class Outcome(Data):
    """An activity's result, or the details of its failure."""

    value: Json = None
    spend: Spend = NOTHING
    error: ErrorInfo | None = None
    retry_in: float | None = None
    """Seconds to wait before another try; None where another try is pointless."""
    origin: str | None = None
    """The try that failed, so that a redelivery of it gives the same failure."""
    depends: Depends = {}
    effect: bool = False
    ms: int = 0
    """How long its work took, if that succeeded."""
    stale: bool = False
    """An earlier run's effect, which has ended only now, and has other dependencies."""

    def is_of(self, run_id: str, attempt: int) -> bool:
        """Whether that try is the one that failed."""
        return f"{self.origin}/".startswith(f"{run_id}/{attempt}/")


class FunctionCall(Data):
    code: str
    metered: bool = False
    value: Value
    values: dict[str, Json] = {}


class LocalCall(Data):
    """A local activity's result, since Temporal records no more of one. Empty if it took long."""

    request: Json = None
    note: CallNote | None = None
    outcome: Outcome | None = None


class Returned(Data):
    """What a function, an MCP tool or a skill gave."""

    output: Json = None
    text: str | None = None
    """Prose beside structured output, when the function returned an `Input`."""
    files: list[File] = []
    origin: Origin = None


class McpListing(Data):
    server: str


class McpTools(Data):
    tools: list[ToolSpec]
    gated: list[str] = []
    """The tools that need an approval, by the worker's settings."""
    read_only: list[str] = []
    """The tools that change nothing, by the server's word. Every other is an effect."""


class McpCall(Data):
    server: str
    tool: str
    arguments: dict[str, Json]


class SkillRead(Data):
    code: str
    file: str | None = None


class PriceCheck(Data):
    models: list[str | None]


class MemberRequest(Data):
    """Asks which of a pool's agents takes the next prompt. The answer is its index."""

    pool: str
    members: int


class BlobLoad(Data):
    blob: str | None = None


class Expected(Data):
    """What an answer, or an edited input, must fit."""

    accepts: Schema = {}
    output_type: str | None = None
    code: str | None = None
    """The function that takes it: as its arguments, if `accepts` describes them."""


class AnswerCheck(Expected):
    value: Json = None


class Approval(Data):
    """What waits for a person: a call for a yes or no, or a question for its answer."""

    id: str
    path: str
    input: Json = None
    step: str = ""
    """The step's name."""
    kind: Literal["approval", "question"] = "approval"
    files: list[File] = []
    covers: str = ""
    """What "always" covers: this run's requests for that same step, and not for a namesake."""
    expects: Expected | None = None
    """None where the input can't be edited."""
    timeout: float | None = None


class Answer(Data):
    id: str
    approved: bool
    always: bool = False
    reason: str = ""
    kind: Literal["approval", "question"] = "approval"
    value: Json = None
    """The answer to a question, or an input to use instead."""
    origin: Origin = None
    timed_out: bool = False

    @property
    def has_value(self) -> bool:
        return self.kind == "question" or self.value is not None


class UserMessage(Data):
    """What a person sends to a run's agents."""

    text: str
    to: str | None = None
    id: str = ""
    """The sender's own, by which it finds what became of the message."""
    number: int = 0
