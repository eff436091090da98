"""A run's calls, made or reused, from its histories and journals."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel
from temporalio.api.common.v1 import Payload

from stretto.activities.storage.blobs import Blobs
from stretto.client.history.family import walk
from stretto.client.history.histories import Histories
from stretto.client.history.journal import whole
from stretto.client.history.records import CallEnded, CallStarted, Closed, Record, Started
from stretto.core.data.errors import ErrorInfo
from stretto.core.data.plain import Json, digest
from stretto.core.data.results import Result
from stretto.core.data.usage import Usage
from stretto.core.wire.calls import REUSED, LogEntry, Outcome

_LISTED = ("model", "function", "mcp", "skill")


class Call(BaseModel, defer_build=True):
    """One request to a model, a function, an MCP tool or a skill, with all its tries.

    `id` stays the same in resumes and forks. A `reused` call has the usage and the time that
    it had in the run that made it. `request` is None if the history that held it is gone.
    """

    id: str
    path: str
    row: str | None = None
    """The key of the map's row that it was for, once that row has ended."""
    kind: str
    model: str | None = None
    status: Literal["running", "completed", "failed", "cancelled"] = "running"
    usage: Usage = Usage()
    duration_ms: int = 0
    reused: bool = False
    tries: int = 0
    error: ErrorInfo | None = None
    request: Json = None
    response: Json = None


@dataclass
class Found:
    """A call, and what its request and response are made from."""

    call: Call
    key: str
    span: str
    at: float
    request: Payload | None = None
    outcome: Outcome = field(default_factory=Outcome)

    @property
    def version(self) -> str:
        return digest(self.key, self.outcome.depends)

    def end(self, outcome: Outcome) -> None:
        call, error, self.outcome = self.call, outcome.error, outcome
        call.status = "cancelled" if error and error.kind == "cancelled" else "failed"
        usage = outcome.spend.usage
        call.usage, call.error = call.usage + usage if call.tries > 1 else usage, error
        if not error:
            call.status, call.duration_ms = "completed", outcome.ms or call.duration_ms
            call.model = outcome.value["model"] if call.kind == "model" else None


class Listing:
    """Of one run, with its children."""

    start: Started
    result: Result[Any] | None = None

    def __init__(self) -> None:
        self.found: dict[str, Found] = {}
        self.spans: dict[str, str] = {}
        """The span around each."""
        self._rows: dict[str, str] = {}
        self._last_finished = ""

    @staticmethod
    async def of(source: Histories, blobs: Blobs, id: str, run_id: str) -> Listing:
        listing, open = Listing(), list[tuple[Started, list[Found], dict[str, str]]]()
        async for record in walk(source, id, run_id):
            if isinstance(record, Started):
                listing.start = listing.start if open else record
                open.append((record, [], {}))
            elif isinstance(record, Closed) and len(open) == 1:
                listing.result = record.result
            elif record:
                listing._take_in(record, *open[-1])
            else:
                start, reused, restored = open.pop()
                if reused and start.request.journal:
                    journal = await whole(blobs, await blobs.get(start.request.journal))
                    for each in reused:
                        earlier = journal.earlier.get(restored.get(each.key, ""))
                        with suppress(KeyError):
                            each.end(earlier or journal.calls[each.key])
        listing.found = dict(sorted(listing.found.items(), key=lambda each: each[1].at))
        for each in listing.found.values():
            each.call.row = listing.row_of(each.span)
            if listing.result and each.call.status == "running":
                each.call.status = "cancelled"
        return listing

    def _take_in(
        self, record: Record, start: Started, reused: list[Found], restored: dict[str, str]
    ) -> None:
        match record:
            case CallStarted(kind, note, at, request) if kind in _LISTED:
                found = self._found(start, kind, note.key, note.path, note.span, at)
                found.request, found.call.status = request, "running"
                found.call.tries += 1
                if kind == "model" and note.needs.subjects:
                    found.call.model = note.needs.subjects[0].removeprefix("model:") or None
            case CallEnded(kind, note, outcome, at) if kind in _LISTED:
                found = self._found(start, kind, note.key, note.path, note.span, at)
                found.call.duration_ms = round((at - found.at) * 1000)
                found.end(outcome)
            case LogEntry(type=type, path=path, span=span, data=data):
                if type == REUSED and data["kind"] in _LISTED:
                    found = self._found(start, data["kind"], data["key"], path, span, record.at)
                    reused += [] if found.call.reused else [found]
                    found.call.reused = True
                elif type == "restored":
                    restored[data["key"]] = data["version"]
                elif type == "step_started":
                    self.spans[span] = data["parent"]
                elif type == "step_finished":
                    self._last_finished = span
                elif type == "row_finished":  # which follows the end of that row's step at once
                    self._rows[self._last_finished] = str(data["key"])

    def _found(self, start: Started, kind: str, key: str, path: str, span: str, at: float) -> Found:
        # A flow may start runs of their own, whose keys can be those of this one.
        id = digest(key, start.lineage != self.start.lineage and start.lineage)[:10]
        if id not in self.found:
            self.found[id] = Found(Call(id=id, path=path, kind=kind), key, span, at)
        return self.found[id]

    def row_of(self, span: str) -> str | None:
        keys = []
        while span in self.spans:
            keys += [self._rows[span]] if span in self._rows else []
            span = self.spans[span]
        return "/".join(reversed(keys)) or None
