"""How the rows of a map are named, and divided among child workflows."""

from collections import Counter
from collections.abc import Iterable
from math import ceil

from stretto.core.data.errors import ErrorInfo, StepError, suggest
from stretto.core.data.files import File
from stretto.core.data.origins import Origin, field_key
from stretto.core.data.plain import Data, Json, as_text, digest
from stretto.core.data.sampling import Measured, Sample
from stretto.core.wire.plans import AgentPlan, FlowPlan, LoopPlan, MapPlan, Plan, parts

MAX_ROWS = 200_000
MAX_KEY_LENGTH = 500
SHARD_ROWS = 250
SHARD_SLOTS = 50
"""Rows in flight in one workflow. At twice this, the server begins to fail workflow tasks."""
_MOST_SHARDS = 1000
"""The map's own history has room for this many."""
_SHARD_CALLS = 5000
_SHARD_BYTES = 4 * 2**20

Key = str | int
Job = tuple[int, Key, str, Json]
"""A row's index, key, id and input. The id is what a resumed run knows the row by."""
ShardRows = list[list[str]]
"""The ids of the rows that each shard has ever had."""


class Shard(Data):
    """Some rows of a map: here, or in a blob."""

    size: int
    jobs: list[Job] = []
    blob: str | None = None
    files: dict[int, list[File]] = {}
    """Those that a row refers to, by its index."""
    origins: dict[int, Origin] = {}
    like: dict[str, Json] = {}
    """In an evaluation of a recorded run: the fields that its request takes from that run's."""


class Batch(Data):
    """Rows from a file. They stay in blobs, and their results are only in the run's events."""

    concurrency: int
    shards: list[Shard]
    seating: str
    """The blob that holds the `ShardRows`."""
    key: str | None = None
    sample: Sample | None = None
    sampled: list[Shard] = []
    """The shards with only the sample's rows, which run in their place."""

    @property
    def rows(self) -> int:
        return sum(shard.size for shard in self.shards)


class Order(Data):
    """What a shard's workflow is asked to do."""

    shard: Shard
    salt: str
    slots: int
    thrift: float
    """It hands back idle slots once there are this many for each that is still busy."""
    level: int
    quiet: bool
    keep: bool
    """Whether its report has the rows' outputs."""


class Report(Data):
    """What came of some rows."""

    completed: int = 0
    failed: int = 0
    first_failure: tuple[int, Key, ErrorInfo] | None = None
    halt: ErrorInfo | None = None
    """Why the other rows were not started."""
    rows: list[tuple[int, Json, ErrorInfo | None]] = []
    """The index, output and error of each."""
    origins: dict[int, Origin] = {}
    files: list[tuple[int, Key, File]] = []
    measured: list[Measured] = []


class Names:
    """Gives each row its key and id. Raises a `StepError` for a key that can't serve."""

    def __init__(self, unit: str = "row") -> None:
        self._unit = unit
        self._places: dict[str, int] = {}
        self._equal: Counter[str] = Counter()

    def unkeyed(self, row: Json) -> str:
        """By content, so that a row is still itself after another is put before it."""
        stem = digest(row)[:16]
        self._equal[stem] += 1
        return f"{stem}{self._equal[stem]}"

    def field(self, row: Json, field: str, place: int, origin: Origin = None) -> Json:
        field = field_key(row, origin, field)
        if not isinstance(row, dict) or field not in row:
            known = suggest(field, row) if isinstance(row, dict) else " It is not an object."
            raise self._refusal(place, f'has no field "{field}".{known}')
        return row[field]

    def keyed(self, given: Json, place: int) -> tuple[Key, str]:
        key = given if type(given) is int else as_text(given).strip()
        if given is None or key == "":
            raise self._refusal(place, "has an empty key. Give each row its own.")
        if len(str(key)) > MAX_KEY_LENGTH:
            raise self._refusal(
                place, f"has a key of over {MAX_KEY_LENGTH} characters. Choose a shorter one."
            )
        id = digest(str(key))[:16]
        if (first := self._places.setdefault(id, place)) != place:
            raise self._refusal(
                place, f'repeats the key "{key}" of {self._unit} {first}. Give each row its own.'
            )
        return key, id

    def _refusal(self, place: int, fault: str) -> StepError:
        return StepError(f"{self._unit} {place} {fault}", "invalid_input")


def most_rows(step: Plan | None) -> int:
    """How many rows of this step one workflow's history has room for."""
    return max(1, min(SHARD_ROWS, _SHARD_CALLS // (_calls(step) if step else 1)))


def shard_size(step: Plan | None, rows: int, weight: int, concurrency: int) -> int:
    """Also small enough for memory, and for there to be shards for all the slots."""
    for_slots = ceil(rows / ceil(min(concurrency, rows) / SHARD_SLOTS))
    size = min(most_rows(step), for_slots, _SHARD_BYTES * rows // max(weight, 1))
    return max(size, ceil(rows / _MOST_SHARDS))


def assign_rows(earlier: ShardRows, ids: Iterable[str], size: int) -> ShardRows:
    """A row stays in the shard whose journal has its calls. New rows go into new shards."""
    placed = {id for shard in earlier for id in shard}
    new = [id for id in ids if id not in placed]
    return earlier + [new[first : first + size] for first in range(0, len(new), size)]


def _calls(plan: Plan) -> int:
    """A generous guess at how many calls one run of the step makes."""
    inside = sum(map(_calls, parts(plan)))
    match plan:
        case AgentPlan() if plan.tools or plan.named_tools or plan.skills or plan.saga:
            return 2 * plan.max_turns
        case LoopPlan():
            return plan.max_iterations * inside
        case FlowPlan() | MapPlan():
            return 40
    return inside or 1
