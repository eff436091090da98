"""When a result is due, and what passes between the workflows and activities that batch for it."""

from math import ceil, inf
from typing import Literal

from stretto.core.data.plain import Data, Json
from stretto.core.data.values import Value
from stretto.core.wire.calls import CallNote
from stretto.core.wire.plans import AgentPlan, LoopPlan, MapPlan, Plan, parts
from stretto.core.wire.shards import Batch
from stretto.core.wire.turns import Turn

BATCHED = "stretto.batched"
"""The memo field with the rows that wait at a provider, and the deadline."""
CANCELLING = 600.0
"""Seconds that OpenAI may take to cancel a batch."""
_SHORTEST = 60
_DIRECT_CALL = 60


class Due(Data):
    """The deadline of a run or a map. Times are seconds since the epoch."""

    name: str
    """The same after a resume. To `settle`, an empty one stands for all."""
    queue: str
    """The task queue whose workers submit its batches, and so have the keys."""
    span: float
    end: float
    reserve: float
    """The time that is kept for asking directly."""
    direct: bool = False
    """Set inside a step that can't wait for a batch."""

    @property
    def cutoff(self) -> float:
        """No call waits for a batch beyond this."""
        return self.end - (self.reserve if self.span >= _SHORTEST else self.span)

    @property
    def cancel_at(self) -> float:
        return self.cutoff - min(CANCELLING, self.span / 10)

    @property
    def poll(self) -> float:
        """The longest time between two looks at a batch."""
        return min(max(self.span, _SHORTEST) / 20, 55)


def reserve_for(plan: Plan, value: Value, span: float) -> float:
    """What the plan might need if no batch answered: from a tenth to a half of the time."""
    needed = _direct_seconds(plan)
    if isinstance(plan, MapPlan) and (value.form == "batch" or isinstance(value.data, list)):
        rows = Batch.model_validate(value.data).rows if value.form == "batch" else len(value.data)
        needed = ceil(max(rows, 1) / plan.concurrency) * _direct_seconds(plan.step)
    return min(max(needed, span / 10), span / 2)


def _direct_seconds(plan: Plan) -> float:
    inside = sum(map(_direct_seconds, parts(plan)))
    if plan.approval or plan.kind in ("flow", "map", "saved", "ask"):
        return inf
    if isinstance(plan, AgentPlan):
        loops = plan.tools or plan.named_tools or plan.skills or plan.saga
        return (_DIRECT_CALL + inside) * (plan.max_turns if loops else 1)
    if isinstance(plan, LoopPlan):
        return plan.max_iterations * inside
    return inside or plan.timeout or _DIRECT_CALL


class Lot(Data):
    """Requests that are ready for a batch."""

    parts: list[str] = []
    """The notes in the blob store that hold them."""
    rows: int = 0
    capped: bool = False
    """One of them is under a step's own budget."""


class BatchWork(Data):
    """`gather` makes `calls` into `parts`, which `plan` puts into records, one for each batch.

    `follow` takes a `record` from its submission to its answers. `settle` ends all that is left.
    `end` cancels every open batch, and waits as long as that may take.
    """

    action: Literal["gather", "plan", "follow", "settle", "end"]
    due: Due
    values: dict[str, Json] = {}
    calls: list[tuple[Turn, CallNote]] = []
    parts: list[str] = []
    record: str = ""
