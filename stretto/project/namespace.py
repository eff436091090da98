"""The one namespace of a project's steps. A definition is built when it is first named."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stretto.core.data.errors import suggest
from stretto.core.steps.ask import ask
from stretto.core.steps.step import Step
from stretto.project.fields import Fields
from stretto.project.sizes import MAX_DEPTH, Sizes, too_deep
from stretto.project.sources import Place
from stretto.project.yaml_tree import as_json


@dataclass(frozen=True)
class Pending:
    """A definition in a file. `mentions` holds at least the names that it refers to."""

    build: Callable[[], Step[Any, Any]]
    mentions: frozenset[str]


class Namespace:
    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self.python: Mapping[str, Any] = {}
        """The globals of steps.py, as far as it has run."""
        self.advice = ""
        """Said after a name that isn't known."""
        self.taken_as_fields: dict[str, Place] = {}
        """Each `select` that named no step when it was read."""
        self._steps: dict[str, Step[Any, Any]] = {}
        self._pending: dict[str, Pending] = {}
        self._building: list[str] = []
        self._sizes = Sizes()

    def add(self, name: str, step: Step[Any, Any] | Pending, place: Place, fix: str = "") -> None:
        if self._steps.get(name) is step:
            return
        if name in self.places:
            raise place.error(
                f'a step named "{name}" is already defined in {self.places[name]}. '
                + (fix or "Rename one of them.")
            )
        self.places[name] = place
        if isinstance(step, Pending):
            self._pending[name] = step
        else:
            self._steps[name] = self.sized(step, place)

    def __contains__(self, name: str) -> bool:
        return name in self.places or self._in_python(name) is not None

    def find(self, name: str, place: Place) -> Step[Any, Any]:
        """The step that is named at `place`."""
        if name in self._steps:
            return self._steps[name]
        if name not in self._pending:
            if early := self._in_python(name):
                return early
            if name == "ask":
                return ask()
            raise place.which(f'names "{name}", which is not a step.{self._hint(name)}')
        if name in self._building:
            chain = " -> ".join([*self._building[self._building.index(name) :], name])
            raise place.which(
                f'names "{name}", which then holds itself: {chain}. Use `loop` to repeat a step.'
            )
        if len(self._building) > MAX_DEPTH:
            raise too_deep(place)
        self._building.append(name)
        try:
            with self.places[name].blamed():
                self._steps[name] = self.sized(self._pending[name].build(), self.places[name])
        except RecursionError:  # deep files that name each other: a plan is measured once built
            raise too_deep(place) from None
        finally:
            self._building.pop()
        return self._steps[name]

    def sized(self, step: Step[Any, Any], place: Place) -> Step[Any, Any]:
        with place.blamed():
            self._sizes.check(step.plan, place)
        return step

    def leads(self, source: str, target: str) -> bool:
        """Whether building `source` might need `target`."""
        seen, ahead = {source}, [source]
        while ahead and target not in seen:
            if pending := self._pending.get(ahead.pop()):
                ahead += pending.mentions - seen
                seen |= pending.mentions
        return target in seen

    def all(self) -> dict[str, Step[Any, Any]]:
        return {name: self.find(name, place) for name, place in self.places.items()}

    def output(self, fields: Fields) -> dict[str, Any]:
        """The `output=` argument: a JSON Schema, or the type of that name in steps.py."""
        given = fields.get("output")
        if given is None or isinstance(given, dict):
            return {} if given is None else {"output": as_json(given)}
        types = {name: kind for name, kind in self.python.items() if isinstance(kind, type)}
        if isinstance(given, str) and given in types:
            return {"output": types[given]}
        raise fields.place.at(given).error(
            "`output` must be a JSON Schema, such as {type: boolean}, or a class in steps.py."
            f"{suggest(str(given), types)}{self.advice}"
        )

    def python_steps(self) -> dict[str, Step[Any, Any]]:
        """By variable. One that starts with an underscore is the file's own."""
        public = ((name, value) for name, value in self.python.items() if name[0] != "_")
        return {name: value for name, value in public if isinstance(value, Step)}

    def _in_python(self, name: str) -> Step[Any, Any] | None:
        return next((step for step in self.python_steps().values() if step.name == name), None)

    def _hint(self, name: str) -> str:
        if isinstance(found := self.python.get(name), Step):
            if name.startswith("_"):
                return " A variable that starts with an underscore is private to steps.py."
            return f' That variable holds the step named "{found.name}".'
        if callable(found):
            return " Put @step above that function in steps.py."
        return suggest(name, self.places) + self.advice


def words_in(value: Any) -> Iterator[str]:
    """Every text in a definition that may be a name."""
    if isinstance(value, str):
        yield from (value, *(word.strip() for word in re.split("[,()]", value)))
    else:
        for item in value.values() if isinstance(value, dict) else value:
            yield from words_in(item)
