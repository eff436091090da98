"""Reads Temporal's history events as what they mean to a run. Needs no worker."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import EventType
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent, MarkerRecordedEventAttributes
from temporalio.common import RawValue
from temporalio.converter import DataConverter

from stretto.core.data.errors import DefinitionError, ErrorInfo, ErrorKind, StepError
from stretto.core.data.results import Result
from stretto.core.wire.approvals import (
    ANSWER_FIELDS,
    MESSAGE,
    read_answer,
    read_message,
)
from stretto.core.wire.calls import (
    Answer,
    CallKind,
    CallNote,
    LocalCall,
    LogEntry,
    Outcome,
    UserMessage,
)
from stretto.core.wire.payloads import can_be_stored, content, payload_of, unpack
from stretto.core.wire.runs import CLOSING, EVENT_LOG, PLAN_ACTIVITY, Closing, RunRequest

_marks = TypeAdapter(list[LogEntry])
is_our_child = re.compile(r"/.*-[0-9a-f]{10}$").search
"""By its workflow id. A flow may start children of the user's own, which are no part of the run."""
_ASTRAY = (
    "on replay, a flow made other calls than its history has. Its code has changed, or it depends "
    "on a clock, randomness, a set's order or asyncio.as_completed (use temporalio.workflow's). "
    "Its finished calls are kept: resume it."
)


@dataclass(frozen=True)
class Started:
    request: RunRequest
    lineage: str
    task_queue: str
    history: str
    """The run id under which this history began, which a reset keeps."""


@dataclass(frozen=True)
class Planned:
    """A run that was started by name has been told its plan, and so its format."""

    request: RunRequest


@dataclass(frozen=True)
class CallStarted:
    kind: CallKind
    note: CallNote
    at: float = 0
    request: Payload | None = None
    """As history has it, since few readers need it. `decoded` opens it."""


@dataclass(frozen=True)
class CallEnded:
    kind: CallKind
    note: CallNote
    outcome: Outcome
    at: float = 0


@dataclass(frozen=True)
class ChildStarted:
    id: str
    run_id: str | None
    """None while it is only asked for."""


class ChildLost:
    """Stands for the records of a child that is past the server's retention."""


@dataclass(frozen=True)
class Reset:
    """Temporal's reset made this run of the workflow `id`, from that earlier one."""

    id: str
    run_id: str


@dataclass(frozen=True)
class Continued:
    """The same run goes on in a fresh history."""

    run_id: str


@dataclass(frozen=True)
class Closed:
    result: Result[Any]
    transcript: str | None = None


Record = (
    Started
    | Planned
    | LogEntry
    | CallStarted
    | CallEnded
    | ChildStarted
    | ChildLost
    | Answer
    | UserMessage
    | Reset
    | Continued
    | Closed
)


async def decoded(converter: DataConverter, payload: Payload) -> RawValue:
    if not converter.payload_codec and payload.metadata.get("encoding") == b"json/plain":
        return RawValue(payload)  # it is no reference to a blob, so decoding would only copy it
    return cast(RawValue, (await converter.decode([payload], [RawValue]))[0])


def local_type(marker: MarkerRecordedEventAttributes) -> str:
    """The activity type of a local activity's marker."""
    return str(json.loads(marker.details["data"].payloads[0].data).get("activity_type"))


def _time(event: HistoryEvent) -> float:
    return event.event_time.seconds + event.event_time.nanos / 1e9


