"""Reads what earlier runs finished into the journal that a resumed run starts from."""

from stretto.activities.storage.blobs import Blobs
from stretto.client.history.family import walk
from stretto.client.history.histories import Histories
from stretto.client.history.records import CallEnded, Record, Started
from stretto.core.data.plain import digest
from stretto.core.data.usage import NOTHING, Spend
from stretto.core.wire.calls import FREE_KINDS, Answer, LogEntry
from stretto.core.wire.runs import Journal, RunRequest


async def write_journal(source: Histories, blobs: Blobs, id: str, run_ids: list[str]) -> str:
    """The journal's blob. Whatever of these runs is still open is stopped first.

    Each run starts from the journal of those before it, so the latest one knows them all.
    """
    blob, drafts = None, list[_Draft]()
    for run_id in run_ids:
        async for record in walk(source, id, run_id, stop=True):
            if isinstance(record, Started):
                start = record.request.journal or (None if drafts else blob)
                drafts.append(_Draft(record.request, start and await blobs.get(start)))
            elif record:
                drafts[-1].take_in(record)
            else:
                draft = drafts.pop()
                blob = await blobs.put(draft.encoded())
                if drafts and draft.request.parent:
                    drafts[-1].journal.children[draft.request.parent.key] = blob
                if drafts:
                    for budget, spend in draft.spent.items():
                        drafts[-1].charge([budget], spend)
    assert blob
    return blob


class _Draft:
    def __init__(self, request: RunRequest, earlier: bytes | str | None) -> None:
        self.request = request
        self.spent: dict[str, Spend] = {}
        """In this run: by each step's budget, and under the empty name in all."""
        self.journal = Journal.model_validate_json(earlier) if earlier else Journal(version=1)
        if request.old_keys and self.journal.context not in (None, digest(request.values)):
            self.journal.answers.clear()

    def charge(self, budgets: list[str], spend: Spend) -> None:
        for budget in budgets:
            self.spent[budget] = self.spent.get(budget, NOTHING) + spend
            if budget:
                self.journal.charged[budget] = self.journal.charged.get(budget, NOTHING) + spend

    def encoded(self) -> bytes:
        spent = self.journal.spent + self.spent.get("", NOTHING)
        context = digest(self.request.values) if self.journal.answers else None
        journal = self.journal.model_copy(update={"spent": spent, "context": context})
        return journal.model_dump_json(exclude_defaults=True).encode()

    def take_in(self, record: Record) -> None:
        journal = self.journal
        match record:
            case CallEnded(kind, note, outcome) if kind not in FREE_KINDS:
                self.charge(["", *note.budgets], outcome.spend)
                if outcome.error is None:
                    journal.calls[note.key] = outcome
                elif outcome.spend != NOTHING:
                    journal.wasted[note.key] = journal.wasted.get(note.key, NOTHING) + outcome.spend
            case LogEntry(type="decision", data=decision):
                journal.decisions[decision["key"]] = decision["value"]
            case Answer():
                journal.answers.setdefault(record.id, record)
            case LogEntry(type="approval_resolved", data=answer):
                # A denial that a run has acted on is spent: a resume asks again.
                journal.answers.pop(answer["id"], None)
                if answer["approved"]:
                    journal.answers[answer["id"]] = Answer.model_validate(answer)
