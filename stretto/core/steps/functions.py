"""Python functions as steps: `@step` runs in an activity, `@flow` in the workflow."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import (
    Any,
    Concatenate,
    Literal,
    Protocol,
    Unpack,
    overload,
)

from stretto.core.code.signatures import Signature, name_of, underlying
from stretto.core.data.errors import DefinitionError
from stretto.core.steps import runner
from stretto.core.steps.step import Limits, Step, planned, registered
from stretto.core.steps.tools import Tool, parameters_of
from stretto.core.wire.plans import FlowPlan, FunctionPlan, ToolOptions


class FunctionOptions(Limits, total=False):
    name: str
    version: str
    """Change it when something that a resume can't see has changed, such as a package or a file."""
    title: str
    read_only: bool
    """It changes nothing outside itself, so a resume may run it again after an edit."""


class Function[In, Out, **Rest, Raw](Step[In, Out]):
    """A step that can still be called as the plain function it was made from."""

    def __init__(
        self,
        kind: Literal["function", "flow"],
        signature: Signature,
        *,
        name: str,
        place: str | None = None,
        version: str | None = None,
        title: str | None = None,
        read_only: bool = False,
        **limits: Any,
    ) -> None:
        if signature.meters:
            if kind == "flow":
                raise DefinitionError(f'flow "{name}" takes a Meter. Pay for things in a @step.')
            limits["metered"] = True
        if read_only and kind == "function":
            limits["read_only"] = True
        code = registered(place or name, signature, version)
        model: Any = FlowPlan if kind == "flow" else FunctionPlan
        super().__init__(
            planned(model, kind, name, code=code.name, **limits),
            input_type=signature.input_type,
            output_type=signature.output_type,
            holds=[code],
        )
        self._signature = signature
        self._annotations = ToolOptions(title=title, read_only=read_only)
        self.__doc__ = signature.function.__doc__
        self.__wrapped__ = signature.function

    def __call__(self, *args: Rest.args, **kwargs: Rest.kwargs) -> Raw:
        if flow := runner.in_flow.get():
            flow.check_direct_call(self.plan)
        returned: Raw = self._signature.function(*args, **kwargs)
        return returned

    def _tool(self, options: ToolOptions) -> Tool:
        options = self._annotations.model_copy(update=options.model_dump(exclude_none=True))
        if self.plan.kind == "flow":
            return Tool.of(self, options)
        return Tool.of(self, options, parameters_of(self._signature.arguments_model))


class Decorator(Protocol):
    @overload
    def __call__[In, **Rest, Out](
        self, function: Callable[Concatenate[In, Rest], Coroutine[Any, Any, Out]], /
    ) -> Function[In, Out, Concatenate[In, Rest], Awaitable[Out]]: ...
    @overload
    def __call__[In, **Rest, Out](
        self, function: Callable[Concatenate[In, Rest], Out], /
    ) -> Function[In, Out, Concatenate[In, Rest], Out]: ...
    @overload
    def __call__[**Rest, Raw](
        self, function: Callable[Rest, Raw], /
    ) -> Function[Any, Any, Rest, Raw]: ...
    @overload
    def __call__(self, **options: Unpack[FunctionOptions]) -> Decorator: ...


def _decorator(kind: Literal["function", "flow"]) -> Decorator:
    def decorate(function: Any = None, /, **options: Any) -> Any:
        if function is None:
            return lambda function: decorate(function, **options)
        if not callable(function):
            raise DefinitionError(f"expected a function, not {function!r}. A name goes in name=.")
        name = options.pop("name", None) or name_of(function) or kind
        if kind == "flow" and not inspect.iscoroutinefunction(function):
            raise DefinitionError(f'flow "{name}" must be `async def`, since it awaits steps.')
        options.setdefault("description", inspect.cleandoc(underlying(function).__doc__ or ""))
        return Function(kind, Signature(function, name), name=name, **options)

    return decorate


step = _decorator("function")
"""Make a sync or async function a step. It may do any I/O; its result is kept.

It is not retried after an error unless `retries=` says so, since it may have side effects.
"""

flow = _decorator("flow")
"""Make an async function a durable workflow. It must be deterministic, and leave I/O to steps."""


def as_step(
    given: object, place: str, takes: Any = Any, reading: type[Signature] = Signature
) -> Step[Any, Any]:
    """A step as it is, or an inline callable as a step known by its place, as `triage/0/accept`."""
    if isinstance(given, Step):
        return given
    if not callable(given):
        raise DefinitionError(f"{place}: expected a step or a function, not {given!r}.")
    name = name_of(given) or place.rpartition("/")[2]
    return Function("function", reading(given, place, takes), name=name, place=place)


def in_role(
    given: object, place: str, takes: Any = Any, reading: type[Signature] = Signature
) -> Step[Any, Any]:
    """Like `as_step`, for one that only chooses, tests or joins: a function there is read-only."""
    made = as_step(given, place, takes, reading)
    return made._with(read_only=True) if isinstance(made.plan, FunctionPlan) else made
