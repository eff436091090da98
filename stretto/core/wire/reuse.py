"""What decides whether a resume reuses a call: what it depended on, and which effects were made."""

import shlex
from collections.abc import Iterable
from typing import Literal

from stretto.core.data.errors import ErrorInfo
from stretto.core.data.plain import Data, Json, digest
from stretto.core.wire.plans import NamedTool

Depends = dict[str, str]
"""A digest of each thing that could change a call's answer, by its name."""
BASE_URL = "its base URL"
OWN_CODE = "its code"

STEP, ROW, ROUND = "\n", "\t", "\v"
"""No name has these. A site has STEP before each label; the others start a row's or a round's."""


def short(*parts: Json) -> str:
    return digest(*parts)[:8]


class Needs(Data):
    """What a call depends on, as far as workflow code knows."""

    depends: Depends = {}
    subjects: list[str] = []
    """`code:NAME` or `model:NAME`, which the worker looks into. The first is what is called."""
    context: str = ""
    """A digest of `context=`."""
    read_only: bool = True
    """Otherwise the first subject says whether the call is an effect. Without one, it is."""


class Basis(Data):
    """What a subject, or a whole call, depends on today."""

    depends: Depends = {}
    effect: bool = False
    known: bool = True
    """False where this worker lacks some of the code, and so can't tell what that depends on."""

    @staticmethod
    def of(needs: Needs, subjects: Iterable[Basis]) -> Basis:
        found, depends = list(subjects), dict(needs.depends)
        for number, each in enumerate(found):
            for name, value in each.depends.items():
                depends[f"{name} ({number + 1})" if name in depends else name] = value
        effect = not needs.read_only and (not found or found[0].effect)
        return Basis(depends=depends, effect=effect, known=all(each.known for each in found))

    def differences(self, then: Depends) -> list[str]:
        """Format 1 recorded none: its keys hold what they can of them."""
        names = {**self.depends, **then} if self.known else self.depends
        return [name for name in names if then and self.depends.get(name) != then.get(name)]


class Lookup(Data):
    """Asks the worker for today's definitions: a `Basis` for each subject, and a tool's plan."""

    subjects: list[str] = []
    context: str = ""
    tool: NamedTool | None = None
    asker: str = ""
    """The workflow's run id, since equal calls of one lineage are joined on a worker."""


class Place(Data):
    """Where in a run something happens, whatever its input."""

    site: str = ""
    """Like a path, with rows and rounds. It ends at the `actor`."""
    actor: str | None = None
    """The key of the outermost agent around it in this workflow, which answers for its effects."""
    within: dict[str, int] = {}
    """The agents and flows around it, by key. A flow has the number of its last failure."""
    redone: int = 0
    """How often it was asked to run afresh."""

    @property
    def path(self) -> str:
        return "/".join(each for each in self.site.split(STEP) if each[:1] not in ("", ROW, ROUND))

    @property
    def repeats(self) -> bool:
        return ROW in self.site or ROUND in self.site

    @property
    def rows(self) -> list[str]:
        """The rows and rounds that it is in, whichever map or loop they are of."""
        labels = self.site.split(STEP)
        return [each[7:] or each for each in labels if each[:1] in (ROW, ROUND)]

    def below(self, label: str) -> Place:
        if self.actor:
            return self
        return self.model_copy(update={"site": self.site + STEP + label})


Action = Literal["redo", "keep"]


class Choices(Data):
    """What a person said about steps that have changed since they acted."""

    steps: dict[str, Action] = {}
    """By a step's name or path."""
    new: list[str] = []
    """Those that were named for this very run."""
    stamp: str = ""
    """The definitions that they were made under. They lapse with the next edit."""

    def about(self, path: str) -> tuple[Action | None, str]:
        """The choice for the innermost step around `path` that has one, and that step."""
        ends = {
            found + len(step): (action, step)
            for step, action in self.steps.items()
            if (found := f"/{path}/".rfind(f"/{step}/")) >= 0
        }
        return ends[max(ends)] if ends else (None, "")


class Change(Data):
    """Why a run may not go on unasked."""

    path: str
    reason: str
    can_keep: bool = True


def changed_error(run: str, changes: list[Change]) -> ErrorInfo:
    first = list({change.path: change for change in reversed(changes)}.values())[::-1]

    def command(flag: str, some: Iterable[Change]) -> str:
        flags = [word for change in some for word in (flag, change.path)]
        return shlex.join(["stretto", "resume", run, *flags])

    message = " ".join(f'"{change.path}" {change.reason}.' for change in first)
    message += f"\n  To do it again, or all the same: {command('--redo', first)}"
    if kept := [change for change in first if change.can_keep]:
        message += f"\n  To go on with the recorded result: {command('--keep', kept)}"
    return ErrorInfo(kind="changed", message=message, step=first[0].path)


class PlannedStep(Data):
    """What a resume would do with a step. It is `unknown` behind one that runs or has changed."""

    path: str
    action: Literal["reuse", "unknown", "run", "changed"]
    reason: str = ""


class Rehearsal(Data):
    """What a resume would do. It has a `result` if it would complete without making a call."""

    steps: list[PlannedStep] = []
    result: Json = None
