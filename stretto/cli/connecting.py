"""Loading the project and opening a client, as every command does it."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stretto.cli.output import reserve_stdout
from stretto.core.data.errors import UsageError, suggest

if TYPE_CHECKING:
    from stretto.client.client import Client
    from stretto.core.steps.step import Step
    from stretto.project import Project


def folder_of(project: Path | None) -> Path:
    return (project or Path()).expanduser().resolve()


def load(project: Path | None) -> Project:
    """The project of `--project`. Its code may print, so from here on write with `emit`."""
    from stretto.project import load_project

    reserve_stdout()
    return load_project(folder_of(project))


def load_steps(project: Path | None) -> Project:
    """Like `load`, for a command that can do nothing in a folder without steps."""
    loaded = load(project)
    if not loaded.steps:
        raise UsageError(
            f"{loaded.folder} has no steps. Go to your project's folder, name it with --project, "
            "or write one here: stretto init"
        )
    return loaded


def step_named(name: str, project: Project) -> Step[Any, Any]:
    if name not in project.steps:
        hint = suggest(name, project.steps) or " Name the right folder with --project."
        raise UsageError(f'"{name}" is not a step of {project.folder}.{hint}')
    return project.steps[name]


def load_for(name: str, project: Path | None, task_queue: str | None) -> Project | None:
    """Standing workers have their own definitions, so with a task queue none are needed here."""
    if loaded := None if task_queue else load_steps(project):
        step_named(name, loaded)
    return loaded


@asynccontextmanager
async def open_client(
    project: Project | None = None,
    task_queue: str | None = None,
    *,
    named: Path | None = None,
    detach: bool = False,
    metrics: str | None = None,
) -> AsyncIterator[Client]:
    """Without a project it reads none of the user's files, so a broken one is no obstacle.

    `named` is `--project`. With `detach`, runs go to the project's standing workers.
    """
    from stretto.client.opening import connect
    from stretto.client.projects import Owner
    from stretto.core.data.settings import Settings

    own: dict[str, Any] = {"settings": Settings()}
    if project:
        own = {"steps": project.steps, "settings": project.settings, "deps": project.deps}
        task_queue = Owner.of(project.settings).queue if detach else task_queue
    async with connect(task_queue=task_queue, metrics=metrics, **own) as client:
        client.launcher.ownership.moved = named is not None
        yield client
