"""A step inside a user's own Temporal workflow. It becomes a run of its own, as a child."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ChildWorkflowError

from stretto.core.data.failures import RunFailed
from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.steps.step import Step
from stretto.core.wire.failure import failed_run
from stretto.core.wire.payloads import pack, unpack
from stretto.core.wire.runs import FORMAT, RUN_WORKFLOW, TASK_TIMEOUT, RunRequest


class ForeignRunner:
    async def run(
        self, step: Step[Any, Any], input: Any, /, *, id: str | None = None
    ) -> Result[Any]:
        request = RunRequest(stretto=FORMAT, name=step.name, value=Value.of(input), plan=step.plan)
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
