"""Gives a caller in this process its run's result while Temporal is still recording it.

Temporal refuses a closing workflow task if a signal or a cancel has arrived meanwhile, and drops
one that times out. The task that follows then only repeats the same close, and runs no workflow
code. That takes a private queue, where no other worker can get it.
"""

import asyncio
import logging
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Final

from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_commands import WorkflowCommand
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion as Completion
from temporalio.worker import UnsandboxedWorkflowRunner, Worker, WorkflowInstanceDetails

_MARKER = "stretto.closed-"
"""Tells a replay to do the same. It ends with the number of commands."""
_COMPLETE: Final = "complete_workflow_execution"
_EMPTY: Any = {}

log = logging.getLogger("stretto")


@dataclass
class Close:
    """The end of a run, for which a caller waits."""

    id: str
    recorded: asyncio.Task[Any]
    note: Callable[[], bool]
    """Tells other processes that the result is final, if that needs no waiting."""
    given: asyncio.Future[None] = field(default_factory=asyncio.Future)
    commands: list[WorkflowCommand] = field(default_factory=list)
    queue: str = ""

    def expect(self, run_id: str) -> None:
        """Unless another caller waits for it already."""
        if _closes.setdefault(run_id, self) is self:
            self.recorded.add_done_callback(lambda _: self._forget(run_id))

    def _forget(self, run_id: str) -> None:
        poll = self.recorded
        over = not poll.cancelled() and not poll.exception()
        if over or not self.given.done():  # or else its worker may yet have to repeat the close
            del _closes[run_id]
        completed = over and poll.result().HasField("workflow_execution_completed_event_attributes")
        if unrecorded.pop(run_id, None) and not completed:
            lost = "run %s gave its result, but Temporal has no record of that: stretto resume %s"
            log.warning(lost, self.id, self.id)


_closes: dict[str, Close] = {}
"""By Temporal's run id."""
unrecorded: dict[str, Close] = {}
"""Those whose result is given, until Temporal has it too."""


class ClosingRunner(UnsandboxedWorkflowRunner):
    def create_instance(self, det: WorkflowInstanceDetails) -> Any:
        instance: Any = super().create_instance(det)
        usual: Callable[[WorkflowActivation], Completion] = instance.activate
        task = -1

        def activate(activation: WorkflowActivation) -> Completion:
            nonlocal task
            close, jobs = _closes.get(activation.run_id), activation.jobs
            whole = task != (task := activation.history_length)
            for job in jobs:
                if (marker := job.notify_has_patch.patch_id).startswith(_MARKER):
                    kinds = _shape(int(marker.removeprefix(_MARKER)))
                    return _again([WorkflowCommand(**{kind: _EMPTY}) for kind in kinds])
            asks = {job.WhichOneof("variant") for job in jobs} if close else set()
            if (
                not close
                or activation.is_replaying
                or asks & {"remove_from_cache", "query_workflow"}
            ):
                return usual(activation)
            if close.given.done():
                if asks & {"signal_workflow", "cancel_workflow"}:
                    late = "run %s had given its result, so a signal or a cancel came too late"
                    log.warning(late, close.id)
                return _again(close.commands)
            completion = usual(activation)
            # All that led to the result must be in history already, unlike a local activity's.
            whole = whole and not any(job.resolve_activity.is_local for job in jobs)
            kept = [c for c in completion.successful.commands if not c.HasField("cancel_timer")]
            only_closes = [each.WhichOneof("variant") for each in kept] == _shape(len(kept))
            close.commands = deepcopy(kept) if whole and only_closes else []  # encoded in place
            return completion

        instance.activate = activate
        return instance


def _shape(commands: int) -> list[str]:
    return ["modify_workflow_properties"] * (commands - 1) + [_COMPLETE]


def _again(commands: list[WorkflowCommand]) -> Completion:
    completion = Completion()
    completion.successful.commands.add().set_patch_marker.patch_id = f"{_MARKER}{len(commands)}"
    completion.successful.commands.extend(commands)
    return completion


def give_results_early(worker: Worker) -> None:
    """Only as the close leaves Python, so that a caller who blocks the loop doesn't hold it up."""
    send = worker._bridge_worker.complete_workflow_activation

    async def complete(comp: Completion) -> None:
        close = _closes.get(comp.run_id)
        completes = (each.HasField(_COMPLETE) for each in comp.successful.commands)
        if close and close.commands and not close.given.done() and any(completes) and close.note():
            close.queue, unrecorded[comp.run_id] = worker.task_queue, close
            close.given.set_result(None)
        await send(comp)

    worker._bridge_worker.complete_workflow_activation = complete  # type: ignore[method-assign]
