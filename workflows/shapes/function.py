"""A user's function, in an activity."""

import re
from typing import Any

from stretto.core.code.registry import version_of
from stretto.core.data.plain import Json, as_text, digest
from stretto.core.data.results import Result
from stretto.core.data.values import Value, returned
from stretto.core.wire.calls import FunctionCall, Returned
from stretto.core.wire.plans import FunctionPlan
from stretto.core.wire.reuse import Needs
from stretto.workflows.runtime.scope import Scope


async def function(plan: FunctionPlan, value: Value, scope: Scope) -> Result[Any]:
    request = FunctionCall(
        code=plan.code, metered=plan.metered, value=value, values=scope.run.request.values
    )
    input: Json = value.key
    if scope.run.old_keys:
        label, _, source = version_of(plan.code).rpartition("@")
        if then := scope.run.request.old_sources.get(label):
            _trace_back(scope, input, source, [] if source in then else then)
        input = [source, input]
    elif value.origin:  # two classes may have one JSON. Their modules' names differ by process
        input = [input, re.sub(r"[\w.]+\.", "", as_text(value.origin))]
    context = scope.reuse.today.context
    needs = Needs(subjects=[f"code:{plan.code}"], context=context, read_only=plan.read_only)
    return result_of(await scope.call("function", request, input, plan.retries or 0, needs))


def _trace_back(scope: Scope, input: Json, source: str, others: list[str]) -> None:
    """Format 1's keys hold a function's source, which an edit changes, or a newer Python."""
    stems = [digest(*scope.key_parts("function", [each, input])) for each in (source, *others)]
    own, *earlier = (scope.run.next_key(stem, stems[0]) for stem in stems)
    scope.reuse.formerly[own] = earlier


def result_of(answer: Json) -> Result[Any]:
    given = Returned.model_validate(answer)
    return returned(given.output, given.text, given.files, given.origin)
