"""What starts a run, what a resumed run remembers, and what a run leaves behind."""

import json
import re
from typing import Any, Final, Literal

from pydantic import AliasChoices, Field, ValidationError

from stretto.core.data.errors import DefinitionError, problems
from stretto.core.data.limits import MAX_DEPTH, Span, too_deep
from stretto.core.data.plain import Data, Json, whole_text
from stretto.core.data.results import Result
from stretto.core.data.usage import NOTHING, Account, Budget, Spend
from stretto.core.data.values import Value
from stretto.core.wire.batches import Due
from stretto.core.wire.budgets import Answers, Grant
from stretto.core.wire.calls import Answer, LogEntry, Outcome, UserMessage
from stretto.core.wire.plans import Plan
from stretto.core.wire.reuse import Change, Choices, Place
from stretto.core.wire.trials import Trial

FORMAT: Final = 2
RUN_WORKFLOW = "stretto.run"
AD_HOC = ("failover", "race", "cascade")
PLAN_ACTIVITY = "stretto.plan"
REHEARSAL = "stretto.rehearsal"
"""The workflow, and its activity, by which a standing worker says what a resume would do."""
PRIVATE_QUEUE = "stretto-private-"
"""Starts the name of a task queue that only one process serves."""

TASK_TIMEOUT = 6
"""Seconds until another worker takes over a workflow task from one that died."""

EVENT_LOG = "stretto.events"
"""The memo field that carries log entries when no other event does."""
WAITING = "stretto.waiting"
"""The memo field with the number of open approvals."""
STEP = "stretto.step"
"""The memo field with the name of the step that Stretto's own client started."""
PROJECT = "stretto.project"
"""The memo field with the project's folder, for a run on the starter's own worker."""
OWNER = "stretto.owner"
"""The memo field with a run's project. Format 1 has only `PROJECT`."""
PRIOR = "conversation"
"""The decision with the transcript that a turn which has waited goes on from."""
SAID = "said"
"""The log entry with a conversation's transcript so far, or with a message that follows it."""
TURN_ENDED = "stretto.turn_ended"
"""The signal that tells a waiting turn to look again."""
CLOSING = "stretto-closing"
"""The metadata that holds a result's `Closing`. A failure has it as its second detail."""
_OURS = re.compile(rb'\{"stretto":1,|\s*\{\s*"stretto"\s*:\s*2\s*,')


class Ambient(Data):
    """What a step inherits from the steps around it, also across child workflows."""

    salt: str = ""
    """Keeps this part's call keys apart from those of equal parts."""
    deadline: float | None = None
    model: str | None = None
    forced_model: str | None = None
    retries: int | None = None
    hurried: bool = False
    pulse: float = 1.0
    priced: bool = False
    budgets: list[str] = []
    """Names the steps around this one that have budgets."""
    quiet: bool = False
    depth: int = 0
    run_model: str | None = None
    """The run's own choice, which holds for delegates too."""
    stem: str = ""
    """The path of the agent around it. Keys leave it out, so a renamed agent can be kept."""
    place: Place = Place()
    pinned: Literal["", "answers", "all"] = ""
    """An agent has acted on these calls' results, so they are reused whatever has changed."""
    prior: str | None = None
    """The conversation so far, which all agents see but delegates."""
    trial: Trial | None = None
    due: Due | None = None
    """Set where model calls may wait for a batch."""
    batched: bool = False
    """An earlier run may have left requests in one."""

    @property
    def batch(self) -> Literal["", "take", "recall"]:
        return "take" if self.due and not self.due.direct else "recall" if self.batched else ""

    def model_for(self, own: str | None) -> str | None:
        return self.run_model or self.forced_model or own or self.model


class Parent(Data):
    """Where a child workflow stands in its run."""

    root: str
    key: str
    path: str
    span: str
    label: str
    ambient: Ambient
    allowance: Budget | None = None
    """Format 1's `grant`."""
    grant: Grant | None = None
    """None where no budget applies."""
    always: list[str] = []
    """The steps whose every request a person has approved."""
    messages: list[UserMessage] = []


class Entrant(Data):
    step: str
    accept: str | None = None
    model: str | None = None
    timeout: float | None = None
    retries: int | None = None


class AdHoc(Data):
    """A `failover`, `race` or `cascade` that a plain client puts together from step names."""

    steps: list[str | Entrant] = Field(
        validation_alias=AliasChoices("steps", "candidates", "stages")
    )
    accept: str | None = None
    stagger: float | None = None


class Conversation(Data):
    prior: str | None = None
    waits: bool = False
    """The turn before was open, so `prior` is not known yet."""
    named: bool = True
    """False for a run that has only a `history=`."""


class TurnReport(Data):
    result: Result[Any] | None = None


class Carry(Data):
    """Asks for the journal with which this open workflow can go on in a fresh history."""

    run_id: str
    checkpoints: dict[str, Json] = {}
    behind: list[str] = []
    """The keys of all that lies before those checkpoints, which only a resume will ask for."""


class Continuation(Data):
    """What a run takes into a fresh history, beside its journal."""

    budgets: Json = None
    reused_usd: float = 0


class _Order(Data):
    step: str
    input: Json = None
    budget: Budget | None = None
    within: Span | None = None
    context: dict[str, Json] = {}


