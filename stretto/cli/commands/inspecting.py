"""`stretto calls`, `stretto show --call` and `stretto diff`."""

import io
import json as jsonlib
import shutil
import textwrap

from stretto.cli.connecting import open_client
from stretto.cli.options import JsonFlag, RunId
from stretto.cli.output import (
    command,
    counted,
    dollars,
    emit,
    emit_json,
    emit_table,
    one_line,
    printable,
)
from stretto.cli.views import words
from stretto.client.inspecting.calls import Call
from stretto.client.inspecting.contents import fill_in, listing_of
from stretto.client.inspecting.diffs import Outputs, Side
from stretto.core.data.errors import UsageError
from stretto.core.data.plain import Json

_MOST_ROWS, _MOST_TEXT = 3, 2000
_HEADER = ("CALL", "STEP", "ROW", "BY", "STATUS", "TIME", "TOKENS", "COST")


async def calls(id: RunId, /, *, json: JsonFlag = False) -> None:
    """List every call of a run and its children, made or reused."""
    async with open_client() as client:
        found = await client.handle(id).calls(contents=False)
    if json:
        emit_json([call.model_dump(mode="json", exclude={"request", "response"}) for call in found])
    else:
        emit_table(_HEADER, [_cells(call) for call in found])


async def show_call(id: str, wanted: str, *, json: bool) -> None:
    async with open_client() as client:
        listing = await listing_of(client.connection, id)
        found = [each for name, each in listing.found.items() if name.startswith(wanted)]
        found = [each for each in listing.found.values() if each.call.path == wanted] or found
        if len(found) != 1:
            has = f'{counted(len(found), "call")} for "{wanted}"'
            raise UsageError(f'run "{id}" has {has}. Take an id from: {command("calls", id)}')
        await fill_in(client.connection, id, listing, found)
    call = found[0].call
    if json:
        return emit_json(call)
    emit_table(_HEADER, [_cells(call)])
    parts = dict(call.request or {"request": "The history that held it is gone."})
    messages = parts.pop("messages", [])
    sections = [*parts.items()]
    for message in messages:
        sections += _said(message["role"] + " (error)" * message["is_error"], message)
    sections += _said("answer", call.response or {})
    for title, part in [*sections, ("error", call.error and call.error.message)]:
        if part not in (None, "", [], {}):  # indented, so that no text can pass for a heading
            emit(printable(f"\n{title}\n{textwrap.indent(printable(_text(part)), '    ')}"))
    return None


async def diff(a: RunId, b: RunId, /, *, json: JsonFlag = False) -> None:
    """Compare two runs step by step: what changed, the outputs, cost and time."""
    async with open_client() as client:
        found = await client.diff(a, b)
    if json:
        return emit_json(found)
    rows = [
        (step.path, step.status, *_figures(step.a, step.b), ", ".join(step.changes))
        for step in found.steps
    ]
    rows.append(("in all", "", *_figures(found.a, found.b), ""))
    emit_table(("STEP", "STATUS", "CALLS", "COST", "TIME", "CHANGE IN"), rows)
    paid = " → ".join(dollars(side.paid.cost_usd) for side in (found.a, found.b))
    emit(f"\nWithout the reused calls: {paid}")
    shown = []
    for step in found.steps:
        shown += (some := step.outputs[:_MOST_ROWS])
        for each in some:
            _side_by_side(step.path + (f", row {each.row}" if each.row else ""), each, a, b)
        if more := len(step.outputs) - len(some):
            emit(f"\n{counted(more, 'more row')} with another output: see --json.")
    if found.outputs.a != found.outputs.b and found.outputs not in shown:
        _side_by_side("the result", found.outputs, a, b)
    return None


def _cells(call: Call) -> tuple[str, ...]:
    status = "reused" if call.reused else call.status + f" (try {call.tries})" * (call.tries > 1)
    time = words.duration(call.duration_ms / 1000)
    used = words.tokens(call.usage), words.cost(call.usage)
    return call.id, call.path, call.row or "", call.model or call.kind, status, time, *used


def _said(title: str, said: Json) -> list[tuple[str, Json]]:
    body = said.get("text") or (said.get("output", said.get("summary")))
    lists = ("tool_requests", "tool_calls", "files", "problems")
    return [(title, body), *((f"{title}: {name}", said.get(name)) for name in lists)]


def _text(part: Json) -> str:
    return part if isinstance(part, str) else jsonlib.dumps(part, indent=2, ensure_ascii=False)


def _figures(*sides: Side) -> list[str]:
    def of(side: Side) -> tuple[str, str, str]:
        time = words.duration(side.duration_ms / 1000)
        count = f"{side.calls:,}" + f" ({side.reused:,} reused)" * bool(side.reused)
        return count, dollars(side.usage.cost_usd), time

    return [" → ".join(pair) for pair in zip(*map(of, sides), strict=True)]


def _side_by_side(title: str, outputs: Outputs, *ids: str) -> None:
    """Long outputs are shown from a little before their first difference."""
    from rich import box, console, table, text

    both = ["" if each is None else _text(each) for each in (outputs.a, outputs.b)]
    alike = next(
        (at for at, (x, y) in enumerate(zip(*both, strict=False)) if x != y), min(map(len, both))
    )
    start = max(0, alike - _MOST_TEXT // 4)
    end = start + _MOST_TEXT
    cells = ["…" * bool(start) + each[start:end] + "…" * (len(each) > end) for each in both]
    columns = (table.Column(text.Text(printable(id)), ratio=1, overflow="fold") for id in ids)
    grid = table.Table(*columns, box=box.SQUARE, expand=True)
    grid.add_row(*(text.Text(printable(cell)) for cell in cells))
    page, width = io.StringIO(), shutil.get_terminal_size((100, 0)).columns
    console.Console(file=page, width=width, color_system=None).print(grid)
    emit(f"\n{one_line(title)}\n{page.getvalue()}")
