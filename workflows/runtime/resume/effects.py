"""The effects of earlier runs that this one has not come to, and which of them it never will."""

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from stretto.core.data.plain import digest
from stretto.core.wire.reuse import ROW, STEP, Place
from stretto.core.wire.runs import Journal, RunRequest
from stretto.workflows.runtime.resume.course import Course


class Effect(NamedTuple):
    key: str
    """That of the call, the agent or the child workflow that made it, if that is at hand."""
    place: Place

    @property
    def id(self) -> str:
        return digest("effect", self.place.site, self.place.redone, self.key.removesuffix(_APART))


_APART = "#apart"


def standing(journal: Journal) -> Iterator[Effect]:
    """The recorded effects, less those that a person has let go of."""
    effects = (Effect(key, place) for key, places in journal.effects.items() for place in places)
    return (effect for effect in effects if not journal.decisions.get(effect.id))


class Effects:
    def __init__(self, journal: Journal, course: Course, request: RunRequest) -> None:
        inherited, borrowed = request.passed_over, request.value.form == "shard"
        self._course = course
        self._gone: set[str] = set()
        self.claims = 0
        self.unclaimed: dict[str, list[Effect]] = {_APART: [Effect("", p) for p in inherited]}
        for effect in standing(journal):
            # A map that has outgrown its workflow lends that one's whole journal to its shards.
            if not borrowed or (effect.place.site + STEP).startswith(course.site + STEP):
                self.unclaimed.setdefault(effect.key, []).append(effect)

    def __iter__(self) -> Iterator[Effect]:
        return (effect for effects in list(self.unclaimed.values()) for effect in effects)

    def claimed_since(self) -> Callable[[], bool]:
        """Says from now on whether more have been accounted for."""
        claims = self.claims
        return lambda: self.claims != claims

    def claim(self, key: str) -> None:
        self.claims += bool(self.unclaimed.pop(key, None))

    def drop(self, effect: Effect) -> None:
        key = effect.key or _APART
        self.unclaimed[key] = [each for each in self.unclaimed[key] if each is not effect]
        self.claims += 1

    def drop_under(self, site: str) -> None:
        for effect in self:
            if (effect.place.site + STEP).startswith(site + STEP):
                self.drop(effect)

    def rows_are(self, stem: str, ids: Container[str], *, here: bool, loose: bool) -> None:
        """A map's rows today. With `loose`, a row that is gone is no reason to stop.

        Unless they run `here`, their own workflows answer for them.
        """
        for key, effects in list(self.unclaimed.items()):
            self.unclaimed[key] = kept = []
            for effect in effects:
                id = effect.place.site.removeprefix(stem).partition(STEP)[0]
                if not effect.place.site.startswith(stem) or not effect.key or (id in ids and here):
                    kept.append(effect)
                elif id not in ids and not loose:
                    self._gone.add(stem + id)
                    self._course.ended.add(stem + id)
                    apart = key if here else key + _APART  # or its shard would claim it
                    self.unclaimed.setdefault(apart, []).append(Effect(apart, effect.place))

    def passed_over(self, place: Place) -> list[Effect]:
        """Those that something new at `place` might repeat."""
        return [
            effect
            for effect in self
            if not effect.key
            or (
                not self._in_other_row(site := effect.place.site, place.site)
                and (site == place.site or not self._course.ahead(site))
            )
        ]

    def _in_other_row(self, site: str, own: str) -> bool:
        at = ""
        for label, mine in zip(site.split(STEP)[1:], own.split(STEP)[1:], strict=False):
            at += STEP + label
            if label != mine:
                return label[0] == mine[0] == ROW and at not in self._gone
        return False
