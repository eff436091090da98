"""Limits on a plan, in which a step is written out once for each place that names it."""

from typing import Any, NamedTuple

from pydantic import BaseModel

from stretto.core.wire.plans import Options, Plan
from stretto.project.sources import Place, Placed

MAX_DEPTH = 32
MAX_WIDTH = 500
MAX_STEPS = 10_000
MAX_CHARACTERS = 20_000_000


class Size(NamedTuple):
    steps: int = 0
    characters: int = 0
    depth: int = 0


class Sizes:
    """Measures each part once, however often it is repeated."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, Size]] = {}

    def check(self, plan: Plan, place: Place) -> None:
        size = self._measure(plan)
        if size.depth > MAX_DEPTH:
            raise too_deep(place)
        if size.steps > MAX_STEPS or size.characters > MAX_CHARACTERS:
            raise place.error(
                f'written out, "{plan.name}" has {size.steps:,} steps and {size.characters:,} '
                f"characters; the limits are {MAX_STEPS:,} and {MAX_CHARACTERS:,}. "
                "Repeat a step with `map` or `loop` rather than by naming it again."
            )

    def _measure(self, part: Any) -> Size:
        if not isinstance(part, BaseModel | dict | list):
            return Size(characters=len(part) if isinstance(part, str) else 1)
        if id(part) not in self._known:
            members = part if isinstance(part, list) else dict(part).values()
            steps, characters, depths = zip(Size(), *map(self._measure, members), strict=True)
            own = isinstance(part, Options)
            # The part is kept, or another could come to have its id.
            self._known[id(part)] = part, Size(sum(steps) + own, sum(characters), max(depths) + own)
        return self._known[id(part)][1]


def check_width(count: int, parts: str, place: Place) -> None:
    if count > MAX_WIDTH:
        raise place.which(f"has over {MAX_WIDTH} {parts}. Use `map`, or give a part its own file.")


def too_deep(place: Place) -> Placed:
    return place.error(f"steps are nested over {MAX_DEPTH} deep. Put them in a row instead.")
