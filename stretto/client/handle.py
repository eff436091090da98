"""One run, from outside. Nothing here needs a worker."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import Any, Generic

from temporalio.client import WorkflowExecutionStatus

from stretto.client import waiting
from stretto.client.approvals import OnApproval, answer_each, once_settled, open_approvals
from stretto.client.connection import Connection
from stretto.client.events.reading import read_events
from stretto.client.history.histories import LiveHistories, known
from stretto.client.history.progress import progress
from stretto.client.liveness import latest_state
from stretto.core.data.errors import RunNotFound, UsageError, suggest
from stretto.core.data.failures import RunFailed
from stretto.core.data.files import File
from stretto.core.data.results import Result, Status
from stretto.core.steps.step import Out, Step
from stretto.core.wire.approvals import APPROVE, DENY
from stretto.core.wire.calls import Answer, Approval
from stretto.core.wire.events import Event
from stretto.core.wire.runs import WAITING
from stretto.workflows.runtime.signals import CANCEL_RACE

_STATUS: dict[WorkflowExecutionStatus | None, Status] = {
    WorkflowExecutionStatus.RUNNING: "running",
    WorkflowExecutionStatus.COMPLETED: "completed",
    WorkflowExecutionStatus.CANCELED: "cancelled",
    WorkflowExecutionStatus.TERMINATED: "cancelled",
}


class Handle(Generic[Out]):
    def __init__(
        self,
        connection: Connection,
        id: str,
        run_id: str | None = None,
        step: Step[Any, Out] | None = None,
        on_end: Callable[[], object] = lambda: None,
    ) -> None:
        self.id = id
        self.run_id = run_id
        """Temporal's id for this one of the runs under `id`. None means the latest."""
        self.connection = connection
        self._step = step
        self.resumed = False
        """A resume found nothing to run again, and gives the run that had completed."""
        self._on_end = on_end
        self._source = LiveHistories(connection.temporal)
        self._workflow = connection.temporal.get_workflow_handle(id)

    @property
    def url(self) -> str | None:
        """The run's page in the local server's web UI."""
        return self.connection.link(self.id)

    async def result(self, *, on_approval: OnApproval | None = None) -> Result[Out]:
        """Wait for the end. Raises `RunFailed` if the run failed or was cancelled."""
        ending = waiting.closed(self.connection, self.id, self.run_id)
        if on_approval is None:
            result = (await ending).result
        else:
            end = asyncio.create_task(ending)
            answers = answer_each(self._source, self.id, self.run_id, on_approval, self._send)
            answering = asyncio.create_task(answers)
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

    def events(self, cursor: str | None = None, follow: bool = True) -> AsyncGenerator[Event, None]:
        """The run's events after `cursor`, each once, in the same order for every reader.

        They end with `RunFinished` or, without `follow`, with what has happened so far.
        """
        return read_events(self.connection, self.id, self.run_id, cursor, follow)

    async def files(self) -> list[File]:
        """Every file that a step has made so far, oldest first. `source` is that step's path."""
        return (await progress(self.connection, self.id, self.run_id)).files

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
        """The requests that wait for an answer, however deep in the run they were made."""
        await latest_state(self.connection, self.id, self.run_id)
        return list((await open_approvals(self._source, self.id, self.run_id)).values())

    async def approve(self, request: str | Approval, *, always: bool = False) -> None:
        """With `always`, this run's later requests for the same step are approved too."""
        await self._answer(request, approved=True, always=always)

    async def deny(self, request: str | Approval, reason: str = "") -> None:
        """An agent that asked for the tool is told so, and the reason."""
        await self._answer(request, approved=False, reason=reason)

    async def _answer(self, request: str | Approval, **answer: Any) -> None:
        id = request if isinstance(request, str) else request.id
        await latest_state(self.connection, self.id, self.run_id)
        pending = await open_approvals(self._source, self.id, self.run_id)
        if id in pending:
            await self._send(Answer(id=id, **answer))
            pending = await once_settled(self._source, self.id, self.run_id, id)
        if id not in pending.answered:
            raise UsageError(f'run "{self.id}" has no open approval "{id}".{suggest(id, pending)}')
        if pending.answered[id] != answer["approved"]:
            was = "approved" if pending.answered[id] else "denied"
            raise UsageError(f'approval "{id}" was already {was}, and the first answer stands.')

    async def _send(self, answer: Answer) -> None:
        fields = answer.model_dump(exclude={"approved"})
        await self._signal(APPROVE if answer.approved else DENY, fields)

    async def _signal(self, name: str, argument: dict[str, Any]) -> None:
        try:
            with known(self.id):
                await self._workflow.signal(name, argument)
        except RunNotFound:
            raise UsageError(
                f'run "{self.id}" is {await self.status()}, so {name} has no effect.'
            ) from None


async def status_of(run: Any) -> Status:
    """Of a workflow as Temporal lists or describes it."""
    status = _STATUS.get(run.status, "failed")
    return "waiting" if status == "running" and await run.memo_value(WAITING, 0) else status
