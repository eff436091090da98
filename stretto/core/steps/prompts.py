"""Templates and functions that make a stage's input from what came before it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stretto.core.code.hints import building, hashable
from stretto.core.code.signatures import Signature, argument
from stretto.core.code.typed import restore
from stretto.core.data.errors import DefinitionError, StepError, suggest
from stretto.core.data.origins import Origin, field_key, part_of
from stretto.core.data.plain import as_text, digest
from stretto.core.data.results import Result
from stretto.core.data.round_trip import written
from stretto.core.data.values import Input, Value, essence
from stretto.core.steps.functions import in_role
from stretto.core.steps.step import Step

NAMES = ("initial", "previous", "upstream", "results", "step")

_FIELD = r"([^\W\d][\w-]*)((?:\.[\w-]+|\[-?\d+\])*)"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_FIELD}\}})\}}|\{{{_FIELD}\}}")
_ACCESS = re.compile(r"\.([\w-]+)|\[(-?\d+)\]")


@dataclass(frozen=True)
class PromptContext:
    """What a prompt function gets. It may instead name any of these fields as its parameters."""

    initial: Any
    previous: Result[Any]
    results: list[Result[Any]]
    step: int
    """How many stages came before this one."""


Prompt = str | Callable[..., Any]


def check_template(template: str, place: str, extra: Collection[str] = ()) -> None:
    known = [*NAMES, *extra]
    for found in _PLACEHOLDER.finditer(template):
        if found[4] and found[4] not in known:
            raise DefinitionError(
                f"{place}: the prompt has {found[0]}, which is not known there."
                f"{suggest(found[4], known)} Write {{{found[0]}}} to keep it as text."
            )


def render(
    template: str,
    initial: Value,
    previous: Result[Any],
    results: Sequence[Result[Any]],
    nodes: Mapping[str, Result[Any]],
) -> str:
    """In one pass, so that inserted text is never read as a template."""
    names: dict[str, Any] = {
        "initial": initial,
        "previous": previous,
        "upstream": _Part(previous.output, previous.origin),
        "results": list(results),
        "step": len(results),
        **nodes,
    }

    def fill(found: re.Match[str]) -> str:
        if found[1]:
            return found[1]
        value = names[found[4]]
        for field, index in _ACCESS.findall(found[5]):
            value = pick(value, field or int(index), found[0])
        if isinstance(value, _Part):
            value = value.data
        if isinstance(value, list):
            value = [item.output if isinstance(item, Result) else item for item in value]
        if isinstance(value, Value):
            return value.prompt
        return value.text if isinstance(value, Result) else as_text(value)

    return _PLACEHOLDER.sub(fill, template)


class _Part(NamedTuple):
    data: Any
    origin: Origin = None


def pick(value: Any, key: str | int, wanted: str) -> _Part:
    """A field or item of a value. Of a result: of its output, or else its `output` or `text`."""
    value, origin = value if isinstance(value, _Part) else _Part(value)
    if isinstance(value, Result):
        if key in ("output", "text") and not (
            isinstance(value.output, dict) and key in value.output
        ):
            return _Part(getattr(value, str(key)), value.origin)
        value, origin = value.output, value.origin
    elif isinstance(value, Value):
        value, origin = value.data, value.origin
    key = field_key(value, origin, key) if isinstance(key, str) else key
    if isinstance(value, dict) and key in value:
        return _Part(value[key], part_of(origin, key))
    if isinstance(value, list) and isinstance(key, int) and -len(value) <= key < len(value):
        return _Part(value[key], part_of(origin, key % len(value)))
    hint = (
        suggest(str(key), value) if isinstance(value, dict) else f" It is {as_text(value)[:80]!r}."
    )
    raise StepError(f'{wanted}: the value has no "{key}".{hint}', "invalid_input")


def prompt_input(
    initial: Value, previous: Result[Any], results: Mapping[str, Result[Any]]
) -> Value:
    """The input of a prompt function."""
    earlier = list(results.values())
    repeated = bool(earlier) and previous is earlier[-1]
    data = {"initial": initial, "previous": None if repeated else previous, "results": results}
    identity = digest(initial.key, essence(previous), [essence(result) for result in earlier])
    data, origin = written(data)
    return Value(data=data, origin=origin, form="results", identity=identity)


def prompt_step(
    prompt: Callable[..., Any], place: str, initial_type: Any, types: Mapping[str, Any]
) -> Step[Any, Any]:
    """A prompt function as a step that reads `prompt_input`, given each earlier stage's type."""

    class PromptSignature(Signature):
        def arguments(self, value: Value) -> dict[str, Any]:
            initial = Value.model_validate(value.data["initial"])
            origins = part_of(value.origin, "results")
            results = [
                restore(result, result_type(types.get(name, Any)), origin=part_of(origins, name))
                for name, result in value.data["results"].items()
            ]
            previous, origin = value.data["previous"], part_of(value.origin, "previous")
            context = PromptContext(
                initial=argument(initial, Input if initial.text else initial_type),
                previous=restore(previous, Result, origin=origin) if previous else results[-1],
                results=results,
                step=len(results),
            )
            names = [parameter.name for parameter in self.parameters]
            if set(names) <= vars(context).keys():
                return {name: getattr(context, name) for name in names}
            return {names[0]: context}

    function = getattr(prompt, "__wrapped__", prompt) if isinstance(prompt, Step) else prompt
    return in_role(function, place, reading=PromptSignature)


def result_type(output_type: Any) -> Any:
    with building(output_type):
        return (
            Result if output_type in (Any, str) else Result.__class_getitem__(hashable(output_type))
        )
