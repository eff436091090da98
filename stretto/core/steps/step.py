"""The step: the one thing that everything in Stretto is."""

import copy
from collections.abc import Callable, Iterable
from datetime import timedelta
from types import FunctionType, GenericAlias
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar, Unpack, overload

from stretto.core.code import registry
from stretto.core.code.fingerprints import fingerprint
from stretto.core.code.hints import building, hashable
from stretto.core.code.objects import defaults
from stretto.core.code.signatures import Signature, name_of
from stretto.core.code.typed import restore
from stretto.core.data.errors import DefinitionError, defining, no_option
from stretto.core.data.plain import Schema
from stretto.core.data.results import Result, Row, StageResult
from stretto.core.data.usage import Budget
from stretto.core.data.values import Input
from stretto.core.steps import runner
from stretto.core.steps.tools import Tool
from stretto.core.wire.plans import (
    CONCURRENCY,
    FunctionPlan,
    MapPlan,
    Options,
    Plan,
    SavedPlan,
    ToolMode,
    ToolOptions,
    changed,
    made_of,
)

In = TypeVar("In", contravariant=True, default=Any)
Out = TypeVar("Out", covariant=True, default=Any)


class Limits(TypedDict, total=False):
    """Options that every step takes. `timeout` is in seconds; a bare `budget` is USD."""

    description: str
    timeout: float | None
    retries: int | None
    budget: float | Budget | None
    approval: bool


class Variant(Limits, total=False):
    name: str
    model: str | None


class Step(Generic[In, Out]):
    """Takes an `In` and gives an `Out`. Steps are immutable, and any of them nests in any other."""

    _first: Step[Any, Any] | None = None
    """The step in it that is handed its input before anything else runs."""

    def __init__(
        self,
        plan: Plan,
        *,
        input_type: Any = Any,
        output_type: Any = Any,
        holds: Iterable[object] = (),
    ) -> None:
        self._plan = plan
        self.input_type = input_type
        self.output_type = output_type
        self._holds = tuple(holds)  # the registry keeps only what a live step needs

    @property
    def plan(self) -> Plan:
        """The definition as data."""
        return self._plan

    @property
    def name(self) -> str:
        return self._plan.name

    def __repr__(self) -> str:
        return f"<{self._plan.kind} {self.name}>"

    async def run(self, input: In | Input, /, *, id: str | None = None) -> Result[Out]:
        """Run durably, from a flow, a Temporal workflow or a script. Raises `RunFailed`.

        In a script, running again with the same `id` resumes.
        """
        return await runner.runner().run(self, input, id=id)

    def run_sync(self, input: In | Input, /, **options: Any) -> Result[Out]:
        """`run` for code that doesn't await, also in a notebook. It takes `RunOptions`."""
        return runner.outside().run_sync(self, input, options)

    @overload
    def using(self, **changes: Unpack[Variant]) -> Self: ...
    @overload
    def using[New](self, *, output: type[New], **changes: Unpack[Variant]) -> Step[In, New]: ...
    @overload
    def using(self, *, output: Schema, **changes: Unpack[Variant]) -> Step[In, Any]: ...
    def using(self, *, output: Any = None, **changes: Any) -> Step[In, Any]:
        """A variant with another model, output, timeout, retries, budget, approval or name."""
        fields = type(self._plan).model_fields.keys() - {"kind", "code"}
        for unknown in changes.keys() - fields:
            raise no_option(self.name, unknown, fields)
        for fixed in changes.keys() & {"tools", "skills"}:
            raise DefinitionError(
                f'agent "{self.name}": using() can\'t change `{fixed}`. '
                f"Define another agent, with Agent(name, {fixed}=[...])."
            )
        return (self if output is None else self._answering(output))._with(**changes)

    @overload
    def map(
        self,
        *,
        key: str | Callable[[In], object] | None = ...,
        concurrency: int = ...,
        sample: int | None = ...,
        on_error: Literal["finish", "stop"] = ...,
        within: str | float | timedelta | None = ...,
        name: str | None = ...,
        **limits: Unpack[Limits],
    ) -> Step[list[In], list[Out]]: ...
    @overload
    def map(
        self,
        *,
        key: str | Callable[[In], object] | None = ...,
        concurrency: int = ...,
        sample: int | None = ...,
        on_error: Literal["collect"],
        within: str | float | timedelta | None = ...,
        name: str | None = ...,
        **limits: Unpack[Limits],
    ) -> Step[list[In], list[Row[Out]]]: ...
    def map(
        self,
        *,
        key: Any = None,
        concurrency: int = CONCURRENCY,
        sample: int | None = None,
        on_error: str = "finish",
        within: str | float | timedelta | None = None,
        name: str | None = None,
        **limits: Unpack[Limits],
    ) -> Step[Any, Any]:
        """This step for each row of a list. The outputs come in the order of the rows.

        After a row fails, `finish` runs the others and then fails, `stop` fails at once, and
        `collect` completes with a `Row` for each. `key`, a field or a pure function, names rows.
        With `sample`, only so many rows run, and the result has an `estimate` for all of them.
        With `within`, such as `"6h"`, model calls go through batch APIs while there is time.
        """
        name = name or f"{self.name}-map"
        by, held = _key(key, name, self.input_type)
        fields: dict[str, Any] = {
            "concurrency": concurrency,
            "on_error": on_error,
            "sample": sample,
        }
        fields |= {} if within is None else {"within": within}
        plan = planned(MapPlan, "map", name, step=self.plan, key=by, **fields, **limits)
        each = self.output_type
        if on_error == "collect":
            with building(each):
                each = Row.__class_getitem__(hashable(each))
        return Repeated(
            plan,
            lambda output: self.using(output=output).map(key=key, name=name, **fields),
            input_type=GenericAlias(list, self.input_type),
            output_type=Any if each is Any else GenericAlias(list, each),
            holds=[self, held],
        )

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        mode: ToolMode = "sync",
        approval: bool | None = None,
        timeout: float | None = None,
        stream_events: bool = True,
        title: str | None = None,
        read_only: bool | None = None,
    ) -> Tool:
        """The step as an agent's tool. Flows and shapes need an approval unless it is False here.

        A step that was itself defined with `approval=True` always needs one.
        """
        with defining(self.name):
            options = ToolOptions(
                name=name,
                description=description,
                mode=mode,
                approval=approval,
                timeout=timeout,
                stream_events=stream_events,
                title=title,
                read_only=read_only,
            )
        return self._tool(options)

    def typed(self, result: Result[Any]) -> Result[Out]:
        """A result of this step, with its JSON output as the step's Python type."""
        output = restore(result.output, self._type_given(result), "invalid_output", result.origin)
        return result if output is result.output else result.model_copy(update={"output": output})

    def _is_validated_first(self) -> bool:
        """Whether a run begins by making its input into `input_type`."""
        if first := self._first:
            return first.input_type == self.input_type and first._is_validated_first()
        return self._plan.kind in ("function", "flow")

    def ended(self, result: Result[Any]) -> None:
        """A client has seen a run of this step end, in whatever way."""

    def _type_given(self, result: Result[Any] | StageResult) -> Any:
        """Narrower than `output_type` where the result tells: two classes may read one JSON."""
        return self.output_type

    def _made_of(self) -> Any:
        """What code that names this step depends on."""
        return made_of(self._plan)

    def _tool(self, options: ToolOptions) -> Tool:
        return Tool.of(self, options)

    def _answering(self, output: Any) -> Step[In, Any]:
        raise DefinitionError(
            f'"{self.name}" is a {self._plan.kind}, so `output=` has no model to instruct. '
            "Set it on the agent that gives the answer."
        )

    def _with(self, *holds: object, **fields: Any) -> Self:
        with defining(self.name):
            return self._following(changed(self._plan, **fields), *holds)

    def _following(self, plan: Plan, *holds: object) -> Self:
        variant = copy.copy(self)
        variant._plan, variant._holds = plan, self._holds + holds
        return variant


