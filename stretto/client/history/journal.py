"""Reads what earlier runs finished into the journal that a resumed run starts from."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client

from stretto.activities.runtime.trails import read_trail
from stretto.activities.storage.blobs import Blobs, receipt_key
from stretto.client.history.family import walk
from stretto.client.history.histories import Histories, LiveHistories, final_key
from stretto.client.history.records import (
    CallEnded,
    CallStarted,
    Closed,
    Continued,
    Record,
    Started,
    is_our_child,
    local_type,
)
from stretto.core.data.plain import Json, blob_id, digest
from stretto.core.data.results import Result
from stretto.core.data.usage import NOTHING, Spend
from stretto.core.wire.calls import FREE_KINDS, Answer, CallNote, LogEntry, Outcome, UserMessage
from stretto.core.wire.reuse import Place
from stretto.core.wire.runs import FORMAT, Carry, Journal
from stretto.workflows.runtime.resume.effects import standing

_BY_KEY = ("calls", "acted", "wasted", "decisions", "answers", "children", "charged", "carried")


async def write_journal(
    source: Histories,
    blobs: Blobs,
    id: str,
    run_ids: list[str],
    drafts: dict[str, bytes] | None,
    *,
    carry: Carry | None = None,
) -> str:
    """The journal's blob. Whatever of these runs is still open is stopped first.

    With `drafts`, nothing is stopped or stored, and the blobs go there. With `carry`, the run
    goes on itself, in a fresh history.
    Each run starts from the journal of those before it, so the latest one knows them all.
    """
    blob, content = "", b""
    open: list[_Draft] = []
    for run_id in run_ids:
        async for record in walk(source, id, run_id, stop=drafts is None and not carry):
            if isinstance(record, Started):
                start = record.request.journal
                earlier = await blobs.get(start) if start else b"" if open else content
                goes_on = bool(carry and not open)
                journal = _parsed(earlier) if goes_on else await whole(blobs, earlier)
                open.append(_Draft(record, journal, goes_on))
            elif record:
                open[-1].take_in(record)
            else:
                draft = open.pop()
                await draft.read_receipts(blobs)
                if draft.unseen and await blobs.noted(final_key(draft.lineage, run_id)):
                    draft.taken |= draft.unseen  # they came after its result
                if carry and not open:
                    draft.journal = await _slimmed(blobs, draft.journal, carry)
                content = draft.encoded()
                blob = await blobs.put(content) if drafts is None else blob_id(content)
                if drafts is not None:
                    drafts[blob] = content
                if open:
                    open[-1].take_child(draft, blob)
    return blob


async def whole(blobs: Blobs, content: bytes) -> Journal:
    """A stored journal, with all that was left out of it."""
    parts = [journal := _parsed(content)]
    while blob := parts[-1].prior:
        parts.append(_parsed(await blobs.get(blob)))
    tables = {
        name: {key: each for part in reversed(parts) for key, each in getattr(part, name).items()}
        for name in _BY_KEY
    }
    return journal.model_copy(update={**tables, "prior": None})


def _parsed(content: bytes) -> Journal:
    return Journal.model_validate_json(content) if content else Journal(version=FORMAT)


async def _slimmed(blobs: Blobs, journal: Journal, carry: Carry) -> Journal:
    """What lies behind agents' checkpoints goes into a blob of its own, which no worker loads."""
    behind, tables = set(carry.behind), dict[str, Any]()
    for name in _BY_KEY:
        table = getattr(journal, name)
        tables[name] = {k: table.pop(k) for k in list(table) if k.partition("/")[0] in behind}
    journal.carried.update(carry.checkpoints)
    if not behind:
        return journal
    left = Journal(version=FORMAT, prior=journal.prior, **tables | {"carried": {}})
    blob = await blobs.put(left.model_dump_json(exclude_defaults=True).encode())
    return journal.model_copy(update={"prior": blob})


