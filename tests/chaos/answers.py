"""What the scripted models say, and so what each shape of project/steps.py must give."""

import json
from pathlib import Path

from stretto.testing import Use

PROJECT = Path(__file__).parent / "project"

# Each takes the input, and gives the outputs that are right.
SHAPES = {
    "pipeline": lambda x: {f"c(a({x})+b({x}))"},
    "flow": lambda x: {f"c(a({x}.1)+a({x}.2)+b({x}))"},
    "graph": lambda x: {f"c(b(a({x}))+a(a({x})))"},
    "loop": lambda x: {f"a(a(a({x})))"},
    "failover": lambda x: {f"c(a({x}))"},
    "race": lambda x: {f"c(a({x}))", f"c(slow({x}))"},
    "cascade": lambda x: {f"c(b({x}))"},
    "tools": lambda x: {f"c(got {x.upper()})"},
    "delegation": lambda x: {f"c(got a({x}))"},
    "background": lambda x: {f"c(got b({x}))"},
    "map": lambda x: {
        f"c({'+'.join(f'a({x}.{n})' for n in range(300 if x.startswith('wide') else 4))})"
    },
}
# With the shapes that act, of which tests/recorded/ has no runs.
MIX = SHAPES | {
    "approvals": lambda x: {f"c(pay(gated(a({x}))))"},
    "denial": lambda x: {f"c(refused {x})"},
    "effects": lambda x: {f"post(c(got post({x})))"},
}


def task_of(request):
    return next(message.text for message in request.messages if message.role == "user")


def answer(request):
    """`model(prompt)`. A model named `uses-x` calls that tool until it has its result."""
    task, tool = task_of(request), request.model.partition("uses-")[2]
    if not tool:
        return f"{request.model}({task})"
    wanted = task.upper() if tool == "shout" else f"{tool}({task})"
    if any(wanted in message.text for message in request.messages[1:]):
        return f"got {wanted}"
    if tool == "pay" and request.tool_results:
        return f"refused {task}"
    if '"started"' in request.messages[-1].text:
        return "waiting"
    return Use(tool, json.dumps({"input" if tool in ("a", "b") else "text": task}))
