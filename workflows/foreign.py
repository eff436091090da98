"""A step inside a user's own Temporal workflow. It becomes a run of its own, as a child."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ChildWorkflowError

from stretto.core.errors import RunFailed
from stretto.core.failure import failed_run
from stretto.core.payloads import pack, unpack
from stretto.core.results import Result
from stretto.core.runs import RUN_WORKFLOW, TASK_TIMEOUT, RunRequest
from stretto.core.step import Step
from stretto.core.values import Value


class ForeignRunner:
    async def run(
        self, step: Step[Any, Any], input: Any, /, *, id: str | None = None
    ) -> Result[Any]:
        request = RunRequest(stretto=1, name=step.name, value=Value.of(input), plan=step.plan)
        try:
            raw = await workflow.execute_child_workflow(
                RUN_WORKFLOW,
                pack(request),
                id=id or f"{workflow.info().workflow_id}/{step.name}-{workflow.uuid4().hex[:8]}",
                result_type=RawValue,
                task_timeout=timedelta(seconds=TASK_TIMEOUT),
                static_summary=step.name,
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            )
        except ChildWorkflowError as error:
            if failed := failed_run(error):
                result, _ = failed
                raise RunFailed(result) from None
            raise
        return step.typed(unpack(Result, raw))
