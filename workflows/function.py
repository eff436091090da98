"""A user's function, in an activity."""

from typing import Any

from stretto.core.calls import FunctionCall, Returned
from stretto.core.code import version_of
from stretto.core.data import Json
from stretto.core.plans import FunctionPlan
from stretto.core.results import Result
from stretto.core.values import Value, returned
from stretto.workflows.scope import Scope


async def function(plan: FunctionPlan, value: Value, scope: Scope) -> Result[Any]:
    request = FunctionCall(
        code=plan.code, metered=plan.metered, value=value, values=scope.run.request.values
    )
    # The fingerprint alone: an inline function's place moves when a stage is put before it.
    identity = [version_of(plan.code).rpartition("@")[2], value.key]
    return result_of(await scope.call("function", request, identity, plan.retries or 0))


def result_of(answer: Json) -> Result[Any]:
    given = Returned.model_validate(answer)
    return returned(given.output, given.text, given.files)
