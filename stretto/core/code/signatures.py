"""Turns a step's input into the arguments of a user's function."""

import contextlib
import inspect
import typing
from collections.abc import Callable
from functools import cached_property, partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.fields import FieldInfo

from stretto.core.code.context import Context
from stretto.core.code.hints import building, is_union, reach
from stretto.core.code.meter import Meter
from stretto.core.code.objects import signature_of
from stretto.core.code.typed import restore
from stretto.core.data.errors import DefinitionError
from stretto.core.data.origins import Handed, part_of, passed
from stretto.core.data.results import Result
from stretto.core.data.round_trip import written
from stretto.core.data.values import Input, Value

_EMPTY = inspect.Parameter.empty
_REQUIRED, _OPTIONAL = FieldInfo(), FieldInfo(default=None)


class Signature:
    """`untyped` stands in for a missing annotation, which is how a lambda gets a model."""

    version: str | None = None

    def __init__(self, function: Callable[..., Any], name: str, untyped: Any = Any) -> None:
        self.function = function
        self.untyped = untyped
        try:
            self._signature = signature_of(function)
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
        self._fields = {p.name: _field(p, self._hints.get(p.name, Any)) for p in self.parameters}
        self._several = any(field.is_required() for field in list(self._fields.values())[1:])

    @property
    def input_type(self) -> Any:
        if self._several:
            return self.arguments_model
        if not self.parameters:
            return Any
        first = self.parameters[0]
        hint = self._hints.get(first.name, self.untyped)
        limits = first.default.metadata if isinstance(first.default, FieldInfo) else ()
        return Annotated[hint, *limits] if limits else hint

    @property
    def output_type(self) -> Any:
        returns = self._hints.get("return", Any)
        return Any if returns is Input or _is_result(returns) else returns

    @cached_property
    def arguments_model(self) -> type[BaseModel]:
        return self.model_of_arguments()

    def model_of_arguments(self, *, old: bool = False) -> type[BaseModel]:
        """`old` gives format 1's schema, which left out all that a `Field` as a default says."""
        fields: dict[str, Any] = {}
        for index, p in enumerate(self.parameters):
            # Aliases, because a parameter may have a name that pydantic reserves, such as `schema`.
            hint, default = self._hints.get(p.name, Any), p.default
            if not isinstance(default, FieldInfo):
                field = hint, Field(... if default is _EMPTY else default, alias=p.name)
            elif old:
                field = hint, Field(default_factory=object, alias=p.name)
            else:
                field = Annotated[hint, default], Field(alias=default.alias or p.name)
            fields[f"p{index}"] = field
        with building(self.function):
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
            given = restore(value.data, self.arguments_model, origin=value.origin)
            return {p.name: getattr(given, f"p{i}") for i, p in enumerate(self.parameters)}
        first = {p.name: argument(value, self.input_type) for p in self.parameters[:1]}
        return {
            p.name: self._fields[p.name].get_default(
                call_default_factory=True, validated_data=first
            )
            for p in self.parameters[1:]
            if p.default is _EMPTY or isinstance(p.default, FieldInfo)
        } | first

    def checked(self, given: Value, handed: Handed) -> Value:
        """What the function returned, once any plain data in it has been validated as declared."""
        kind, data = self.output_type, given.data
        origin, known = handed.recognise(data, given.origin), reach(kind)
        # An `int` can't show that it has passed a validator. It has, if the function was given one.
        origin = passed(
            origin, known.loose & (handed.validators | reach(self.input_type).validators)
        )
        typed = restore(data, kind, "invalid_output", origin)
        if typed is not data and (known.code or origin is None):
            with contextlib.suppress(DefinitionError):
                again, made = written(typed)
                if known.code or again == data:
                    data, origin = again, passed(made, known.loose)
        return given.model_copy(update={"data": data, "origin": origin})

    def returned(self, output: Any) -> Any:
        return output


class OfContext(Signature):
    """An inline function from the `Context`, which needs no type hint, to text."""

    def __init__(self, function: Callable[..., Any], name: str, untyped: Any = Any) -> None:
        super().__init__(function, name)
        if self.parameters and not self.contexts:
            self.contexts = [self.parameters.pop(0).name]

    @property
    def output_type(self) -> Any:
        return str


class Predicate(Signature):
    """An inline condition, which may return anything that is true or false."""

    @property
    def output_type(self) -> Any:
        return bool

    def returned(self, output: Any) -> Any:
        return bool(output)


def argument(value: Value, kind: Any) -> Any:
    data, origin = value.data, value.origin
    if kind is Input:
        return value.model_copy(update={"data": restore(data, Any, origin=origin)}).as_input()
    if value.form == "results":
        if kind is Any or _is_result(kind):
            return restore(data, Result if kind is Any else kind, origin=origin)
        part = "text" if kind is str else "output"
        return restore(data[part], kind, origin=part_of(origin, part))
    return value.prompt if kind is str and value.text else restore(data, kind, origin=origin)


def _field(parameter: inspect.Parameter, hint: Any) -> FieldInfo:
    """A `Field` may be the default, or stand in the hint."""
    notes = [parameter.default, *getattr(hint, "__metadata__", ())]
    given = (note for note in notes if isinstance(note, FieldInfo) and not note.is_required())
    plain = parameter.default is not _EMPTY and not isinstance(parameter.default, FieldInfo)
    return _OPTIONAL if plain else next(given, _REQUIRED)


def _is_result(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Result)


def _takes(kind: Any, given: type) -> bool:
    kinds = typing.get_args(kind) if is_union(kind) else [kind]
    return any(given in (each, typing.get_origin(each)) for each in kinds)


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
