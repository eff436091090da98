"""The grammar of a workflow file: an entry is a name, or a map with one kind and its fields."""

import re
from typing import Any

from stretto.core.data.errors import suggest
from stretto.core.wire.plans import Feed, Options
from stretto.project.fields import Fields, names_in
from stretto.project.sources import Place
from stretto.workflows.shapes.table import BUILT

OPTIONS = names_in(Options)
FEED = names_in(Feed)


def step_fields(plan: type[Options]) -> list[str]:
    return [name for name, kind in plan.__annotations__.items() if re.search(r"\bPlan\b", kind)]


KINDS = {
    "step": ["step"],
    "stages": ["stages"],
    "parallel": ["steps", "accumulate"],
    "branch": ["select", "cases", "default"],
    "failover": ["steps"],
    "race": ["steps", "accept", "stagger"],
    "cascade": ["steps"],
    "graph": ["nodes", "edges"],
} | {kind: [*step_fields(plan), *names_in(plan)] for kind, (plan, *_) in BUILT.items()}
"""Each kind's own fields. The first is what its short form gives, as in `race: [a, b]`."""
_AROUND_A_STEP = {kind for kind in BUILT if KINDS[kind][0] == "step"}


class Entry(Fields):
    """A kind's fields may stand inside it or beside it.

    `slot` holds the fields that the surrounding shape reads, such as a candidate's `accept`.
    """

    def __init__(self, given: Any, place: Place, slot: tuple[str, ...] = ()) -> None:
        if isinstance(given, list):
            raise place.which("is a list. Put `stages:`, `parallel:` or another kind before it.")
        super().__init__(given if isinstance(given, dict) else {"step": given}, place)
        self.slot = self.split(slot)
        self.kind = self._kind()
        self.inner_feed = Fields({}, place)
        """In a map or a loop, a prompt is for each item or round."""
        if self.kind not in ("step", "stages"):
            self._unwrap()
        self.allow([*KINDS[self.kind], *OPTIONS, *FEED, *slot, "output"])

    def _kind(self) -> str:
        kinds = [key for key in self.table if key in KINDS]
        if len(kinds) > 1 and "step" in kinds and _AROUND_A_STEP & {*kinds}:
            kinds.remove("step")
        if len(kinds) > 1:
            raise self.place.at(kinds[1]).which(
                f'has both `{kinds[0]}` and `{kinds[1]}`. Start each stage with "- ".'
            )
        if kinds:
            return str(kinds[0])
        for key in (key for key in self.table if key not in (*OPTIONS, *FEED, "output")):
            known = [*KINDS, *OPTIONS, *FEED]
            if key == "steps":
                known = ["stages"]
            raise self.place.at(key).which(f'has the unknown field "{key}".{suggest(key, known)}')
        wanted = "`step`" if self.place.trail else "`stages`"
        raise self.place.which(f"has nothing to run. Give it {wanted}, or a shape such as `race`.")

    def _unwrap(self) -> None:
        inside = self.table.pop(self.kind)
        if not isinstance(inside, dict):
            inside = {KINDS[self.kind][0]: inside} if inside != "" else {}
        inner = Fields(inside, self.place)
        if self.kind in _AROUND_A_STEP:
            self.inner_feed = inner.split(FEED)
        for key in (key for key in inner.table if key in self.table):
            raise self.place.at(key).which(
                f"has `{key}` both inside `{self.kind}` and beside it. Keep one."
            )
        self.table |= inner.table