class RunRequest(Data):
    """The one argument of a run. Without a `plan`, the worker looks up `name`."""

    stretto: Literal[1, 2]
    """The format's version. It comes first, which tells a request from a plain input."""
    name: str
    value: Value = Value()
    plan: Plan | None = None
    ad_hoc: AdHoc | None = None
    model: str | None = None
    """Replaces the plan's models. It stands apart, so that it outlasts a resume's new plan."""
    budget: Budget | None = None
    within: float | None = None
    values: dict[str, Json] = {}
    conversation: Conversation | None = None
    indexed: bool = False
    """In the answer to a look-up by name: the server has Stretto's search attributes."""
    written_for: str | None = None
    """The id under which what earlier runs did counts."""
    lineage: str | None = None
    old_keys: bool = False
    """The lineage began in format 1, whose keys hold the definitions too."""
    old_sources: dict[str, list[str]] = {}
    """The fingerprints under which format 1 called each function, by its label."""
    journal: str | None = None
    """The blob that holds what earlier runs finished."""
    doubt: bool = False
    redo: dict[str, int] = {}
    """How often each path was asked to run afresh. `review/#2` is that stage and all later ones."""
    continued: Continuation | None = None
    choices: Choices = Choices()
    passed_over: list[Place] = []
    """Effects that the workflows above this child have recorded, and will not come to."""
    parent: Parent | None = None

    @property
    def is_evaluation(self) -> bool:
        return self.plan is not None and self.plan.kind == "trial"

    def turn(self, id: str) -> int | None:
        """Its number in a conversation, if it runs under this id."""
        found = re.fullmatch(r".+/([1-9][0-9]*)", id)
        return int(found[1]) if found and self.conversation and self.conversation.named else None

    def under(self, id: str) -> RunRequest:
        """The request as it holds for that id. The UI can start any run's input under another."""
        if self.written_for is None:
            return self
        if self.written_for == id:
            return self.model_copy(update={"written_for": None})
        job = ["name", "value", "plan", "ad_hoc", "model", "budget", "within", "values"]
        job += ["conversation"]
        return RunRequest(stretto=FORMAT, **{field: getattr(self, field) for field in job})

    @staticmethod
    def read(workflow_type: str, argument: bytes) -> RunRequest:
        """From Stretto's own client, or from a plain one in any language."""
        try:
            if _OURS.match(argument):
                return RunRequest.model_validate_json(argument)
            given, ad_hoc = whole_text(json.loads(argument or b"null")), None
            if too_deep(given):
                raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
            if workflow_type == RUN_WORKFLOW:
                order = _Order.model_validate(given)
            elif workflow_type in AD_HOC and _names_steps(given):
                shape = {
                    key: given.pop(key) for key in list(given) if key not in _Order.model_fields
                }
                ad_hoc = AdHoc.model_validate(shape)
                order = _Order.model_validate({**given, "step": workflow_type})
            else:
                order = _Order(step=workflow_type, input=given)
        except (ValueError, RecursionError) as error:
            faults = "; ".join(problems(error)) if isinstance(error, ValidationError) else error
            raise DefinitionError(
                f'the input of workflow "{workflow_type}" can\'t be read: {faults}. '
                "Send one JSON argument, as the page on Temporal clients shows."
            ) from None
        return RunRequest(
            stretto=FORMAT,
            name=order.step,
            value=Value(data=order.input),
            ad_hoc=ad_hoc,
            budget=order.budget,
            within=order.within,
            values=order.context,
        )


def _names_steps(given: Json) -> bool:
    return isinstance(given, dict) and bool(given.keys() & {"steps", "candidates", "stages"})


class Journal(Data):
    """What the earlier runs of one workflow finished or decided."""

    version: Literal[1, 2]
    calls: dict[str, Outcome] = {}
    """By key, in the order in which they finished."""
    earlier: dict[str, Outcome] = {}
    """Answers that an edit has replaced, by their key and dependencies."""
    effects: dict[str, list[Place]] = {}
    """Where effects were made, by the key of the call, agent or child that answers for them."""
    acted: dict[str, int] = {}
    """The keys of effects that were started, and of the agents and flows around them."""
    carried: dict[str, Json] = {}
    """Only for a fresh history of the same run: all that this run has settled, by key."""
    wasted: dict[str, Spend] = {}
    """What failed and cancelled tries of each call cost."""
    decisions: dict[str, Json] = {}
    answers: dict[str, Answer] = {}
    offers: list[Answer] = []
    """The answers that no run has looked at yet."""
    messages: list[UserMessage | None] = []
    """By number. None for one that was refused, or that an agent has."""
    children: dict[str, str] = {}
    """The blob of each child workflow's own journal."""
    spent: Spend = NOTHING
    """By this workflow and all under it."""
    charged: dict[str, Spend] = {}
    """The part of that under each step that has a budget."""
    batched: bool = False
    """It, or a workflow under it, has had requests for a provider's batch."""
    context: str | None = None
    """A digest of the `context=` under which the answers were given."""
    prior: str | None = None
    """Only for a fresh history: the blob of a journal with what was left out of this one."""


class Closing(Data):
    """What a run leaves beside its result."""

    marks: list[LogEntry] = []
    account: Account = Account()
    """What its parent hasn't been told yet."""
    answers: Answers = {}
    transcript: str | None = None
    """Format 1's, for a conversation's next turn."""
    changes: list[Change] = []
    elapsed: float = 0.0
