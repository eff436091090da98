"""Asks the worker what a resume would do, since only it has today's code and settings."""

import asyncio
import uuid
from contextlib import suppress
from datetime import timedelta

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue
from temporalio.service import RPCError

from stretto.client.launcher import Starter
from stretto.client.liveness import has_worker
from stretto.core.data.errors import UsageError
from stretto.core.wire.payloads import pack, unpack
from stretto.core.wire.reuse import PlannedStep, Rehearsal
from stretto.core.wire.runs import REHEARSAL, RunRequest

_WEIGHT = ("reuse", "unknown", "run", "changed")


class NoWorker(UsageError):
    """Only a worker can tell, and the task queue has none."""


async def rehearsed(
    client: Starter, task_queue: str | None, id: str, request: RunRequest, drafts: dict[str, bytes]
) -> Rehearsal:
    """Raises `NoWorker`. The workflow that carries the question is deleted afterwards."""
    connection, temporal = client.connection, client.connection.temporal
    if not task_queue:
        from stretto.workers.rehearsal import rehearse

        async with client.plugin.serving():
            return await rehearse(temporal, client.plugin.services, id, request, drafts)
    for content in drafts.values():
        await connection.blobs.put(content)
    asking = await temporal.start_workflow(
        REHEARSAL,
        args=[id, pack(request)],
        id=f"{REHEARSAL}-{uuid.uuid4().hex}",
        task_queue=task_queue,
        result_type=RawValue,
        execution_timeout=timedelta(minutes=15),
    )
    answer = asyncio.create_task(asking.result())
    try:
        while not (await asyncio.wait([answer], timeout=2))[0]:
            if not await has_worker(connection, await asking.describe()):
                raise NoWorker(
                    f'no worker serves "{task_queue}", so nobody can tell what has changed. '
                    "Start one, or name the project with --project."
                )
        return unpack(Rehearsal, answer.result())
    except WorkflowFailureError as error:
        cause = error.cause.__cause__ or error.cause
        raise UsageError(f'run "{id}" can\'t be resumed on "{task_queue}": {cause}') from None
    finally:
        answer.cancel()
        deletion = DeleteWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=asking.id),
        )
        with suppress(RPCError):  # not every account may, and retention then does it
            await temporal.workflow_service.delete_workflow_execution(deletion)


def by_step(rehearsal: Rehearsal) -> list[PlannedStep]:
    """A step has many calls, in turns, rounds and rows. The weightiest speaks for it."""
    steps: dict[str, PlannedStep] = {}
    for step in rehearsal.steps:
        if _WEIGHT.index(step.action) > _WEIGHT.index(steps.setdefault(step.path, step).action):
            steps[step.path] = step
    return sorted(steps.values(), key=lambda step: step.action == "unknown")
