"""Where the histories of a run come from."""

import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode

from stretto.activities.storage.blobs import receipt_key
from stretto.client.history.records import Closed, Continued, Reader, Record, Started
from stretto.core.data.errors import RunNotFound
from stretto.core.wire.outages import Outage

TAKEN_OVER = "a resume took over"
TENTATIVE = (
    EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED,
    EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED,
)
"""A live reader may be shown such an event that the server then drops, giving its id to another."""


class Histories(Protocol):
    """A server, or an exported file."""

    @property
    def converter(self) -> DataConverter: ...

    def events(self, id: str, run_id: str | None, *, page: int = 0) -> AsyncIterator[HistoryEvent]:
        """As far as they go now, fetched about `page` at a time. Raises `RunNotFound`."""

    async def stop(self, id: str, run_id: str | None) -> None:
        """End this workflow if it is still open, because a resume takes over from it."""


class LiveHistories:
    def __init__(self, temporal: Client) -> None:
        self._temporal = temporal

    @property
    def converter(self) -> DataConverter:
        return self._temporal.data_converter

    async def events(
        self, id: str, run_id: str | None, *, page: int = 0, follow: bool = False
    ) -> AsyncIterator[HistoryEvent]:
        """With `follow` it goes on to the workflow's close, and waits out a server's outage."""
        handle = self._temporal.get_workflow_handle(id, run_id=run_id)
        seen, outage = 0, Outage()
        while True:
            try:
                with known(id):
                    async for event in handle.fetch_history_events(
                        page_size=page, wait_new_event=follow
                    ):
                        if event.event_id > seen:
                            outage.end()
                            seen = seen if event.event_type in TENTATIVE else event.event_id
                            yield event
                return
            except RPCError as error:
                if not follow:
                    raise
                await outage.wait(error)

    async def followed(self, id: str, run_id: str | None) -> AsyncGenerator[Record]:
        """A workflow's records as they come, up to its close."""
        async for record in _through(partial(self.events, follow=True), self.converter, id, run_id):
            yield record

    async def stop(self, id: str, run_id: str | None) -> None:
        with contextlib.suppress(RunNotFound), known(id):
            handle = self._temporal.get_workflow_handle(id, run_id=run_id)
            await handle.terminate(reason=TAKEN_OVER)

    async def describe(self, id: str, run_id: str | None = None) -> WorkflowExecutionDescription:
        """Of the history that this run has now."""
        run = await self.describe_history(id, run_id)
        continued = run.status == WorkflowExecutionStatus.CONTINUED_AS_NEW
        return await self.describe_history(id, None) if continued else run

    async def describe_history(self, id: str, run_id: str | None) -> WorkflowExecutionDescription:
        with known(id):
            return await self._temporal.get_workflow_handle(id, run_id=run_id).describe()

    async def first_history(
        self, run: WorkflowExecutionDescription
    ) -> WorkflowExecutionDescription:
        """Of a run that may have gone on in fresh ones, unless that is past the retention."""
        if (first := run.raw_info.first_run_id) not in ("", run.run_id):
            with contextlib.suppress(RunNotFound):
                if (await start_of(self, run.id, run.run_id)).request.continued:
                    return await self.describe_history(run.id, first)
        return run

    async def runs_up_to(self, latest: WorkflowExecutionDescription) -> list[str]:
        """Every run under its id that the server's index has so far, oldest first, and itself."""
        return [
            *(run for run in await self.run_ids(latest.id) if run != latest.run_id),
            latest.run_id,
        ]

    async def roots_from(self, start: str) -> AsyncIterator[str]:
        """The ids that begin so, of the runs that the server's index has so far."""
        ids = narrowed_to("WorkflowId", f"{start}'")  # a quote leaves the rest open
        async for run in self._temporal.list_workflows(f"{ids} AND ParentWorkflowId IS NULL"):
            if run.id.startswith(start):
                yield run.id

    async def run_ids(self, id: str) -> list[str]:
        """Every run under this id that the server's index has so far, oldest first."""
        runs = [run async for run in self._temporal.list_workflows(narrowed_to("WorkflowId", id))]
        return [run.run_id for run in sorted(runs, key=lambda run: run.start_time) if run.id == id]


def narrowed_to(field: str, text: str) -> str:
    """A visibility query's condition that `text` meets. Others may too, so compare the results.

    The server finds nothing for a string with escapes in it, so quotes never go into one.
    """
    plain = re.split(r"""['"\\\x00-\x1f]""", text, maxsplit=1)[0]
    if plain == text:
        return f"{field} = '{text}'"
    return f"{field} STARTS_WITH '{plain}'" if plain else f"{field} != ''"


def records(source: Histories, id: str, run_id: str | None) -> AsyncIterator[Record]:
    """From this history on, through any fresh ones that its run has gone on in."""
    return _through(source.events, source.converter, id, run_id)


async def _through(
    events: Callable[[str, str | None], AsyncIterator[HistoryEvent]],
    converter: DataConverter,
    id: str,
    run_id: str | None,
) -> AsyncIterator[Record]:
    histories = [run_id]
    for number, each in enumerate(histories):
        reader = Reader(id, converter)
        async for event in events(id, each):
            for record in await reader.read(event):
                if isinstance(record, Continued):
                    histories.append(record.run_id)
                if not (number and isinstance(record, Started)):
                    yield record


async def start_of(source: Histories, id: str, run_id: str | None) -> Started:
    async for record in _through(partial(source.events, page=1), source.converter, id, run_id):
        if isinstance(record, Started):
            return record
    raise _not_found(id)


async def end_of(source: Histories, id: str, run_id: str | None) -> Closed | None:
    last = None
    async for record in records(source, id, run_id):
        last = record
    return last if isinstance(last, Closed) else None


def final_key(lineage: str, run_id: str) -> str:
    """Of the note that a run has given its result, whether or not its history says so."""
    return receipt_key(lineage, f"result of {run_id}")


@contextmanager
def known(id: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise _not_found(id) from None
        raise


def _not_found(id: str) -> RunNotFound:
    return RunNotFound(f'there is no run "{id}". `stretto runs` lists those there are.')
