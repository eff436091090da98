"""A shape that only the table knows gets its markdown form, its diagram and its checks."""

import subprocess
import sys

SCRIPT = """
from __future__ import annotations
from pathlib import Path
from typing import Literal
from stretto.core.steps.step import Step
from stretto.core.wire.plans import Options, Plan
from stretto.workflows.shapes.table import BUILT

class VotePlan(Options):
    kind: Literal["vote"]
    voters: list[Plan]
    tie: Plan | None = None
    quorum: int = 1

def vote(name, voters, *, tie=None, quorum=1):
    plans = {"voters": [voter.plan for voter in voters], "tie": tie and tie.plan}
    return Step(VotePlan(kind="vote", name=name, quorum=quorum, **plans))

BUILT["vote"] = VotePlan, vote, None

from stretto import Agent, Project, Settings, parse_workflow
from stretto.project.checks import check
from stretto.project.diagram import mermaid

a, b = Agent("a", model="nowhere:a"), Agent("b", model="nowhere:b")
made = parse_workflow("---\\nname: w\\nvote: [a, b]\\ntie: a\\nquorum: 2\\n---", [a, b])
assert made.plan == vote("w", [a, b], tie=a, quorum=2).plan
assert "vote w" in mermaid(made) and "nowhere:b" in mermaid(made)
found = check(Project(Path(), Settings(), {"w": made}, {"w": "w.md"}))
assert "nowhere" in found[0].message
"""


def test_one_registration_is_enough():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
