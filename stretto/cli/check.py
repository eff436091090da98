"""`stretto check` and `stretto diagram`: what can be said of a project without running it."""

from stretto.cli.connecting import load, step_named
from stretto.cli.failures import BAD_USAGE
from stretto.cli.options import JsonFlag, ProjectFolder
from stretto.cli.output import counted, emit, emit_json, note


def check(*, project: ProjectFolder = None, json: JsonFlag = False) -> int:
    from stretto.project import checks

    loaded = load(project)
    findings = checks.check(loaded)
    return 0


def diagram(name: str, /, *, project: ProjectFolder = None) -> None:
    """Draw a step as Mermaid.

    Args:
        name: An agent, a workflow, or a step in steps.py.
    """
    from stretto.project.diagram import mermaid

    emit(mermaid(step_named(name, load(project))))
