"""A conversation's head: a note in the blob store with its last ended turn and its transcript.

Turn n is the run `<name>/<n>`, so Temporal settles the order. A head only sums up what histories
say, so one that a crash or a slow writer has left behind is brought up to date by its next reader.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import count
from typing import Any

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError

from stretto.activities.storage.blobs import Blobs
from stretto.client.history.histories import TAKEN_OVER, LiveHistories, end_of, start_of
from stretto.client.history.turns import transcript_after
from stretto.core.data.errors import DefinitionError, RunNotFound
from stretto.core.data.plain import Data, Json, digest
from stretto.core.data.results import Result
from stretto.core.wire.runs import OWNER, PROJECT, TURN_ENDED, TurnReport

HEADS = "conversations"
Seen = dict[int, WorkflowExecutionDescription | None]
"""Turns as Temporal has just described them, to save asking again."""


class Head(Data):
    turn: int = 0
    run_id: str = ""
    transcript: str | None = None
    owner: Json = None
    task_queue: str = ""


class Turns:
    """Those of one conversation."""

    def __init__(self, temporal: Client, blobs: Blobs, name: str) -> None:
        self.name, self.key = name, f"{HEADS}/{digest(temporal.namespace, name)}"
        self._temporal, self._blobs, self._source = temporal, blobs, LiveHistories(temporal)

    async def turn(self, number: int) -> WorkflowExecutionDescription | None:
        with suppress(RunNotFound):
            return await self._source.describe(f"{self.name}/{number}")
        return None

    async def since(
        self, number: int, seen: Seen | None = None
    ) -> AsyncIterator[WorkflowExecutionDescription]:
        """From that turn, which may be gone, to the latest."""
        for each in count(max(number, 1)):
            if run := seen[each] if seen and each in seen else await self.turn(each):
                yield run
            elif each > number:
                return

    async def advance(
        self, before: int = 0, *, wake: bool = False, seen: Seen | None = None
    ) -> tuple[Head, int]:
        """The head, once it has all that has ended, and the first turn that hasn't.

        A turn below `before` that isn't there is gone, and not still to come.
        """
        head = await self._stored() or await self._from_runs()
        seen, first = {} if seen is None else seen, max(head.turn, 1)
        seen[first], seen[first + 1] = await asyncio.gather(self.turn(first), self.turn(first + 1))
        for number in count(first):
            run = seen[number] if number in seen else await self.turn(number)
            if number == head.turn and (run is None or run.run_id == head.run_id):
                continue
            if await self.is_open(run) if run else number >= before:
                break
            if run:
                head, wake = await self._end(head, number, run, None), True
        if wake and run:
            with suppress(RPCError):  # it has closed since, or else it will look by itself
                await self._temporal.get_workflow_handle(run.id).signal(TURN_ENDED)
        return head, number

    async def is_open(self, run: WorkflowExecutionDescription) -> bool:
        """A resume stops a run before it starts the next, and the turn goes on between them."""
        if run.status != WorkflowExecutionStatus.TERMINATED:
            return run.close_time is None
        end = await end_of(self._source, run.id, run.run_id)
        return bool(end and end.result.error and end.result.error.message.endswith(TAKEN_OVER))

    async def report(self, number: int, result: Result[Any] | None) -> Json:
        """For the turn itself. Until it has a `result`, it asks what to go on from."""
        if result is None:
            head, first_open = await self.advance(number)
            return {"prior": head.transcript} if first_open >= number else None
        head = await self._stored() or (Head() if number == 1 else await self._from_runs())
        # Not one that was cancelled while it waited, or resumed after the conversation went on.
        if head.turn in (number - 1, number) and (run := await self.turn(number)):
            await self._end(head, number, run, result)
        await self.advance(wake=True)
        return None

    async def _stored(self) -> Head | None:
        note = await self._blobs.noted(self.key)
        return Head.model_validate_json(note) if note else None

    async def _from_runs(self) -> Head:
        """Format 1 kept no head, but each of its turns names the transcript before it."""
        numbers = set()
        with suppress(RPCError):  # not every account may list
            async for id in self._source.roots_from(f"{self.name}/"):
                if (number := id.removeprefix(f"{self.name}/")).isdecimal():
                    numbers.add(int(number))
        for latest in sorted(numbers, reverse=True):
            with suppress(RunNotFound, DefinitionError):
                request = (await start_of(self._source, f"{self.name}/{latest}", None)).request
                if request.conversation and not request.conversation.waits:
                    return Head(turn=latest, transcript=request.conversation.prior)
        return Head()

    async def _end(
        self, head: Head, number: int, run: WorkflowExecutionDescription, result: Result[Any] | None
    ) -> Head:
        done = not result.error if result else run.status == WorkflowExecutionStatus.COMPLETED
        run_ids = [run.run_id] if done else await self._source.runs_up_to(run)
        transcript = await transcript_after(
            self._source, self._blobs, run.id, run_ids, head.transcript, result, completed=done
        )
        folder = await run.memo_value(PROJECT, None)
        head = Head(
            turn=number,
            run_id=run.run_id,
            transcript=transcript,
            owner=await run.memo_value(OWNER, folder and {"folder": folder}),
            task_queue=run.task_queue,
        )
        if number >= (await self._stored() or head).turn:
            await self._blobs.note(self.key, head.model_dump_json().encode())
        return head


async def report_turn(temporal: Client, blobs: Blobs, id: str, report: TurnReport) -> Json:
    name, _, number = id.rpartition("/")
    return await Turns(temporal, blobs, name).report(int(number), report.result)
