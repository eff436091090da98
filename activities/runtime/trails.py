"""Names the calls that one workflow has started ahead of its history, for a resume to find.

A workflow task may never be committed. The receipts of its calls would then belong to no history.
"""

import asyncio
import contextlib

from pydantic import TypeAdapter, ValidationError
from temporalio import workflow
from temporalio.client import Client

from stretto.activities.storage.blobs import Blobs, receipt_key
from stretto.activities.storage.stores import StoreFailed
from stretto.core.data.plain import digest
from stretto.core.wire.calls import CallKind, CallNote

_calls = TypeAdapter(list[tuple[CallKind, CallNote]])


async def read_trail(blobs: Blobs, lineage: str, history: str) -> list[tuple[CallKind, CallNote]]:
    """`history` is its first run id, before any reset. Most calls have reached it after all."""
    try:
        return _calls.validate_json(await blobs.noted(_key(lineage, history)))
    except ValidationError:  # none, or cut short by a crash
        return []


def _key(lineage: str, history: str) -> str:
    return receipt_key(lineage, digest("trail", history))


class Trail:
    """It lives as long as its workflow is in this worker's cache."""

    def __init__(self, blobs: Blobs, info: workflow.Info, client: Client, slots: int) -> None:
        self.run_id, self.queue, self.client = info.run_id, info.task_queue, client
        self.slots = slots
        """How many calls its worker may have running, for one more to get a head start."""
        self.task = 0
        """Tells the workflow's current task from those before it, which were committed."""
        self._blobs, self._history = blobs, info.original_execution_run_id
        self._calls: dict[str, tuple[int | None, CallKind, CallNote]] = {}
        self._unread, self._unwritten, self._kept, self._lineage = True, False, False, ""
        self._writing = asyncio.Lock()

    def add(self, kind: CallKind, note: CallNote) -> None:
        if not self._unwritten:
            self._calls = {
                k: each for k, each in self._calls.items() if each[0] in (None, self.task)
            }
        self._calls[note.key] = self.task, kind, note.model_copy(update={"marks": []})
        self._unwritten, self._lineage = True, note.lineage

    def keep(self, kind: CallKind, note: CallNote) -> None:
        """For a call that may be missing even from a task that is committed."""
        self._calls[note.key] = None, kind, note
        self._kept = self._unwritten = True

    def may_have_strays(self, lineage: str) -> bool:
        """Blocks. A trail that this object hasn't written is of a task that may have failed."""
        if self._kept or not self._unread or self._blobs.store.remote:
            return self._kept
        with contextlib.suppress(StoreFailed):
            return self._blobs.store.read(_key(lineage, self._history)) is not None
        return False

    async def write(self, *, synced: bool = False) -> None:
        """Calls that were added together share one write. Only a `synced` one raises."""
        async with self._writing:
            if not (self._unwritten or synced):
                return
            with contextlib.suppress(*() if synced else (StoreFailed,)):
                if self._unread:  # those of a task that failed, here or on another worker
                    for kind, note in await read_trail(self._blobs, self._lineage, self._history):
                        self.keep(kind, note)
                self._unread = self._unwritten = False
                calls = [(kind, note) for _, kind, note in self._calls.values()]
                content = _calls.dump_json(calls, exclude_defaults=True)
                key = _key(self._lineage, self._history)
                if synced or not self._blobs.note_now(key, content):
                    await self._blobs.note(key, content)