class Reader:
    """Give it the events of one workflow, in order."""

    def __init__(self, id: str, converter: DataConverter) -> None:
        self._id = id
        self._converter = converter
        self._calls: dict[int, CallStarted] = {}
        self._cancelled: Result[Any] | None = None

    async def read(self, event: HistoryEvent) -> list[Record]:
        field = event.WhichOneof("attributes") or ""
        about: Any = getattr(event, field, None)
        match event.event_type:
            case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED:
                return [await self._started(about)]
            case EventType.EVENT_TYPE_MARKER_RECORDED if "result" in about.details:
                if (made := local_type(about)).startswith("stretto."):
                    raw = await self._raw(about.details["result"].payloads[0])
                    if made == PLAN_ACTIVITY:
                        return [Planned(unpack(RunRequest, raw))]
                    return self._local(unpack(LocalCall, raw), _time(event))
            case EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED:
                return await self._scheduled(event, about)
            case EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED:
                if call := self._calls.pop(about.scheduled_event_id, None):
                    outcome = unpack(Outcome, await self._raw(about.result.payloads[0]))
                    return [CallEnded(call.kind, call.note, outcome, _time(event))]
            case (
                EventType.EVENT_TYPE_ACTIVITY_TASK_FAILED
                | EventType.EVENT_TYPE_ACTIVITY_TASK_TIMED_OUT
                | EventType.EVENT_TYPE_ACTIVITY_TASK_CANCELED
            ):
                if call := self._calls.pop(about.scheduled_event_id, None):
                    outcome = await self._call_failure(getattr(about, "failure", None))
                    return [CallEnded(call.kind, call.note, outcome, _time(event))]
            case EventType.EVENT_TYPE_WORKFLOW_PROPERTIES_MODIFIED:
                if EVENT_LOG in about.upserted_memo.fields:
                    raw = await self._raw(about.upserted_memo.fields[EVENT_LOG])
                    return self._shown(_marks.validate_json(content(raw)))
            case EventType.EVENT_TYPE_START_CHILD_WORKFLOW_EXECUTION_INITIATED:
                if is_our_child(about.workflow_id):
                    return [ChildStarted(about.workflow_id, None)]
            case EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED:
                if is_our_child((child := about.workflow_execution).workflow_id):
                    return [ChildStarted(child.workflow_id, child.run_id)]
            case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED:
                if about.signal_name in (*ANSWER_FIELDS, MESSAGE) and about.input.payloads:
                    return await self._answer(about.signal_name, about.input.payloads)
            case EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED if about.base_run_id:
                return [Reset(self._id, about.base_run_id)]
            case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED:
                raw = await self._raw(about.result.payloads[0])
                result = unpack(Result, raw)
                closing = raw.payload.metadata.get(CLOSING, b"{}")  # none for a plain client
                return self._closed(result, Closing.model_validate_json(closing))
            case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW:
                return [Continued(about.new_execution_run_id)]
            case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_FAILED:
                return await self._run_failure(about.failure)
            case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CANCELED:
                return [
                    Closed(self._cancelled or self._stopped("cancelled", "it was asked to stop."))
                ]
            case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_TERMINATED:
                return [Closed(self._stopped("cancelled", f"it was terminated: {about.reason}"))]
            case EventType.EVENT_TYPE_WORKFLOW_EXECUTION_TIMED_OUT:
                return [Closed(self._stopped("timeout", "its workflow's own timeout ran out."))]
        return []

    async def _raw(self, payload: Payload) -> RawValue:
        return await decoded(self._converter, payload)

    async def _answer(self, signal: str, arguments: Sequence[Payload]) -> list[Record]:
        try:
            given, *_ = await self._converter.decode(arguments)
        except StepError:
            raise
        except Exception:  # the workflow drops such a signal too
            return []
        if not can_be_stored(given):
            return []
        said = read_message(given) if signal == MESSAGE else read_answer(signal, given)
        return [said] if said else []

    async def _started(self, about: Any) -> Started:
        given = about.input.payloads
        raw = await self._raw(given[0]) if given else None
        encoding = raw and raw.payload.metadata.get("encoding", b"").decode(errors="replace")
        if encoding and not encoding.startswith(("json/", "binary/null", "binary/plain")):
            raise DefinitionError(
                f"this run's input is encoded as {encoding[:50]!r}. To read it, give a Temporal "
                "client that has its payload codec to connect(temporal=)."
            )
        argument = content(raw) if raw else b""
        request = RunRequest.read(about.workflow_type.name, argument).under(self._id)
        lineage = request.lineage or about.original_execution_run_id
        return Started(request, lineage, about.task_queue.name, about.original_execution_run_id)

    async def _scheduled(self, event: HistoryEvent, about: Any) -> list[Record]:
        prefix, _, kind = about.activity_type.name.partition(".")
        if prefix != "stretto":  # a flow may run activities of the user's own
            return []
        note = unpack(CallNote, await self._raw(about.input.payloads[1]))
        call = CallStarted(kind, note, _time(event), about.input.payloads[0])
        self._calls[event.event_id] = call
        return [*self._shown(note.marks), call]

    def _local(self, call: LocalCall, at: float) -> list[Record]:
        if not (call.note and call.outcome):
            return []
        request = payload_of(to_json(call.request)).payload
        started = CallStarted("function", call.note, at, request)
        return [
            *self._shown(call.note.marks),
            started,
            CallEnded("function", call.note, call.outcome, at),
        ]

    def _shown(self, entries: list[LogEntry]) -> list[Record]:
        for entry in entries:
            if entry.type == "run_cancelled":
                self._cancelled = Result.model_validate(entry.data)
        return [entry for entry in entries if entry.type != "run_cancelled"]

    async def _details(self, failure: Failure) -> list[RawValue]:
        return [await self._raw(each) for each in failure.application_failure_info.details.payloads]

    async def _call_failure(self, failure: Failure | None) -> Outcome:
        if failure is None:
            return Outcome(error=ErrorInfo(kind="cancelled", message="it was asked to stop."))
        for detail in await self._details(failure):
            return unpack(Outcome, detail)
        return Outcome(error=ErrorInfo(kind="error", message=await self._said(failure)))

    async def _run_failure(self, failure: Failure) -> list[Record]:
        try:
            result, closing = await self._details(failure)
            return self._closed(unpack(Result, result), unpack(Closing, closing))
        except ValueError, ValidationError:  # Temporal itself failed it, as for non-determinism
            said = await self._said(failure)
            return [Closed(self._stopped("error", _ASTRAY if "[TMPRL1100]" in said else said))]

    async def _said(self, failure: Failure) -> str:
        if not failure.HasField("encoded_attributes"):
            return failure.message
        return str(json.loads(content(await self._raw(failure.encoded_attributes)))["message"])

    def _closed(self, result: Result[Any], closing: Closing) -> list[Record]:
        return [*closing.marks, Closed(result, closing.transcript)]

    def _stopped(self, kind: ErrorKind, message: str) -> Result[Any]:
        error = ErrorInfo(kind=kind, message=message)
        return Result(
            id=self._id, status="cancelled" if kind == "cancelled" else "failed", error=error
        )
