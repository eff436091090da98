"""From a folder, a file or a text to steps."""

import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stretto.core.code.signatures import name_of
from stretto.core.data.errors import DefinitionError
from stretto.core.data.settings import PoolSettings, Settings
from stretto.core.steps.functions import step
from stretto.core.steps.pool import pool
from stretto.core.steps.step import Step
from stretto.core.wire.plans import Options
from stretto.project.agents import build_agent
from stretto.project.fields import Fields
from stretto.project.markdown import Document, parse_markdown
from stretto.project.modules import STEPS_FILE, Package
from stretto.project.namespace import Namespace, Pending, words_in
from stretto.project.settings import SETTINGS_FILE, load_settings
from stretto.project.sources import Place, place_of, read_text
from stretto.project.workflows import build_workflow

Given = Step[Any, Any] | Callable[..., Any]
GivenSteps = Iterable[Given] | Mapping[str, Given]

_loading: ContextVar[Namespace] = ContextVar("loading")


@dataclass(frozen=True)
class Project:
    folder: Path
    settings: Settings
    steps: dict[str, Step[Any, Any]]
    places: dict[str, str]
    """Where each step is defined, such as `agents/editor.md` or `steps.py:12`."""
    deps: object = None
    """The variable `deps` of `steps.py`."""


def load_project(folder: str | os.PathLike[str] = ".", extra_steps: GivenSteps = ()) -> Project:
    """Every step of the project, by name. Its files may name `extra_steps` too.

    Raises a `DefinitionError` that names the file and the place of the first fault.
    """
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise DefinitionError(f"{folder} is not a folder. Name the one that holds the project.")
    settings = load_settings(root)
    names = _namespace(extra_steps)
    for path in _markdown_files(root / "agents"):
        _declare(names, path, partial(build_agent, folder=root))
    for path in _markdown_files(root / "workflows"):
        _declare(names, path, build_workflow)
    for name, entry in settings.pools.items():
        place = place_of(root / SETTINGS_FILE)
        build = partial(_pool, name, entry, place.at(None, f"[pools.{name}]"), names)
        names.add(name, Pending(build, frozenset(entry.agents)), place)
    if (root / STEPS_FILE).exists():
        _run_steps_file(root, names)
    steps = names.all()
    places = {name: str(at) for name, at in names.places.items()}
    return Project(root, _with_keys(settings, names), steps, places, names.python.get("deps"))


def _with_keys(settings: Settings, names: Namespace) -> Settings:
    providers = dict(settings.providers)
    for name, provider in settings.providers.items():
        if wanted := provider.api_key_function:
            if not callable(function := names.python.get(wanted)):
                raise place_of(settings.folder / SETTINGS_FILE).error(
                    f'[providers.{name}] names "{wanted}", which is not a function in {STEPS_FILE}.'
                )
            providers[name] = provider.model_copy(update={"api_key": function})
    return settings.model_copy(update={"providers": providers})


def parse_workflow(text: str, steps: GivenSteps = ()) -> Step[Any, Any]:
    """The workflow that this markdown defines. It may name `steps`: steps or plain functions."""
    document = parse_markdown(text, Place("<workflow>"))
    return build_workflow(_name(document, None), document, _namespace(steps))


def load_workflow(path: str | os.PathLike[str], steps: GivenSteps = ()) -> Step[Any, Any]:
    """Like `parse_workflow`, for a file. Without a `name`, the workflow has that of the file."""
    file = Path(path).expanduser()
    document = parse_markdown(read_text(file), place_of(file))
    return build_workflow(_name(document, file.stem), document, _namespace(steps))


def named(name: str) -> Step[Any, Any]:
    """At the top level of `steps.py`: the step that a markdown file or `stretto.toml` defines."""
    if (names := _loading.get(None)) is None:
        raise DefinitionError(
            f'named("{name}") works only while a project loads. Call it at the top level of '
            f"{STEPS_FILE}, and load that file with load_project() rather than by import."
        )
    caller = traceback.extract_stack(limit=2)[0]
    return names.find(name, place_of(caller.filename, caller.lineno).at(None, "named()"))


def _namespace(steps: GivenSteps) -> Namespace:
    names = Namespace()
    pairs = steps.items() if isinstance(steps, Mapping) else ((None, given) for given in steps)
    for key, given in pairs:
        if not isinstance(given, Step):
            if not callable(given) or not (name := key or name_of(given)):
                raise DefinitionError(
                    f"steps= takes steps and named functions, or a dict of them, not {given!r}."
                )
            given = step(name=name)(given)
        names.add(key or given.name, given, Place("steps="))
    return names


def _markdown_files(folder: Path) -> list[Path]:
    """Without notes for people, and without the hidden files of editors and macOS."""
    return [
        path
        for path in sorted(folder.glob("[!.]*.[mM][dD]"))
        if path.name.lower().partition(".")[0] != "readme" and not path.is_dir()
    ]


def _declare(names: Namespace, path: Path, build: Callable[..., Step[Any, Any]]) -> None:
    document = parse_markdown(read_text(path), place_of(path))
    name = _name(document, path.stem)
    mentions = frozenset(words_in(document.fields))
    names.add(name, Pending(partial(build, name, document, names), mentions), document.place)


def _name(document: Document, default: str | None) -> str:
    fields = Fields(document.fields, document.place)
    if default is None:
        fields.need("name")
    return str(fields.values(Options, ["name"]).get("name", default))


def _pool(name: str, entry: PoolSettings, place: Place, names: Namespace) -> Step[Any, Any]:
    agents = [
        agent if ":" in agent and agent not in names else names.find(agent, place)
        for agent in entry.agents
    ]
    return pool(name, agents, capacity=entry.capacity)


def _run_steps_file(root: Path, names: Namespace) -> None:
    package = Package(root)
    module = package.new_module()
    names.python = vars(module)
    names.advice = f" What {STEPS_FILE} defines must stand above the named() call that needs it."
    token = _loading.set(names)
    try:
        package.run(module)
    finally:
        _loading.reset(token)
    for variable, value in names.python_steps().items():
        fix = (
            f"Give `{variable}` a name of its own with using(name=), "
            f"or call the variable `_{variable}` to keep it to this file."
        )
        names.add(value.name, value, _defined_at(value, root), fix)
    for name, place in names.taken_as_fields.items():
        if name in names:
            raise place.which(f'names "{name}" before it is defined.{names.advice}')
    names.advice = ""


def _defined_at(step: Step[Any, Any], root: Path) -> Place:
    code = getattr(getattr(step, "__wrapped__", None), "__code__", None)
    return place_of(code.co_filename, code.co_firstlineno) if code else place_of(root / STEPS_FILE)
