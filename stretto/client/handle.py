"""One run, from outside. Nothing here needs a worker."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Callable
from typing import Any, Generic

from temporalio.client import WorkflowExecutionStatus

from stretto.activities.turns.transcripts import everything
from stretto.client import waiting
from stretto.client.approvals import (
    OnApproval,
    answer_each,
    once_settled,
    problem,
    requests_of,
)
from stretto.client.connection import Connection
from stretto.client.events.reading import read_events
from stretto.client.history.histories import LiveHistories, known
from stretto.client.history.progress import progress
from stretto.client.inspecting.calls import Call
from stretto.client.inspecting.contents import fill_in, listing_of
from stretto.client.liveness import has_worker, latest_state
from stretto.client.messages import delivered
from stretto.core.data.errors import RunNotFound, UsageError, suggest
from stretto.core.data.failures import RunFailed
from stretto.core.data.files import File
from stretto.core.data.limits import check_depth, check_size
from stretto.core.data.results import Result, Status
from stretto.core.data.values import to_json
from stretto.core.steps.step import Out, Step
from stretto.core.wire.approvals import ANSWER, ANSWER_FIELDS, APPROVE, DENY, MESSAGE, read_message
from stretto.core.wire.calls import Answer, Approval
from stretto.core.wire.events import Compacted, Event
from stretto.core.wire.payloads import can_be_stored
from stretto.core.wire.runs import WAITING
from stretto.core.wire.turns import Message
from stretto.workflows.runtime.signals import CANCEL_RACE

_STATUS: dict[WorkflowExecutionStatus | None, Status] = {
    WorkflowExecutionStatus.RUNNING: "running",
    WorkflowExecutionStatus.COMPLETED: "completed",
    WorkflowExecutionStatus.CANCELED: "cancelled",
    WorkflowExecutionStatus.TERMINATED: "cancelled",
}


class Handle(Generic[Out]):  # noqa: UP046 (its variance is that of a step)
    def __init__(
        self,
        connection: Connection,
        id: str,
        run_id: str | None = None,
        step: Step[Any, Out] | None = None,
        on_end: Callable[[], object] = lambda: None,
        own: waiting.OwnRun | None = None,
    ) -> None:
        self.id = id
        self.run_id = run_id
        """Temporal's id for this one of the runs under `id`. None means the latest."""
        self.connection = connection
        self._step = step
        self.resumed = False
        """A resume found nothing to run again, and gives the run that had completed."""
        self.taken_over: list[Handle[Any]] = []
        """The earlier turns that starting this one resumed. `on_approval` answers them too."""
        self._on_end, self._own = on_end, own
        self._source = LiveHistories(connection.temporal)
        self._workflow = connection.temporal.get_workflow_handle(id)

    @property
    def url(self) -> str | None:
        """The run's page in the local server's web UI."""
        return self.connection.link(self.id)

    async def result(self, *, on_approval: OnApproval | None = None) -> Result[Out]:
        """Wait for the end. Raises `RunFailed` if the run failed or was cancelled."""
        waits = asyncio.Event()

        async def attend() -> None:
            for turn in self.taken_over:
                await answer_each(self._source, turn.id, turn.run_id, on_approval, turn._offer)
            if on_approval is None:  # following its history is worth it only then
                await waits.wait()
            await answer_each(self._source, self.id, self.run_id, on_approval, self._offer)

        end = asyncio.create_task(
            waiting.closed(self.connection, self.id, self.run_id, waits, self._own)
        )
        answering = asyncio.create_task(attend())
        try:
            await asyncio.wait([end, answering], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
            result = (await end).result
        finally:
            end.cancel()
            answering.cancel()
        if self.resumed:
            result.stages = [s.model_copy(update={"resumed": not s.skipped}) for s in result.stages]
        if self._step:
            self._step.ended(result)
        if result.error:
            raise RunFailed(result)
        self._on_end()  # after a failure, a resume needs the step
        return self._step.typed(result) if self._step else result

    def events(self, cursor: str | None = None, follow: bool = True) -> AsyncGenerator[Event]:
        """The run's events after `cursor`, each once, in the same order for every reader.

        They end with `RunFinished` or, without `follow`, with what has happened so far.
        """
        return read_events(self.connection, self.id, self.run_id, cursor, follow)

    async def files(self) -> list[File]:
        """Every file that a step has made so far, oldest first. `source` is that step's path."""
        return (await progress(self.connection, self.id, self.run_id)).files

    async def calls(self, *, contents: bool = True) -> list[Call]:
        """Every call so far, made or reused, oldest first. With `contents`, each has its
        `request` and `response`, without secrets.
        """
        listing = await listing_of(self.connection, self.id, self.run_id)
        if contents:
            await fill_in(self.connection, self.id, listing, listing.found.values())
        return [each.call for each in listing.found.values()]

    async def transcript(self, event: Compacted) -> list[Message]:
        """All of the agent's messages up to this summary, each with its `role` and `text`."""
        return await everything(self.connection.blobs, event.transcript)

    async def status(self) -> Status:
        return await status_of(await latest_state(self.connection, self.id, self.run_id))

    async def cancel(self) -> None:
        """Ask the run to stop. What it has finished is kept for a resume."""
        run = await self._source.describe(self.id)
        if run.status != WorkflowExecutionStatus.RUNNING:
            return
        try:
            with known(self.id):
                await self._workflow.cancel()
            await latest_state(self.connection, self.id)
        except RunNotFound:
            pass  # it ended meanwhile

    async def cancel_race(self, race: str | None = None, candidate: str | None = None) -> None:
        """Stop the named race, or one of its candidates. Without a name: every race."""
        await self._signal(CANCEL_RACE, {"race": race, "candidate": candidate})

    async def approvals(self) -> list[Approval]:
        """The approvals and questions that wait, however deep in the run they were asked."""
        await latest_state(self.connection, self.id, self.run_id)
        return list((await requests_of(self._source, self.id, self.run_id)).open.values())

    async def approve(
        self, request: str | Approval, *, always: bool = False, input: Any = None
    ) -> None:
        """With `always`, this run's later requests for the same step are approved too.

        `input`, in the form of the request's own, replaces that. An agent is told of the edit.
        """
        await self._answer(request, approved=True, always=always, value=to_json(input))

    async def deny(self, request: str | Approval, reason: str = "") -> None:
        """An agent that asked is told so, and the reason. It also declines a question."""
        await self._answer(request, approved=False, reason=reason)

    async def answer(self, question: str | Approval, value: Any) -> None:
        """Raises `UsageError` for a value that doesn't fit, and the question stays open."""
        await self._answer(question, approved=True, kind="question", value=to_json(value))

    async def send(self, text: str, *, to: str | None = None) -> bool:
        """Tell the agents at work something, or only the one whose name or path is `to`.

        True if one has it now, and False if it is kept for the next. Raises if none can come.
        """
        fields = {"text": text, "to": to, "id": uuid.uuid4().hex}
        if (message := read_message(fields)) is None:
            raise UsageError("a message is text, and not empty.")
        run_id, patience = await self._latest()
        await self._signal(MESSAGE, fields)
        return await delivered(self.connection, self.id, run_id, message, patience)

    async def _answer(self, request: str | Approval, **fields: Any) -> None:
        id = request if isinstance(request, str) else request.id
        answer, fault = Answer(id=id, **fields), None
        await latest_state(self.connection, self.id, self.run_id)
        requests = await requests_of(self._source, self.id, self.run_id)
        if id in requests.open and not (fault := problem(requests.open[id], answer)):
            patience = (await self._latest())[1] if answer.has_value else 0
            await self._send(answer)
            requests = await once_settled(self._source, self.id, self.run_id, answer, patience)
            fault = next((why for each, why in requests.refused if each == answer), None)
        if fault:
            raise UsageError(f'request "{id}" stays open: {fault}')
        if (first := requests.first(id)) is None or first.timed_out:
            hint = suggest(id, requests.open)
            raise UsageError(f'run "{self.id}" has no open approval or question "{id}".{hint}')
        if (first.approved, first.value) != (answer.approved, answer.value):
            was = "answered" if first.has_value else "approved" if first.approved else "denied"
            raise UsageError(f'request "{id}" was already {was}, and the first answer stands.')

    async def _offer(self, answer: Answer) -> None:
        """A callback's answer. Somebody may have been quicker, but a wrong one is an error."""
        try:
            await (
                self._answer(answer.id, **answer.model_dump(exclude={"id"}))
                if answer.has_value
                else self._send(answer)
            )
        except UsageError:
            if answer.id in (await requests_of(self._source, self.id, self.run_id)).open:
                raise

    async def _latest(self) -> tuple[str, float]:
        """The run that a signal goes to, and how long to wait for its own word on that."""
        run = await latest_state(self.connection, self.id)
        return run.run_id, 30 if await has_worker(self.connection, run) else 0.5

    async def _send(self, answer: Answer) -> None:
        signal = ANSWER if answer.kind == "question" else APPROVE if answer.approved else DENY
        fields = answer.model_dump(include=ANSWER_FIELDS[signal])
        edit = {"input": answer.value} if signal == APPROVE and answer.has_value else {}
        await self._signal(signal, fields | edit)

    async def _signal(self, name: str, argument: dict[str, Any]) -> None:
        if not can_be_stored(argument):
            raise UsageError(f"the {name} holds text that is not valid Unicode.")
        check_depth(argument)
        check_size(f"the {name}", argument)
        try:
            with known(self.id):
                await self._workflow.signal(name, argument)
        except RunNotFound:
            raise UsageError(
                f'run "{self.id}" is {await self.status()}, so the signal "{name}" has no effect.'
            ) from None


async def status_of(run: Any) -> Status:
    """Of a workflow as Temporal lists or describes it."""
    status = _STATUS.get(run.status, "failed")
    return "waiting" if status == "running" and await run.memo_value(WAITING, 0) else status