async def carry_over(temporal: Client, blobs: Blobs, id: str, carry: Carry) -> Json:
    """An open workflow's journal, and how many events it covers at least.

    None if a flow has used Temporal itself, since a fresh history would repeat that.
    """
    source, events = LiveHistories(temporal), 0
    async for event in source.events(id, carry.run_id):
        if _is_foreign(event):
            return None
        events += 1
    journal = await write_journal(source, blobs, id, [carry.run_id], None, carry=carry)
    return {"journal": journal, "events": events}


def _is_foreign(event: HistoryEvent) -> bool:
    field = event.WhichOneof("attributes") or ""
    about = getattr(event, field)
    match field.removesuffix("_event_attributes"):
        case "activity_task_scheduled":
            return not about.activity_type.name.startswith("stretto.")
        case "marker_recorded" if "data" in about.details:
            return not local_type(about).startswith("stretto.")
        case "start_child_workflow_execution_initiated":
            return not is_our_child(about.workflow_id)
        case "signal_external_workflow_execution_initiated":
            return not about.signal_name.startswith(("stretto.", "cancel_race", "message"))
        case "workflow_execution_update_accepted":
            return not about.accepted_request.input.name.startswith("stretto.")
    return field.startswith("nexus_")


class _Draft:
    def __init__(self, start: Started, journal: Journal, carry: bool) -> None:
        self.result: Result[Any] | None = None
        self._carry, self._batched = carry, journal.batched
        self.request = request = start.request
        self.lineage, self._histories = start.lineage, [start.history]
        self._asked: set[tuple[str, int]] = set()
        self.spent: dict[str, Spend] = {}
        """In this run: by each step's budget, and under the empty name in all."""
        self.journal = journal
        self._unanswered: dict[str, CallStarted] = {}
        if request.old_keys and self.journal.context not in (None, digest(request.values)):
            self.journal.answers.clear()
            self.journal.offers.clear()
        self._settled: set[str] = set()
        self.taken: set[int] = set()
        """The messages that need no keeping."""
        self.unseen: set[int] = set()
        """Those that the run has said nothing about."""
        self._first = 0 if request.journal else len(self.journal.messages)
        """A plain client's run counts its messages from nought, whatever came before it."""

    def charge(self, budgets: list[str], spend: Spend) -> None:
        for budget in budgets:
            self.spent[budget] = self.spent.get(budget, NOTHING) + spend
            if budget:
                self.journal.charged[budget] = self.journal.charged.get(budget, NOTHING) + spend

    def encoded(self) -> bytes:
        spent = self.journal.spent + self.spent.get("", NOTHING)
        context = (
            digest(self.request.values) if self.journal.answers or self.journal.offers else None
        )
        fields = {"version": FORMAT, "spent": spent, "context": context, "batched": self._batched}
        fields |= {} if self._carry else {"carried": {}}
        fields["offers"] = [each for each in self.journal.offers if each.id not in self._settled]
        fields["messages"] = [
            None if n - self._first in self.taken else m
            for n, m in enumerate(self.journal.messages)
        ]
        return (
            self.journal.model_copy(update=fields).model_dump_json(exclude_defaults=True).encode()
        )

    def take_in(self, record: Record) -> None:
        journal = self.journal
        match record:
            case CallStarted(kind, note) if kind not in FREE_KINDS:
                self._unanswered[note.key] = record
                self._asked.add((note.key, note.attempt))
            case CallStarted("batch"):
                self._batched = True
            case Continued(run_id):
                self._histories.append(run_id)
            case CallEnded(kind, note, outcome) if kind not in FREE_KINDS:
                self._ended(note, outcome, kind == "model" or kind == "function")
                if outcome.error is None or outcome.origin not in (None, "aborted"):
                    del self._unanswered[note.key]
                elif outcome.spend == NOTHING:  # its head start may have cost something
                    self._asked.discard((note.key, note.attempt))
            case LogEntry(type="decision", data=decision):
                journal.decisions[decision["key"]] = decision["value"]
                journal.carried.setdefault(decision["key"])
            case LogEntry(type="carry", data=data):
                journal.carried[data["key"]] = data["value"]
            case Closed(result):
                self.result = result
            case LogEntry(type="restored", data=data) if data["version"] in journal.earlier:
                self._answered(data["key"], journal.earlier.pop(data["version"]), True)
            case Answer() if not self.request.parent:
                journal.offers.append(record)
            case LogEntry(type="answer_refused", data=refusal):
                with suppress(ValueError):
                    journal.offers.remove(Answer(**refusal["answer"]))
            case UserMessage() if not self.request.parent:
                self.unseen.add(len(journal.messages) - self._first)
                journal.messages.append(record.model_copy(update={"number": len(journal.messages)}))
            case LogEntry(type="message_taken" | "message_received", data=data):
                self.unseen.discard(data["number"])
                if not data.get("accepted"):
                    self.taken.add(data["number"])
            case LogEntry(type="approval_resolved", data=answer):
                # A denial that a run has acted on is spent: a resume asks again.
                journal.answers.pop(answer["id"], None)
                self._settled.add(answer["id"])
                if answer["approved"]:
                    journal.answers[answer["id"]] = Answer.model_validate(answer)

    async def read_receipts(self, blobs: Blobs) -> None:
        """A call may have finished after it was cancelled, or on a worker that then died.

        One that had a head start may be missing from history altogether.
        """
        for history in self._histories:
            for kind, note in await read_trail(blobs, self.lineage, history):
                if (note.key, note.attempt) not in self._asked:
                    self._unanswered.setdefault(note.key, CallStarted(kind, note))
        for call in self._unanswered.values():
            note, known = call.note, self.journal.calls.get(call.note.key)
            with suppress(ValidationError):
                receipt = await blobs.noted(receipt_key(note.lineage, note.key))
                outcome = Outcome.model_validate_json(receipt)
                new = outcome.error is None and not (known and known.depends == outcome.depends)
                own = any(outcome.is_of(run_id, note.attempt) for run_id in self._histories)
                if new or (own and (note.key, note.attempt) not in self._asked):
                    self._ended(note, outcome, True)
                if outcome.depends:
                    self._started(note, outcome.effect)
                    continue
            self._started(note, call.kind in ("function", "mcp") and not note.needs.read_only)

    def take_child(self, child: _Draft, blob: str) -> None:
        journal, parent = self.journal, child.request.parent
        for budget, spend in child.spent.items():
            self.charge([budget], spend)
        if parent is None:  # a run of its own, which a flow started
            return
        journal.children[parent.key] = blob
        self._batched |= child._batched
        if self._carry and child.result and child.result.status != "cancelled":
            spent = child.journal.spent + child.spent.get("", NOTHING)
            journal.carried[parent.key] = {"result": child.result, "spent": spent}
        self.taken |= child.taken
        around = parent.ambient.place
        if around.within.keys() & child.journal.acted.keys():
            self._acted(around)
        if not around.actor and child.journal.effects and self.request.value.form != "batch":
            journal.effects[parent.key] = [each.place for each in standing(child.journal)]

    def _ended(self, note: CallNote, outcome: Outcome, keep_replaced: bool) -> None:
        journal = self.journal
        self.charge(["", *note.budgets], outcome.spend)
        self._started(note, outcome.effect)
        if outcome.error is None:
            self._answered(note.key, outcome, keep_replaced)
            journal.carried[note.key] = None
            if outcome.effect and note.place and not note.place.actor:
                journal.effects[note.key] = [_bare(note.place)]
        elif outcome.spend != NOTHING:
            journal.wasted[note.key] = journal.wasted.get(note.key, NOTHING) + outcome.spend

    def _answered(self, key: str, outcome: Outcome, keep_replaced: bool) -> None:
        replaced = self.journal.calls.pop(key, None)
        if replaced and keep_replaced and not replaced.effect:
            self.journal.earlier[digest(key, replaced.depends)] = replaced
        self.journal.calls[key] = outcome

    def _started(self, note: CallNote, effect: bool) -> None:
        if effect and note.place:
            self.journal.acted[note.key] = 1
            self._acted(note.place)

    def _acted(self, place: Place) -> None:
        acted = self.journal.acted
        acted.update({key: max(n, acted.get(key, 0)) for key, n in place.within.items()})
        if place.actor:
            self.journal.effects[place.actor] = [_bare(place)]


def _bare(place: Place) -> Place:
    return place.model_copy(update={"within": {}})
