"""Gets what happened in workflow code into history, at nearly no cost.

Entries ride on the next activity or on the run's result. Only when neither comes soon enough do
they get an event of their own.
"""

import asyncio

from pydantic import RootModel
from temporalio import workflow

from stretto.core.data.plain import Json
from stretto.core.wire.calls import REUSED, LogEntry
from stretto.core.wire.payloads import pack
from stretto.core.wire.runs import EVENT_LOG, WAITING
from stretto.core.wire.search import BY_STATE, BY_STEP

_PATIENCE = 1.0
_DECISIONS = ("decision", "approval_resolved", "restored")


class EventLog:
    def __init__(self) -> None:
        self.now = asyncio.get_running_loop().time
        """Workflow time. It works even while a stopped worker's runs are being collected."""
        self._waiting: list[LogEntry] = []
        self._along: list[LogEntry] = []
        self._memo: dict[str, Json] = {}
        self._taken_at, self.count = self.now(), 0
        self.decisions = 0
        """How many entries have told of something that a later call may depend on."""

    def add(self, type: str, path: str, span: str, data: dict[str, Json]) -> None:
        self.count += 1
        self.decisions += type in _DECISIONS
        self._waiting.append(LogEntry(type=type, path=path, span=span, at=self.now(), data=data))

    def decide(self, key: str, decision: Json, path: str = "", span: str = "") -> None:
        """Later runs and histories find it under this key in their journal's `decisions`."""
        self.add("decision", path, span, {"key": key, "value": decision})

    def reused(self, path: str, span: str, data: dict[str, Json]) -> None:
        """Such an entry waits for others, so it changes no command of a replay."""
        self._along.append(LogEntry(type=REUSED, path=path, span=span, at=self.now(), data=data))

    def drop(self, type: str) -> None:
        """Those entries that haven't left yet, since a new one makes them needless."""
        self._waiting = [entry for entry in self._waiting if entry.type != type]

    def publish(self, field: str, value: Json) -> None:
        """Set a memo field before this workflow task ends. The entries go with it."""
        self._memo[field] = value

    def take(self) -> list[LogEntry]:
        taken = self._along + self._waiting
        self._along, self._waiting, self._taken_at = [], [], self.now()
        return taken

    def put_back(self, entries: list[LogEntry]) -> None:
        self._along[:0] = (entry for entry in entries if entry.type == REUSED)
        self._waiting[:0] = (entry for entry in entries if entry.type != REUSED)

    def flush(self) -> None:
        """Does nothing if there is nothing to record."""
        memo, self._memo = self._memo, {}
        if self._waiting:
            memo[EVENT_LOG] = pack(RootModel[list[LogEntry]](self.take()))
        workflow.upsert_memo(memo)
        if WAITING in memo:
            _index("waiting" if memo[WAITING] else None)

    async def keep_flushing(self) -> None:
        while True:
            await workflow.wait_condition(self._overdue)
            self.flush()

    def _overdue(self) -> bool:
        return bool(self._memo or (self._waiting and self.now() - self._taken_at > _PATIENCE))


def _index(state: str | None) -> None:
    """A run that was started with search attributes is on a server that has them."""
    indexed = workflow.info().typed_search_attributes
    if indexed.get(BY_STEP) and indexed.get(BY_STATE) != state:
        update = BY_STATE.value_set(state) if state else BY_STATE.value_unset()
        workflow.upsert_search_attributes([update])
