"""Put the input to a person, and wait for the answer."""

from typing import Any

from stretto.core.data.errors import StepError, timed_out
from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.wire.calls import AnswerCheck, Expected
from stretto.core.wire.plans import AskPlan
from stretto.workflows.runtime.scope import Scope


async def ask(plan: AskPlan, value: Value, scope: Scope) -> Result[Any]:
    expects = Expected(accepts=plan.output or {"type": "string"}, output_type=plan.output_type)
    default = Value()
    if plan.default is not None:
        try:
            check = AnswerCheck(**dict(expects), value=plan.default)
            default = Value.model_validate(await scope.calls.free_call("check", check))
        except StepError as error:
            raise StepError(f"`default` doesn't fit `output`: {error}", "config") from None
    asked, rollover, now = plan, scope.reuse.rollover, scope.run.log.now()
    if plan.timeout:
        ends = rollover.carried(name := f"{scope.key}/ends") or now + plan.timeout
        rollover.carry(name, ends)
        asked = plan.model_copy(update={"timeout": max(0.001, ends - now)})
    answer = await scope.request(asked, value, scope.path, expects, question=True)
    if answer is None and scope.reuse.rehearsal:
        await scope.reuse.rehearsal.halt(scope.path, "run", "it asks")
    if answer and not answer.timed_out:
        return Result.of(answer.value, [], answer.origin)
    if not plan.optional:
        raise timed_out(plan.timeout or 0)
    return Result.of(default.data, [], default.origin)
