"""Turns a step's input into the arguments of a user's function."""

import inspect
import types
import typing
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from stretto.core.code.context import Context
from stretto.core.code.meter import Meter
from stretto.core.code.typed import restore
from stretto.core.code.unions import restore_surely
from stretto.core.data.errors import DefinitionError
from stretto.core.data.results import Result
from stretto.core.data.values import Input, Value

_EMPTY = inspect.Parameter.empty


class Signature:
    """`untyped` stands in for a missing annotation, which is how a lambda gets a model."""

    version: str | None = None

    def __init__(self, function: Callable[..., Any], name: str, untyped: Any = Any) -> None:
        self.function = function
        self.untyped = untyped
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # a builtin such as `int` or `max`, which doesn't tell
            self._signature = inspect.signature(lambda value, /: None)
        self._hints = _hints(function, name)
        named = [
            parameter
            for parameter in self._signature.parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and not (isinstance(function, partial) and parameter.name in function.keywords)
        ]
        self.contexts = [p.name for p in named if _takes(self._hints.get(p.name), Context)]
        self.meters = [p.name for p in named if _takes(self._hints.get(p.name), Meter)]
        self.parameters = [p for p in named if p.name not in self.contexts + self.meters]
        self._several = any(p.default is _EMPTY for p in self.parameters[1:])

    @property
    def input_type(self) -> Any:
        if self._several:
            return self.arguments_model
        return self._hints.get(self.parameters[0].name, self.untyped) if self.parameters else Any

    @property
    def output_type(self) -> Any:
        returns = self._hints.get("return", Any)
        return Any if returns is Input or _is_result(returns) else returns

    @cached_property
    def arguments_model(self) -> type[BaseModel]:
        # Aliases, because a parameter may have a name that pydantic reserves, such as `schema`.
        fields: dict[str, Any] = {
            f"p{index}": (
                self._hints.get(p.name, Any),
                Field(... if p.default is _EMPTY else p.default, alias=p.name),
            )
            for index, p in enumerate(self.parameters)
        }
        return create_model("set of arguments", __config__=ConfigDict(extra="forbid"), **fields)

    def bind(
        self, value: Value, context: Context | None = None, meter: Meter | None = None
    ) -> Callable[[], Any]:
        """The function, ready to call. Raises a `StepError` if the value doesn't fit."""
        bound = self._signature.bind_partial()
        bound.arguments.update(self.arguments(value), **dict.fromkeys(self.contexts, context))
        bound.arguments.update(dict.fromkeys(self.meters, meter))
        bound.apply_defaults()
        return partial(self.function, *bound.args, **bound.kwargs)

    def arguments(self, value: Value) -> dict[str, Any]:
        if self._several or value.form == "arguments":
            given = restore(value.data, self.arguments_model)
            return {p.name: getattr(given, f"p{i}") for i, p in enumerate(self.parameters)}
        return {p.name: _argument(value, self.input_type) for p in self.parameters[:1]}

    def returned(self, output: Any) -> Any:
        return output


class Predicate(Signature):
    """An inline condition, which may return anything that is true or false."""

    @property
    def output_type(self) -> Any:
        return bool

    def returned(self, output: Any) -> Any:
        return bool(output)


def _argument(value: Value, kind: Any) -> Any:
    if kind is Input:
        return value.as_input()
    if value.form == "results":
        if kind is Any or _is_result(kind):
            return restore(value.data, Result if kind is Any else kind)
        return restore(value.data["text" if kind is str else "output"], kind)
    return value.prompt if kind is str and value.text else restore_surely(value.data, kind)


def _is_result(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Result)


def _takes(kind: Any, given: type) -> bool:
    union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return kind is given or (union and given in typing.get_args(kind))


def underlying(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def _hints(function: Any, name: str) -> dict[str, Any]:
    function = underlying(function)
    if inspect.isclass(function):
        return {"return": function} if function.__module__ != "builtins" else {}
    try:
        routine = function if inspect.isroutine(function) else function.__call__
        return typing.get_type_hints(routine, include_extras=True)
    except NameError as error:
        raise DefinitionError(
            f'step "{name}": a type hint can\'t be read ({error}). '
            "Define or import that type at the top level of the module, above the step."
        ) from None


def name_of(function: object) -> str | None:
    name = getattr(function, "__name__", None) or getattr(underlying(function), "__name__", None)
    return None if name == "<lambda>" else name
