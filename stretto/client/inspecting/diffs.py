"""Two runs, step by step."""

import asyncio
from typing import Literal

from stretto.client.connection import Connection
from stretto.client.inspecting.calls import Found, Listing
from stretto.client.inspecting.contents import hidden, listing_of, secrets_of
from stretto.core.data.plain import Data, Json
from stretto.core.data.usage import Usage

_Rows = dict[str | None, list[Found]]


class Side(Data):
    """One run's calls. `usage` and `duration_ms` add up all, and `paid` those not reused."""

    calls: int
    reused: int
    usage: Usage
    paid: Usage
    duration_ms: int


class Outputs(Data):
    """What the last call gave in each run: its output, `{"error": ...}`, or None without a call."""

    row: str | None
    a: Json
    b: Json


class StepDiff(Data):
    """`changes` names what its calls depended on that differs. `outputs` has only unequal ones."""

    path: str
    status: Literal["same", "changed", "added", "removed"]
    changes: list[str]
    a: Side
    b: Side
    outputs: list[Outputs]


class Diff(Data):
    """Two runs: in all, and by each step that made calls."""

    a: Side
    b: Side
    outputs: Outputs
    steps: list[StepDiff]


async def diff_of(connection: Connection, a: str, b: str) -> Diff:
    runs = await asyncio.gather(listing_of(connection, a), listing_of(connection, b))
    secrets, paths = secrets_of(connection), dict[str, tuple[_Rows, _Rows]]()
    for side, run in enumerate(runs):
        for each in run.found.values():
            paths.setdefault(each.call.path, ({}, {}))[side].setdefault(each.call.row, []).append(
                each
            )
    afresh, steps = runs[0].start.request.redo != runs[1].start.request.redo, []
    for path, (old, new) in paths.items():
        pairs = [(old[row][0], new[row][0]) for row in old if row in new]
        changes = list({name: None for pair in pairs for name in _changes(*pair, afresh)})
        ends = ([row, _output(old.get(row)), _output(new.get(row))] for row in old | new)
        unequal = hidden(secrets, [each for each in ends if each[1] != each[2]])
        status = "changed" if changes or unequal else "same"
        steps.append(
            StepDiff(
                path=path,
                status="added" if not old else "removed" if not new else status,
                changes=changes,
                a=_side([each for calls in old.values() for each in calls]),
                b=_side([each for calls in new.values() for each in calls]),
                outputs=[Outputs(row=row, a=x, b=y) for row, x, y in unequal],
            )
        )
    x, y = (hidden(secrets, _ending(run)) for run in runs)
    one, other = (_side(list(run.found.values())) for run in runs)
    return Diff(a=one, b=other, outputs=Outputs(row=None, a=x, b=y), steps=steps)


def _side(found: list[Found]) -> Side:
    calls = [each.call for each in found]
    return Side(
        calls=len(calls),
        reused=sum(call.reused for call in calls),
        usage=sum((call.usage for call in calls), Usage()),
        paid=sum((call.usage for call in calls if not call.reused), Usage()),
        duration_ms=sum(call.duration_ms for call in calls),
    )


def _changes(a: Found, b: Found, afresh: bool) -> list[str]:
    """Of a step's first calls. Its later ones differ because those did."""
    old, new = a.outcome.depends, b.outcome.depends
    if old and new:
        names = [name for name in old | new if old.get(name) != new.get(name)]
    else:  # format 1 recorded none
        names = ["its model"] * (a.call.model != b.call.model)
    # A function's input is in its key, and so is the wish to run it afresh.
    return names + ["its input"] * (a.call.kind != "model" and a.key != b.key and not afresh)


def _output(calls: list[Found] | None) -> Json:
    if not calls:
        return None
    outcome = calls[-1].outcome
    if outcome.error or outcome.value is None:
        return {"error": outcome.error.message if outcome.error else "it has not ended."}
    output = outcome.value.get("output")
    return outcome.value.get("text") if output is None else output


def _ending(run: Listing) -> Json:
    if run.result is None:
        return None
    return {"error": run.result.error.message} if run.result.error else run.result.output
