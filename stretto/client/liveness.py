"""Whether a task queue, or a run, has a worker."""

from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.service import RPCError

from stretto.client.connection import Connection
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


async def has_worker(connection: Connection, run: WorkflowExecutionDescription) -> bool:
    """The server lists a dead worker for minutes, so this asks for a sign of life."""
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
