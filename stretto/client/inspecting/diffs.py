"""Two runs, step by step."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from stretto.client.connection import Connection
from stretto.client.inspecting.calls import Found, Listing
from stretto.client.inspecting.contents import hidden, listing_of, secrets_of
from stretto.core.data.plain import Data, Json
from stretto.core.data.usage import Usage

_Use = tuple[str | None, str, int]
"""One run of a step: its row, the nearest span that both runs have, and its number under that."""
_Uses = dict[_Use, list[Found]]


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
    secrets, paths = secrets_of(connection), dict[str, tuple[_Uses, _Uses]]()
    for side, run in enumerate(runs):
        for (path, use), calls in _uses(run, runs[1 - side]):
            paths.setdefault(path, ({}, {}))[side][use] = calls
    afresh, steps = runs[0].start.request.redo != runs[1].start.request.redo, []
    for path, (old, new) in paths.items():
        pairs = [(old[use][0], new[use][0]) for use in old if use in new]
        changes = list({name: None for pair in pairs for name in _changes(*pair, afresh)})
        rows = {use: calls[0].call.row for use, calls in (old | new).items()}
        ends = ([row, _output(old.get(use)), _output(new.get(use))] for use, row in rows.items())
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


def _uses(run: Listing, other: Listing) -> Iterator[tuple[tuple[str, _Use], list[Found]]]:
    """A step may run many times, in a flow or a loop, and in another order each time."""
    by_span: dict[str, list[Found]] = {}
    for each in run.found.values():
        by_span.setdefault(each.span, []).append(each)
    seen = Counter[object]()
    for span, calls in by_span.items():
        shared, call = span, calls[0].call
        while shared and shared not in other.spans:
            shared = run.spans.get(shared, "")
        row = None if run.row_of(shared) == call.row else call.row  # it may have been renumbered
        seen[place := (call.path, row, shared)] += 1
        yield (call.path, (row, shared, seen[place])), calls


def _side(found: list[Found]) -> Side:
    calls = [each.call for each in found]
    paid = sum((call.usage for call in calls if not call.reused), Usage())
    return Side(
        calls=len(calls),
        reused=sum(call.reused for call in calls),
        usage=sum((call.usage for call in calls if call.reused), paid),
        paid=paid,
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
