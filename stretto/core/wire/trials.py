"""What an evaluation hands to a trial of one case, and what it gets back."""

from pydantic import Field

from stretto.core.data.errors import ErrorInfo
from stretto.core.data.plain import Data, Json
from stretto.core.data.values import Value


class Trial(Data):
    """What the steps under a trial inherit."""

    allow: list[str] = []
    """The steps, by name or path, whose effects may be made."""
    sample: int = 0
    fresh: str = ""
    draw: str = ""
    """Keeps this sample's winners, failures and timers apart from those of other samples."""
    stage: int = 0
    """In a tuning: the index that the lone stage has in its whole cascade."""

    def allows(self, path: str) -> bool:
        return any(f"/{step}/" in f"/{path}/" for step in self.allow)


class Case(Data):
    """With the `salt`, `path` and `prior` of a recorded run, its calls have that run's keys."""

    id: str
    name: str
    input: Value
    expected: Json = None
    salt: str = ""
    path: str = ""
    prior: str | None = None
    like: dict[str, Json] = Field(default={}, exclude=True)
    """Of a recorded one: what its shard takes from that run."""


class TrialResult(Data):
    """One try of one case. Cost and time count reused calls too, and leave out the judge."""

    output: Json = None
    error: ErrorInfo | None = None
    score: float | None = None
    cost_usd: float | None = 0.0
    seconds: float = 0.0
    paid_usd: float | None = 0.0
    """For the calls that were made just now, the judge's included."""
