"""The folder that an agent works in: what goes in before its turn, and what comes out after."""

import asyncio
import os
import shutil
import stat
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from stretto.activities.acp.catalog import BUILT_IN
from stretto.activities.acp.process import AgentProcess
from stretto.activities.acp.worktree import Worktree
from stretto.activities.runtime.call import Call
from stretto.core.data.errors import DefinitionError, StepError
from stretto.core.data.files import File, inside

PATCH = "changes.patch"


class Workspace:
    def __init__(self, folder: Path, call: Call, tree: Worktree | None, *, empty: bool) -> None:
        self.folder = folder
        self._call, self._tree, self._empty = call, tree, empty
        self._aside: Path | None = None
        self._before: dict[str, object] = {}

    async def place(self, files: list[File], agent: str) -> dict[str, File]:
        """Writes the input files, and returns them by their paths in the folder."""
        placed = {}
        for file in {file.path: file for file in files}.values():
            try:
                target = await asyncio.to_thread(self._place, file, agent)
            except OSError as error:
                raise StepError(
                    f"the input file {file.path} can't be written to {self.folder}: "
                    f"{error.strerror}. Give it another path, or use another workspace.",
                    "invalid_input",
                ) from None
            placed[target.relative_to(self.folder).as_posix()] = file
        return placed

    def expect(self, outputs: list[str]) -> None:
        """From now on, only a file that gets written counts as one of these outputs."""
        self._before = {path: self._stamp(path) for path in outputs}

    def missing(self) -> list[str]:
        return [path for path, old in self._before.items() if self._stamp(path) in (None, old)]

    async def collect(self) -> list[File]:
        """The outputs, and the patch of an isolated tree, stored."""
        files = [
            await asyncio.to_thread(File.from_path, inside(self.folder, path), path)
            for path in self._before
        ]
        if self._tree:
            await asyncio.to_thread(self.remove_inputs)
            files.append(File.from_bytes(PATCH, await self._tree.patch(), "text/x-diff"))
        return [await self._call.store(file) for file in files]

    def remove_inputs(self) -> None:
        if self._aside:
            shutil.rmtree(self._aside, ignore_errors=True)

    def _place(self, file: File, agent: str) -> Path:
        if self._empty and not _could_configure(file.path, agent):
            target = file.save(self.folder)
            os.utime(target, (0, target.stat().st_mtime - 2))  # so that a prompt rewrite shows
            return target
        if self._stamp(file.path):
            own = inside(self.folder, file.path)
            if own.stat().st_size == file.size and own.read_bytes() == file.read_bytes():
                return own
        self._aside = self._aside or Path(tempfile.mkdtemp(prefix="inputs-", dir=self.folder))
        return file.save(self._aside)

    def _stamp(self, path: str) -> object:
        """What changes when the file is written. None unless it is a plain file in the folder."""
        try:
            found = inside(self.folder, path).stat()
        except OSError, RuntimeError, DefinitionError:  # RuntimeError: a loop of links
            return None
        if not stat.S_ISREG(found.st_mode):
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns


def _could_configure(path: str, agent: str) -> bool:
    """Agents take commands and permissions from files like .mcp.json and opencode.json."""
    return path.partition("/")[0].partition(".")[0].lower() in ("", agent.lower(), *BUILT_IN)


@asynccontextmanager
async def open_workspace(
    process: AgentProcess, call: Call, *, warm: bool
) -> AsyncIterator[Workspace]:
    """Afterwards, nothing of this turn is left in the folder of a process that stays `warm`."""
    choice = process.choice
    configured = choice.settings.workspace
    source = (call.services.settings.folder / (configured or Path()).expanduser()).resolve()
    if configured and not source.is_dir():
        raise StepError(
            f"`workspace` under {choice.section} is {source}, which is not a folder. Create it.",
            "config",
        )
    ledger = process.scratch / "ledger"
    if choice.settings.isolate:
        tree = Worktree(process.folder, ledger, choice.section)
        workspace = Workspace(await tree.fill(source), call, tree, empty=False)
    else:
        workspace = Workspace(
            source if configured else process.folder, call, None, empty=not configured
        )
    try:
        yield workspace
    finally:
        await asyncio.to_thread(workspace.remove_inputs)
    if warm and not await asyncio.to_thread(_clear, process.folder, ledger):
        process.lost = True


def _clear(folder: Path, ledger: Path) -> bool:
    """Whether it is all gone."""
    try:
        for entry in [*folder.iterdir(), ledger]:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
    except OSError:
        return False
    return True
