"""Reads what earlier runs finished into the journal that a resumed run starts from."""

from stretto.activities.storage.blobs import Blobs
from stretto.client.history.family import walk
from stretto.client.history.histories import Histories
from stretto.client.history.records import CallEnded, Record, Started
from stretto.core.data.usage import NOTHING
from stretto.core.wire.calls import FREE_KINDS, Answer, LogEntry
from stretto.core.wire.runs import Journal, RunRequest


async def write_journal(source: Histories, blobs: Blobs, id: str, run_ids: list[str]) -> str:
    """The journal's blob. Whatever of these runs is still open is stopped first.

    Each run starts from the journal of those before it, so the latest one knows them all.
    """
    blob, drafts = None, []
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
                    drafts[-1].spent += draft.spent
    assert blob
    return blob


class _Draft:
    def __init__(self, request: RunRequest, earlier: bytes | str | None) -> None:
        self.request, self.spent = request, NOTHING
        self.journal = Journal.model_validate_json(earlier) if earlier else Journal(version=1)

    def encoded(self) -> bytes:
        journal = self.journal.model_copy(update={"spent": self.journal.spent + self.spent})
        return journal.model_dump_json(exclude_defaults=True).encode()

    def take_in(self, record: Record) -> None:
        journal = self.journal
        match record:
            case CallEnded(kind, note, outcome) if kind not in FREE_KINDS:
                self.spent += outcome.spend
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
