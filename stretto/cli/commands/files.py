"""`stretto files`."""

from itertools import count
from pathlib import Path, PurePosixPath
from typing import Annotated

from cyclopts import Parameter

from stretto.cli.connecting import open_client
from stretto.cli.options import JsonFlag, RunId
from stretto.cli.output import emit, emit_json, emit_table, note
from stretto.core.data.errors import UsageError, suggest
from stretto.core.data.files import File, inside
from stretto.core.data.plain import blob_id


async def files(
    id: RunId,
    /,
    *paths: str,
    out: Annotated[Path | None, Parameter(metavar="DIR")] = None,
    force: bool = False,
    json: JsonFlag = False,
) -> None:
    """List a run's files, or download them.

    Args:
        paths: Only these files.
        out: Download into this folder.
        force: Replace files that are there and differ.
    """
    async with open_client() as client:
        found = _chosen(_apart(await client.handle(id).files()), paths, id)
        if out is not None:
            _check_room(found, out, force)
            for file in found:
                file.save(out)
    if json:
        emit_json(found)
    elif not found:
        note(f"run {id} has no files.")
    elif out is not None:
        emit("\n".join(str(out / file.path) for file in found))
    else:
        rows = [(file.path, f"{file.size:,}", file.media_type, file.source or "") for file in found]
        emit_table(("PATH", "BYTES", "TYPE", "MADE BY"), rows)


def _apart(made: list[File]) -> list[File]:
    """Of several files with one path, the latest keeps it and the others are numbered from 1."""
    versions: dict[str, dict[str, File]] = {}
    for file in made:
        same_path = versions.setdefault(file.path, {})
        same_path.pop(file.blob, None)
        same_path[file.blob] = file
    apart, taken = [], set(versions)
    for path, same_path in versions.items():
        *earlier, latest = same_path.values()
        name = PurePosixPath(path)
        numbered = (str(name.with_name(f"{name.stem}.{n}{name.suffix}")) for n in count(1))
        for file, free in zip(earlier, (n for n in numbered if n not in taken), strict=False):
            taken.add(free)
            apart.append(file.at(free))
        apart.append(latest)
    return apart


def _chosen(found: list[File], paths: tuple[str, ...], id: str) -> list[File]:
    known = {file.path for file in found}
    for path in paths:
        if path not in known:
            raise UsageError(f'run "{id}" has no file "{path}".{suggest(path, known)}')
    return [file for file in found if not paths or file.path in paths]


def _check_room(found: list[File], out: Path, force: bool) -> None:
    """Before anything is written, so that a refusal leaves the folder as it was."""
    targets: dict[Path, File] = {}
    for file in found:
        if targets.setdefault(inside(out, file.path), file).blob != file.blob:
            raise UsageError(f"two of the run's files would both be {out / file.path}.")
    for target, file in targets.items():
        if target.is_dir() or any(p in targets or p.is_file() for p in target.parents):
            raise UsageError(
                f"{out / file.path} can't be written: a folder has its name, or a file that of "
                "its folder. Choose another --out, or name fewer files."
            )
        if target.exists() and not force and not _holds(target, file):
            raise UsageError(
                f"{out / file.path} exists and differs, so nothing was written. "
                "Choose another --out, or replace it with --force."
            )


def _holds(target: Path, file: File) -> bool:
    return target.stat().st_size == file.size and blob_id(target.read_bytes()) == file.blob
