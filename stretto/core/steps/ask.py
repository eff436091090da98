"""A question to a person, as a step."""

from typing import Any, overload

from stretto.core.data.plain import Schema
from stretto.core.data.values import to_json
from stretto.core.steps.agent import answer_fields
from stretto.core.steps.step import Step, planned
from stretto.core.wire.plans import AskPlan, changed

_FOR_MODELS = "Ask the person a question, given as `input`, and wait for the answer."


class Ask(Step[Any, Any]):
    def _answering(self, output: Any) -> Step[Any, Any]:
        fields, output_type, checker = answer_fields(self.name, output)
        return Ask(changed(self.plan, **fields), output_type=output_type, holds=[checker])


@overload
def ask(name: str = ..., *, timeout: float | None = ..., default: str = ...) -> Step[Any, str]: ...
@overload
def ask[Out](
    name: str = ..., *, output: type[Out], timeout: float | None = ..., default: Out = ...
) -> Step[Any, Out]: ...
@overload
def ask(
    name: str = ..., *, output: Schema, timeout: float | None = ..., default: Any = ...
) -> Step[Any, Any]: ...
def ask(
    name: str = "ask", *, output: Any = str, timeout: float | None = None, default: Any = ...
) -> Step[Any, Any]:
    """A step whose input is a question, and whose output is a person's answer, of type `output`.

    After `timeout` seconds without one it gives `default`, or else fails.
    """
    given = {} if default is ... else {"default": to_json(default), "optional": True}
    plan = planned(AskPlan, "ask", name, description=_FOR_MODELS, timeout=timeout, **given)
    return Ask(plan).using(output=output)
