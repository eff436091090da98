"""`stretto export`, `replay`, `delete` and `prune`."""

from __future__ import annotations

import os
import re
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from stretto.cli.connecting import load, open_client
from stretto.cli.options import JsonFlag, ProjectFolder, RunId
from stretto.cli.output import command, counted, emit, emit_json, note
from stretto.core.data.errors import UsageError

if TYPE_CHECKING:
    from stretto.client.archive.deleting import Deleted

SUFFIX = ".stretto"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}

Grace = Annotated[str, Parameter(metavar="AGE", help="Keep blobs written this lately.")]
_GRACE = "15m"


async def export(
    id: RunId,
    /,
    *,
    out: Annotated[Path | None, Parameter(name=("--out", "--output", "-o"), metavar="FILE")] = None,
    json: JsonFlag = False,
) -> None:
    """Write a run's histories and blobs to one file, for `resume` or `replay` elsewhere.

    Args:
        out: Where to write it. Default: ID.stretto in the current folder.
    """
    out = out or Path(re.sub(r"[^\w.-]|^[.-]", "_", id) + SUFFIX)
    async with open_client() as client:
        manifest = await client.export(id, out)
    counts = {"workflows": len(manifest.workflows), "blobs": len(manifest.blobs)}
    if manifest.missing:
        note(
            f"The file lacks {counted(len(manifest.missing), 'blob')} that the store doesn't have, "
            f"such as {manifest.missing[0]}. Check STRETTO_BLOBS."
        )
    if json:
        emit_json({"id": id, "file": str(out), **counts, "missing": manifest.missing})
    else:
        emit(str(out))


async def replay(id: str, /, *, project: ProjectFolder = None, json: JsonFlag = False) -> int:
    """Check that today's code takes the course that a run took. Calls no model.

    Args:
        id: The run's id, or a file from `stretto export`, which needs no server.
    """
    from stretto.client.replay import replay_export

    loaded = load(project)
    if id.endswith(SUFFIX) or os.path.isfile(id):
        found = await replay_export(id, loaded.steps)
    else:
        async with open_client(loaded) as client:
            found = await client.replay(id)
    for workflow in found.skipped:
        note(f"Skipped {workflow}: its code is not in this project.")
    for divergence in found.divergences:
        note(f"run {found.id} diverges {divergence}")
    if found.divergences:
        note(
            "  An open run like it would fail on this code; `stretto resume` carries it on.\n"
            "  If the code is unchanged, move clocks, randomness and I/O out of flows, into steps."
        )
    if json:
        emit_json(found)
    elif not found.divergences:
        emit(f"run {found.id} replays as recorded ({counted(found.replayed, 'workflow')}).")
    return int(bool(found.divergences))


async def delete(
    id: RunId = "",
    /,
    *,
    conversation: Annotated[str | None, Parameter(metavar="NAME")] = None,
    grace: Grace = _GRACE,
    json: JsonFlag = False,
) -> None:
    """Delete a run that has ended, with its earlier tries, its children and its own blobs.

    Args:
        conversation: Delete this conversation instead: its transcript and all its turns.
    """
    if bool(id) == bool(conversation):
        raise UsageError("give either a run's id or --conversation NAME.")
    recent = _age(grace)
    async with open_client() as client:
        delete = (
            client.conversation(conversation).delete if conversation else partial(client.delete, id)
        )
        _report(await delete(grace=recent), "Deleted", json=json)


async def prune(
    *,
    older_than: Annotated[str, Parameter(metavar="AGE")],
    grace: Grace = _GRACE,
    dry_run: bool = False,
    json: JsonFlag = False,
) -> None:
    """Delete the runs that ended long ago, of all projects, and every blob that nothing needs.

    Args:
        older_than: Such as 30d, 12h or 2w.
        dry_run: List what would go, and delete nothing.
    """
    age, recent = _age(older_than), _age(grace)
    async with open_client() as client:
        deleted = await client.prune(age, grace=recent, dry_run=dry_run)
    if dry_run and deleted.runs and not json:
        emit("\n".join(deleted.runs))
    _report(deleted, "Would delete" if dry_run else "Deleted", json=json)


def _age(text: str) -> timedelta:
    if not (found := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text.strip())):
        raise UsageError(f'"{text}" is not an age. Give a number and s, m, h, d or w, as in 30d.')
    return timedelta(**{_UNITS[found[2]]: float(found[1])})


def _report(deleted: Deleted, did: str, *, json: bool) -> None:
    for user in deleted.unreadable:
        note(f"All blobs were kept, since the store is also used by {user}.")
    for name in deleted.conversations[:5]:
        erase = command("delete", "--conversation", name)
        note(f'The conversation "{name}" keeps what was said in its turns. To erase that: {erase}')
    if deleted.spared:
        note(
            f"Kept {counted(deleted.spared, 'recent blob')}, which a later `stretto prune` removes."
        )
    if json:
        emit_json(deleted)
    else:
        emit(f"{did} {counted(len(deleted.runs), 'run')} and {counted(deleted.blobs, 'blob')}.")
