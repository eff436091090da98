"""`stretto check` and `stretto diagram`: what can be said of a project without running it."""

from stretto.cli.connecting import load_steps, step_named
from stretto.cli.failures import BAD_USAGE
from stretto.cli.options import JsonFlag, ProjectFolder
from stretto.cli.output import counted, emit, emit_json, note


def check(*, project: ProjectFolder = None, json: JsonFlag = False) -> int:
    from stretto.project import checks

    loaded = load_steps(project)
    findings = checks.check(loaded)
    errors = sum(finding.severity == "error" for finding in findings)
    if json:
        emit_json({"steps": sorted(loaded.steps), "findings": findings})
    elif findings:
        emit("\n".join(f"{finding.severity}: {finding}" for finding in findings))
    found = f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}"
    note(f"Checked {counted(len(loaded.steps), 'step')}: {found}.")
    return BAD_USAGE if errors else 0


def diagram(name: str, /, *, project: ProjectFolder = None) -> None:
    """Draw a step as Mermaid.

    Args:
        name: An agent, a workflow, or a step in steps.py.
    """
    from stretto.project.diagram import mermaid

    emit(mermaid(step_named(name, load_steps(project))))
