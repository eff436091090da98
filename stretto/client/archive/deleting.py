"""Removes runs from the server, and from the blob store whatever only they needed."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowExecutionDescription

from stretto.activities.storage.blobs import receipts_folder
from stretto.client.archive.sweep import Sweep
from stretto.client.connection import Connection
from stretto.client.history.family import family
from stretto.client.history.heads import Turns
from stretto.client.history.histories import LiveHistories, known, start_of
from stretto.client.history.reach import Reach
from stretto.client.listing import is_strettos
from stretto.core.data.errors import DefinitionError, RunNotFound, StepError, UsageError
from stretto.core.data.plain import Data

GRACE = timedelta(minutes=15)
"""A blob is stored before any history names it, so one that was written this lately stays."""
_CONFIRM = 5.0


class Deleted(Data):
    """`spared` blobs were written within the grace, and go with a later prune.

    `unreadable` names the users of the store whose needs are unknown. Then no blob is removed.
    """

    runs: list[str]
    workflows: int
    blobs: int
    spared: int
    unreadable: list[str]
    conversations: list[str] = []
    """Those that keep what was said in a deleted turn."""


async def delete_run(connection: Connection, id: str, grace: timedelta) -> Deleted:
    deletion = _Deletion(connection)
    latest = await deletion.source.describe(id)
    if latest.close_time is None:
        raise UsageError(f'run "{id}" is still running. Cancel it first: stretto cancel {id}')
    if not await is_strettos(connection, latest):
        raise UsageError(f'"{id}" is not a run of Stretto\'s. Use `temporal workflow delete`.')
    if latest.parent_id:
        raise UsageError(f'"{id}" is part of "{latest.root_id}". Delete that.')
    if not await deletion.leaves_its_place(latest):
        raise UsageError(
            f'"{id}" keeps its place until the turns before it end. Cancel those first.'
        )
    await deletion.add(latest)
    return await deletion.carry_out(grace, everything=False)


async def delete_conversation(connection: Connection, name: str, grace: timedelta) -> Deleted:
    deletion, blobs = _Deletion(connection), connection.blobs
    turns = Turns(connection.temporal, blobs, name)
    head, first_open = await turns.advance()
    async for run in turns.since(head.turn):
        if run.close_time is None:
            raise UsageError(
                f'"{run.id}" is still running. Cancel it first: stretto cancel {run.id}'
            )
        first_open = int(run.id.rpartition("/")[2]) + 1
    if first_open == 1:
        raise RunNotFound(
            f'there is no conversation "{name}". `stretto runs` lists turns as NAME/1.'
        )
    for number in range(1, first_open):
        if (turn := await turns.turn(number)) and await deletion.number_of(turn):
            await deletion.add(turn)
    deletion.reach.add(head.model_dump_json().encode())
    return await deletion.carry_out(grace, everything=False, head=turns.key)


async def prune(
    connection: Connection, older_than: timedelta, grace: timedelta, *, dry_run: bool
) -> Deleted:
    if older_than < timedelta(0):
        raise UsageError("an age can't be negative. Give one such as 30 days.")
    deletion = _Deletion(connection)
    before = datetime.now(UTC) - min(older_than, timedelta(days=36_500))
    async for latest in _ended_before(connection, before):
        if await deletion.leaves_its_place(latest):
            await deletion.add(latest)
    return await deletion.carry_out(grace, everything=True, dry_run=dry_run)


class _Deletion:
    def __init__(self, connection: Connection) -> None:
        self.source = LiveHistories(connection.temporal)
        self._connection = connection
        self._runs: dict[str, tuple[str, list[tuple[str, str]]]] = {}
        self._receipts: set[str] = set()
        self._conversations: dict[str, int] = {}
        self.reach = Reach(connection.blobs, self.source.converter)

    async def number_of(self, run: WorkflowExecutionDescription) -> int | None:
        if run.id.rpartition("/")[2].isdecimal():
            with suppress(RunNotFound, DefinitionError, StepError):
                return (await start_of(self.source, run.id, run.run_id)).request.turn(run.id)
        return None

    async def leaves_its_place(self, run: WorkflowExecutionDescription) -> bool:
        """A conversation's turn may go once the head has it."""
        if not (number := await self.number_of(run)):
            return True
        if (name := run.id.rpartition("/")[0]) not in self._conversations:
            turns = Turns(self._connection.temporal, self._connection.blobs, name)
            self._conversations[name] = (await turns.advance())[0].turn
        return number <= self._conversations[name]

    async def add(self, latest: WorkflowExecutionDescription) -> None:
        workflows = []
        async for each in family(self.source, latest.id, await self.source.runs_up_to(latest)):
            workflows.append((each.id, each.run_id))
            await self.reach.add_workflow(each)
            if lineage := await each.lineage(self.source.converter):
                self._receipts.add(receipts_folder(lineage))
        self._runs[latest.id] = latest.run_id, workflows

    async def carry_out(
        self, grace: timedelta, *, everything: bool, dry_run: bool = False, head: str = ""
    ) -> Deleted:
        # Workflows go first: a crash then leaves stray blobs, rather than a run without its own.
        gone: list[tuple[str, str]] = []
        for id, (run_id, workflows) in list(self._runs.items()):
            with suppress(RunNotFound):
                if (await self.source.describe(id)).run_id != run_id:  # it was resumed just now
                    del self._runs[id]
                    continue
            gone += workflows
            if not dry_run:
                latest = id, run_id  # goes last, so that an interrupted delete can be repeated
                for each in [*(w for w in reversed(workflows) if w != latest), latest]:
                    await self._delete(*each)
        if head:
            await self._confirm()  # or a reader would make the head again from its runs
            await self._connection.blobs.patiently(self._connection.blobs.store.remove, head)
        sweep = Sweep(self._connection, set(gone), grace, dry_run=dry_run)
        await sweep.run(self._receipts, None if everything else self.reach)
        if not dry_run:
            await self._confirm()
        return Deleted(
            runs=sorted(self._runs),
            workflows=len(gone),
            blobs=sweep.removed,
            spared=sweep.spared,
            unreadable=sweep.unreadable,
            conversations=sorted(self._conversations),
        )

    async def _delete(self, id: str, run_id: str) -> None:
        temporal = self._connection.temporal
        request = DeleteWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=id, run_id=run_id),
        )
        with suppress(RunNotFound), known(id):
            await temporal.workflow_service.delete_workflow_execution(request, retry=True)

    async def _confirm(self) -> None:
        """Temporal deletes in the background, and a busy cluster may take longer than this."""
        deadline = time.monotonic() + _CONFIRM
        for id, (run_id, _) in self._runs.items():
            with suppress(RunNotFound):
                while time.monotonic() < deadline:
                    await self.source.describe(id, run_id)
                    await asyncio.sleep(0.05)


async def _ended_before(
    connection: Connection, before: datetime
) -> AsyncIterator[WorkflowExecutionDescription]:
    source, seen = LiveHistories(connection.temporal), set()
    query = f"ParentWorkflowId IS NULL AND CloseTime < '{before.isoformat()}'"
    async for run in connection.temporal.list_workflows(query):
        if run.id not in seen:
            seen.add(run.id)
            with suppress(RunNotFound):
                latest = await source.describe(run.id)
                old = latest.close_time and latest.close_time < before
                if old and await is_strettos(connection, latest):
                    yield latest
