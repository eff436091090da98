"""The `cancel_race` signal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from stretto.core.data import Data, Json

CANCEL_RACE = "cancel_race"


class RaceOrder(Data):
    """Without a race it means every race, and without a candidate the whole race."""

    race: str | None = None
    candidate: str | None = None


class RaceOrders:
    def __init__(self) -> None:
        self._running: list[tuple[str, Callable[[str | None], None]]] = []
        self._started: set[str | None] = set()
        self._early: list[RaceOrder] = []

    def receive(self, given: Json) -> None:
        try:
            order = RaceOrder.model_validate(given if isinstance(given, dict) else {"race": given})
        except ValidationError:
            return
        for name, stop in self._running:
            if order.race in (None, name):
                stop(order.candidate)
        if order.race not in self._started:  # the signal may have overtaken the race's start
            self._early.append(order)

    @contextmanager
    def running(self, name: str, stop: Callable[[str | None], None]) -> Iterator[None]:
        self._started |= {name, None}
        for order in [order for order in self._early if order.race in (None, name)]:
            self._early.remove(order)
            stop(order.candidate)
        self._running.append((name, stop))
        try:
            yield
        finally:
            self._running.remove((name, stop))
