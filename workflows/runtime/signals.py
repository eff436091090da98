"""Signals that people send, whose arguments can be anything."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue

from stretto.core.data.plain import Data, Json
from stretto.core.wire.payloads import can_be_stored, is_packed


def on_signal(name: str, handle: Callable[[Json], None]) -> None:
    """`handle` gets the first argument, or None. A stray one must never fail the run."""

    def receive(*arguments):  # type: ignore[no-untyped-def]  # hints would make the SDK convert
        if can_be_stored(given := arguments[0] if arguments else None):
            handle(given)

    workflow.set_signal_handler(name, receive)


def on_internal_signal(name: str, handle: Callable[[RawValue], None]) -> None:
    """The UI offers these like any other, so `handle` gets only what Stretto itself has sent."""

    @wraps(handle)  # so that the SDK sees its one hint, and leaves a lone argument raw
    def receive(*arguments: RawValue) -> None:
        if is_packed(*arguments):
            handle(*arguments)

    workflow.set_signal_handler(name, receive)


CANCEL_RACE = "cancel_race"


class RaceOrder(Data):
    """Without a race it means every race, and without a candidate the whole race."""

    race: str | None = None
    candidate: str | None = None

    @staticmethod
    def read(given: Json) -> RaceOrder | None:
        try:
            return RaceOrder.model_validate(given if isinstance(given, dict) else {"race": given})
        except ValidationError:
            return None


@dataclass(frozen=True)
class Race:
    name: str
    path: str | None
    """None in format 1, where a path stopped nothing."""
    labels: Sequence[str]
    stop: Callable[[str | None], None]

    @property
    def _paths(self) -> dict[str | None, str]:
        return {f"{self.path}/{label}": label for label in self.labels if self.path}

    @property
    def names(self) -> set[str | None]:
        """All that an order may call it, or one of its candidates."""
        return {None, self.name, self.path, *self._paths}

    def obey(self, order: RaceOrder) -> bool:
        """Whether the order was about this race, or a candidate that it has."""
        if order.race not in self.names:
            return False
        paths = self._paths
        label = paths.get(order.race) or paths.get(order.candidate, order.candidate)
        self.stop(label)
        return label is None or label in self.labels


class RaceOrders:
    def __init__(self) -> None:
        self._running: list[Race] = []
        self._started: set[str | None] = set()
        self._early: list[RaceOrder] = []
        self.unmatched: set[RaceOrder] = set()

    def receive(self, order: RaceOrder) -> None:
        if True not in [race.obey(order) for race in self._running]:
            self.unmatched.add(order)
        if order.race not in self._started:  # the signal may have overtaken the race's start
            self._early.append(order)

    @contextmanager
    def running(self, race: Race) -> Iterator[None]:
        self._started |= (names := race.names)
        for order in [order for order in self._early if order.race in names]:
            self._early.remove(order)
            if race.obey(order):
                self.unmatched.discard(order)
        self._running.append(race)
        try:
            yield
        finally:
            self._running.remove(race)