class Repeated(Step[In, Out]):
    """A loop or a map. `again` makes the same shape around its step with another output."""

    def __init__(self, plan: Plan, again: Callable[[Any], Step[Any, Any]], **typed: Any) -> None:
        super().__init__(plan, **typed)
        self._again = again

    def _answering(self, output: Any) -> Step[In, Any]:
        return self._again(output)._with(**self._plan.model_dump(include={*Options.model_fields}))


def saved(
    name: str, *, task_queue: str, output: Any = Any, **limits: Unpack[Limits]
) -> Step[Any, Any]:
    """A step that a standing worker on `task_queue` defines. It runs there, as a child workflow."""
    plan = planned(SavedPlan, "saved", name, task_queue=task_queue, **limits)
    return Step(plan, output_type=output)


def planned[Made: Options](model: type[Made], kind: str, name: str, /, **fields: Any) -> Made:
    """Raises a `DefinitionError` for a field that is unknown or invalid."""
    with defining(name):
        return model.model_validate({"kind": kind, "name": name, **fields})


def _key(key: object, map: str, takes: Any) -> tuple[Plan | str | None, object]:
    """A map's key as its plan has it, and what must stay alive for that."""
    if key is None or isinstance(key, str):
        return key, None
    if isinstance(key, Step) and isinstance(key.plan, FunctionPlan):
        return changed(key.plan, read_only=True), key
    if isinstance(key, Step) or not callable(key):
        raise DefinitionError(f'step "{map}": `key` is a field\'s name or a plain function.')
    code = registered(f"{map}/key", Signature(key, f"{map}/key", takes))
    name = name_of(key) or "key"
    return FunctionPlan(kind="function", name=name, code=code.name, read_only=True), code


def registered(label: str, signature: Signature, version: str | None = None) -> registry.Code:
    signature.version = version
    function, stamp = signature.function, fingerprint(signature.function, version)
    if not runner.in_flow.get():
        if not registry.in_workflow():
            return registry.register(label, stamp, signature)
        # A user's workflow shares a function with other runs only if it carries nothing of its own.
        if isinstance(function, FunctionType) and not (function.__closure__ or defaults(function)):
            shared = registry.register(label, stamp, signature)
            if getattr(shared.target.function, "__module__", None) == function.__module__:
                return shared
    return registry.register_in_flow(label, stamp, signature)
