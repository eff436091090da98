"""The grammar of a workflow file: an entry is a name, or a map with one kind and its fields."""

from typing import Any

from stretto.core.data.errors import suggest
from stretto.core.wire.plans import (
    BranchStage,
    ContestPlan,
    Feed,
    GraphPlan,
    LoopPlan,
    MapPlan,
    Options,
    ParallelStage,
    SavedPlan,
)
from stretto.project.fields import Fields, names_in
from stretto.project.sources import Place

OPTIONS = names_in(Options)
FEED = names_in(Feed)

KINDS = {
    "step": ["step"],
    "stages": ["stages"],
    "parallel": ["steps", *names_in(ParallelStage, "type", "steps")],
    "branch": names_in(BranchStage, "type"),
    "failover": ["steps"],
    "race": ["steps", "accept", *names_in(ContestPlan, "candidates")],
    "cascade": ["steps"],
    "map": ["step", *names_in(MapPlan)],
    "loop": ["step", *names_in(LoopPlan)],
    "graph": ["nodes", *names_in(GraphPlan)],
    "saved": ["name", *names_in(SavedPlan)],
}
"""Each kind's own fields. The first is what its short form gives, as in `race: [a, b]`."""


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
        if len(kinds) > 1 and "step" in kinds and {"map", "loop"} & {*kinds}:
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
        if self.kind in ("map", "loop"):
            self.inner_feed = inner.split(FEED)
        for key in (key for key in inner.table if key in self.table):
            raise self.place.at(key).which(
                f"has `{key}` both inside `{self.kind}` and beside it. Keep one."
            )
        self.table |= inner.table
