"""Whether a task queue, or a run, has a worker."""

from contextlib import suppress
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.service import RPCError

from stretto.client.connection import Connection
from stretto.client.history.histories import LiveHistories, known
from stretto.core.data.errors import RunNotFound
from stretto.workers import private_queue

_ANSWER_WITHIN = timedelta(seconds=3)


async def pollers(connection: Connection, task_queue: str) -> list[str]:
    """The identities of the workers that the server has heard from in the last minutes."""
    temporal = connection.temporal
    request = DescribeTaskQueueRequest(
        namespace=temporal.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    described = await temporal.workflow_service.describe_task_queue(request, retry=True)
    return [poller.identity for poller in described.pollers]


async def latest_state(
    connection: Connection, id: str, run_id: str | None = None
) -> WorkflowExecutionDescription:
    """Describes a run. One that was asked to cancel and has no worker is closed first."""
    source = LiveHistories(connection.temporal)
    run = await source.describe(id, run_id)
    asked = run.raw_description.workflow_extended_info.cancel_requested
    if not asked or run.close_time or await has_worker(connection, run):
        return run
    with suppress(RunNotFound), known(id):  # it ended meanwhile
        handle = connection.temporal.get_workflow_handle(id, run_id=run.run_id)
        await handle.terminate(reason="cancelled while it had no worker")
    return await source.describe(id, run.run_id)


async def has_worker(connection: Connection, run: WorkflowExecutionDescription) -> bool:
    """The server lists a dead worker for minutes, so this asks for a sign of life."""
    if run.task_queue in private_queue.served_here:
        return True
    served = private_queue.is_served(connection.home, run.task_queue)
    if served is not None:
        return served
    if not await pollers(connection, run.task_queue):
        return False
    handle = connection.temporal.get_workflow_handle(run.id, run_id=run.run_id)
    try:
        await handle.query("__temporal_workflow_metadata", rpc_timeout=_ANSWER_WITHIN)
    except WorkflowQueryFailedError:
        return True
    except RPCError:
        return False
    return True
