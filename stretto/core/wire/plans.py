"""Definitions as data. A run records its plan when it starts, and follows that record."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from stretto.core.code.registry import find, version_of
from stretto.core.code.skills import SkillRef
from stretto.core.data.files import RelativePath
from stretto.core.data.limits import Span
from stretto.core.data.plain import Data, Json, Schema, digest
from stretto.core.data.usage import Budget
from stretto.core.wire.turns import Compact

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")]
Seconds = Annotated[float, Field(gt=0, le=366 * 86400)]
Handoff = Literal["artifacts", "files", "none"]
ToolMode = Literal["sync", "background", "model_choice"]
OnError = Literal["finish", "stop", "collect"]

CONCURRENCY = 20
MAX_CONCURRENCY = 2000


class Options(Data):
    """What any step has. On anything but an agent, `model` replaces those of the agents in it."""

    name: Name
    description: str = ""
    model: str | None = None
    timeout: Seconds | None = None
    retries: int | None = Field(default=None, ge=0, le=100)
    budget: Budget | None = None
    approval: bool = False

    @cached_property
    def fingerprint(self) -> str:
        """Changes with an edit to what the step does, but not with one to its limits."""
        return digest(_substance(self))

    @cached_property
    def outline(self) -> str:
        """The same without its functions' source, of which their dependencies tell more."""
        return digest(_substance(self, outline=True))

    @cached_property
    def prefixes(self) -> Counter[str]:
        """How often it sends each agent's tools and instructions, leaving aside a map's rows."""
        return _prefixes(self)


class FunctionPlan(Options):
    kind: Literal["function"]
    code: str
    metered: bool = False
    """It takes a `Meter`, so budgets are checked before it."""
    read_only: bool = False
    """It says so, or its role does. The worker may also see from its code that it can't act."""


class FlowPlan(Options):
    kind: Literal["flow"]
    code: str


class SavedPlan(Options):
    kind: Literal["saved"]
    task_queue: str = Field(min_length=1)


class ToolOptions(Data):
    name: str | None = None
    description: str | None = None
    mode: ToolMode = "sync"
    approval: bool | None = None
    timeout: Seconds | None = None
    stream_events: bool = True
    title: str | None = None
    read_only: bool | None = None


class NamedTool(ToolOptions):
    """A tool that is looked up when the agent runs: `mcp:server`, or a step in a cycle."""

    step: str


class ToolPlan(Data):
    name: str
    description: str
    parameters: Schema
    step: Plan
    mode: ToolMode = "sync"
    stream_events: bool = True
    title: str | None = None
    read_only: bool = False


class AgentPlan(Options):
    kind: Literal["agent"]
    instructions: str | FunctionPlan = ""
    output: Schema | None = None
    output_type: str | None = None
    outputs: list[RelativePath] = []
    tools: list[ToolPlan] = []
    named_tools: list[NamedTool] = []
    skills: list[SkillRef] = []
    max_turns: int = Field(default=20, ge=1)
    repairs: int = Field(default=2, ge=0, le=10)
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    options: dict[str, Json] = {}
    saga: bool = False
    parallelism: int | None = Field(default=None, ge=1)
    compact: Compact | bool = True
    max_tool_result: int | None = Field(default=None, ge=1)
    cache: bool | Literal["always"] = True


class Feed(Data):
    """How a stage's input is made from what came before it."""

    prompt: str | FunctionPlan | None = None
    handoff: Handoff = "artifacts"


class SerialStage(Feed):
    type: Literal["serial"]
    step: Plan


class ParallelStage(Feed):
    type: Literal["parallel"]
    name: str | None = None
    steps: list[Plan] = Field(min_length=1)
    accumulate: Plan | None = None


class BranchStage(Feed):
    type: Literal["branch"]
    name: str | None = None
    select: str | Plan
    """A step, or a field of the current output."""
    cases: dict[str, Plan] = Field(min_length=1)
    default: Plan | None = None


StagePlan = Annotated[SerialStage | ParallelStage | BranchStage, Field(discriminator="type")]


class PipelinePlan(Options):
    kind: Literal["pipeline"]
    stages: list[StagePlan] = []


class GraphNode(Feed):
    name: Name
    step: Plan


class Edge(Data):
    source: str
    target: str
    when: Plan | None = None


class GraphPlan(Options):
    kind: Literal["graph"]
    nodes: list[GraphNode] = []
    edges: list[Edge] = []


class LoopPlan(Options):
    kind: Literal["loop"]
    step: Plan
    until: Plan
    max_iterations: int = Field(ge=1)


class MapPlan(Options):
    kind: Literal["map"]
    step: Plan
    key: str | FunctionPlan | None = None
    concurrency: int = Field(default=CONCURRENCY, ge=1, le=MAX_CONCURRENCY)
    on_error: OnError = "finish"
    sample: int | None = Field(default=None, ge=1)
    within: Span | None = None


class Candidate(Data):
    step: Plan
    accept: Plan | None = None
    score: str | Plan | None = None
    """A step, or a field of the output."""
    threshold: float | None = Field(default=None, allow_inf_nan=False)


class ContestPlan(Options):
    kind: Literal["failover", "race", "cascade"]
    candidates: list[Candidate] = Field(min_length=1)
    stagger: Seconds | None = None


