"""The table of commands.

A command is a function, sync or async, that returns its exit status or None. Its module is
imported only when it runs. It writes with `stretto.cli.output` and raises Stretto's errors.
"""

from cyclopts import App, Group, Parameter

_COMMANDS = {
    "Start here": [
        ("demo", "demo:demo", "Run the bundled review pipeline. Needs no key."),
        ("init", "init:init", "Write a starter project."),
    ],
    "Run": [
        ("run", "run:run", "Run a step of the project."),
        ("chat", "chat:chat", "Talk with a step of the project."),
        ("resume", "resume:resume", "Carry on a run, reusing every finished call."),
        ("fork", "resume:fork", "Try an edit or another model on a copy of a run."),
        ("cancel", "cancel:cancel", "Cancel a run, or a race in it."),
        ("approvals", "approvals:approvals", "List the requests that a run waits on."),
        ("approve", "approvals:approve", "Approve a request."),
        ("deny", "approvals:deny", "Deny a request."),
        ("answer", "approvals:answer", "Answer a question."),
        ("send", "approvals:send", "Tell a run's agent something."),
    ],
    "Look": [
        ("runs", "runs:runs", "List runs."),
        ("show", "show:show", "Show a run's steps as a timeline, with their cost."),
        ("calls", "inspecting:calls", "List a run's calls, made or reused."),
        ("diff", "inspecting:diff", "Compare two runs, step by step."),
        ("watch", "show:watch", "Print a run's events as they happen."),
        ("files", "files:files", "List or download a run's files."),
    ],
    "Improve": [
        ("eval", "evaluating.commands:evaluate", "Score a step on cases, or compare models."),
        ("tune", "evaluating.commands:tune", "Find a cascade's cheapest safe thresholds."),
    ],
    "Project": [
        ("check", "check:check", "Find faults in the project before anything is spent."),
        ("diagram", "check:diagram", "Draw a step as Mermaid."),
    ],
    "Operate": [
        ("worker", "worker:worker", "Serve the project on a task queue."),
        ("export", "archive:export", "Write a run and its blobs to one file."),
        ("replay", "archive:replay", "Check a recorded run against today's code."),
        ("delete", "archive:delete", "Delete a run or a conversation, and its blobs."),
        ("prune", "archive:prune", "Delete old runs and unused blobs."),
        ("server", "server:server", "Start, inspect or stop the local Temporal server."),
        ("key", "encryption:key", "Print a new encryption key."),
        ("codec", "encryption:codec", "Let a cluster's web UI show large and sealed payloads."),
        ("completion", "completion:completion", "Print a shell's completion script."),
    ],
}


def _version() -> str:
    from importlib.metadata import version

    return version("stretto")


def _shown(default: object) -> str | None:
    return str(default) if default else None


app = App(
    name="stretto",
    help="Durable multi-agent workflows on Temporal.",
    help_format="plaintext",
    version=_version,
    default_parameter=Parameter(negative=(), json_list=False, show_default=_shown),
    print_error=False,
    exit_on_error=False,
)

for _title, _rows in _COMMANDS.items():
    _group = Group.create_ordered(_title)
    for _place, (_name, _function, _help) in enumerate(_rows):
        app.command(
            f"stretto.cli.commands.{_function}", _name, help=_help, group=_group, sort_key=_place
        )
for _flag in ("--help", "--version"):
    app[_flag].group = _group