class PoolPlan(Options):
    kind: Literal["pool"]
    agents: list[AgentPlan] = Field(min_length=1)
    capacity: int = Field(ge=1)


class AskPlan(Options):
    kind: Literal["ask"]
    output: Schema | None = None
    output_type: str | None = None
    default: Json = None
    optional: bool = False
    """It has a `default`, which may be None."""


class TrialPlan(Options):
    """One sample of one variant, for each case of an evaluation."""

    kind: Literal["trial"]
    step: Plan
    variant: str | None = None
    judge: Plan | None = None
    takes: list[str] = []
    """The judge's parameters, if it takes the input, the output or what is expected by name."""
    sample: int = 0
    fresh: str = ""
    stage: int = 0
    before: list[str] = []
    """The run ids of this evaluation's earlier passes."""
    terms: dict[str, Json] = {}
    """What the whole evaluation was asked, for a resume of it."""


Plan = Annotated[
    AgentPlan
    | AskPlan
    | FunctionPlan
    | FlowPlan
    | SavedPlan
    | PipelinePlan
    | GraphPlan
    | LoopPlan
    | MapPlan
    | ContestPlan
    | PoolPlan
    | TrialPlan,
    Field(discriminator="kind"),
]


def parts(within: Any) -> Iterator[Plan]:
    """The steps directly inside a plan or a stage, in the order of their definition."""
    if isinstance(within, BaseModel):
        members: Any = (getattr(within, field) for field in type(within).model_fields)
    else:
        members = within.values() if isinstance(within, dict) else within
    for member in members:
        if isinstance(member, Options):
            yield member  # type: ignore[misc]
        elif isinstance(member, BaseModel | list | dict):
            yield from parts(member)


def walk(plan: Plan, gated: bool = False) -> Iterator[tuple[Plan, bool]]:
    """Every step in the plan, and whether an approval stands on the way to it."""
    gated = gated or plan.approval
    yield plan, gated
    for part in parts(plan):
        yield from walk(part, gated)


def _prefixes(part: Any) -> Counter[str]:
    if isinstance(part, AgentPlan):
        fixed = [part.model, part.instructions, part.output, [tool.name for tool in part.tools]]
        return Counter([digest(_substance(fixed))])
    found = Counter[str]()
    for inner in part.stages if isinstance(part, PipelinePlan) else parts(part):
        sent = inner.prefixes if isinstance(inner, Options) else _prefixes(inner)
        if isinstance(part, BranchStage | ContestPlan | PoolPlan):  # one of them may be all it runs
            found |= sent
        else:
            found.update(sent)
    return found + found if isinstance(part, LoopPlan) and part.max_iterations > 1 else found


class Labels:
    """Names the parts of one shape in turn. A name that comes again is numbered: `editor#2`."""

    def __init__(self) -> None:
        self._seen: dict[str, int] = {}

    def __call__(self, plan: Options) -> str:
        label = self.next(plan)
        self._seen[plan.name] = self._seen.get(plan.name, 0) + 1
        return label

    def next(self, plan: Options) -> str:
        count = self._seen.get(plan.name, 0) + 1
        return plan.name if count == 1 else f"{plan.name}#{count}"


def changed(plan: Any, **fields: Any) -> Any:
    """A checked copy with these fields replaced."""
    kept = {field: getattr(plan, field) for field in plan.model_fields_set}
    return type(plan)(**{**kept, **fields})


def grown(plan: Any, field: str, part: Data) -> Any:
    """A copy with one more part in this list. Checking the others again would be quadratic."""
    fields = {name: getattr(plan, name) for name in type(plan).model_fields}
    fields[field] = [*fields[field], part]
    return type(plan).model_construct(plan.model_fields_set | {field}, **fields)


_LIMITS = {"timeout", "retries", "budget", "approval", "max_tokens", "max_turns", "output_type"}
_LIMITS |= {"within", "cache", "compact", "max_tool_result"}


def _substance(part: Any, outline: bool = False) -> Json:
    match part:
        case BaseModel():
            return {
                name: version_of(value) if name == "code" else _substance(value, outline)
                for name, field in type(part).model_fields.items()
                if name not in _LIMITS
                and not (outline and name in ("code", "description") and isinstance(part, Options))
                and not (name == "read_only" and isinstance(part, FunctionPlan))
                and (value := getattr(part, name)) != _default(field)
            }
        case list():
            return [_substance(item, outline) for item in part]
        case dict():
            return {key: _substance(item, outline) for key, item in part.items()}
    return part


def made_of(part: Any) -> Any:
    """Like the fingerprint, with functions and types in place of their names, and no prose."""
    if isinstance(part, list):
        return [made_of(item) for item in part]
    if isinstance(part, dict):
        return {key: made_of(item) for key, item in part.items()}
    if not isinstance(part, BaseModel) or isinstance(part, SkillRef):
        return part
    ignored = _LIMITS - {"output_type"} | {"description", "read_only", "concurrency"}
    return {
        name: find(value) if name in ("code", "output_type") else made_of(value)
        for name, field in type(part).model_fields.items()
        if (name not in ignored or isinstance(part, ToolPlan))
        and (value := getattr(part, name)) != _default(field)
    }


def _default(field: Any) -> Any:
    """Pydantic's own way inspects the factory each time, which is slow and not thread-safe."""
    return field.default_factory() if field.default_factory else field.default
