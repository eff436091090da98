"""A private copy of a git work tree, and the patch of what an agent changed in it.

`git worktree add` would write to the user's repository and share its branches and stash. These
copies only borrow its objects.
"""

import asyncio
import os
import shutil
from contextlib import suppress
from pathlib import Path

from stretto.core.data.errors import StepError


class Worktree:
    def __init__(self, copy: Path, ledger: Path, place: str) -> None:
        """`ledger` becomes our own git folder, since the agent can rewrite the one in `copy`."""
        self._copy, self._ledger, self._place = copy, ledger, place
        self._ours = {"GIT_DIR": str(ledger), "GIT_WORK_TREE": str(copy)}
        self._base = ""

    async def fill(self, source: Path) -> Path:
        """Copies what git doesn't ignore, committed or not. Returns where `source` is in it."""
        asked = ["--show-object-format", "--show-toplevel", "--path-format=absolute"]
        for name in ("objects", "index", "shallow"):
            asked += ["--git-path", name]
        hashing, top, objects, index, shallow = await self._lines(source, "rev-parse", *asked)
        init = "init", "-q", "--template=", f"--object-format={hashing}"
        await self._git(self._copy, *init, "--bare", str(self._ledger))
        await self._git(self._copy, *init)
        for folder in (self._ledger, self._copy / ".git"):
            (folder / "objects/info/alternates").write_text(objects + "\n")
            with suppress(FileNotFoundError):
                shutil.copy(shallow, folder)

        draft = self._ledger / "their-index"
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.copy2, index, draft)
        aside = {"GIT_INDEX_FILE": str(draft), "GIT_OBJECT_DIRECTORY": f"{self._ledger}/objects"}
        await self._git(Path(top), "add", "-A", **aside)
        [self._base] = await self._lines(Path(top), "write-tree", **aside)
        await self._git(self._copy, "read-tree", "-u", "--reset", self._base, **self._ours)
        for head in await self._lines(source, "rev-parse", "--revs-only", "HEAD"):
            await self._git(self._copy, "reset", "-q", head)

        within = self._copy / source.resolve().relative_to(Path(top).resolve())
        within.mkdir(parents=True, exist_ok=True)
        return within

    async def patch(self) -> bytes:
        """For `git apply` in the source, new and binary files included."""
        await self._git(self._copy, "add", "-A", **self._ours)
        diff = "diff-index", "--cached", "--binary", self._base
        return await self._git(self._copy, *diff, **self._ours)

    async def _lines(self, folder: Path, *arguments: str, **env: str) -> list[str]:
        return os.fsdecode(await self._git(folder, *arguments, **env)).splitlines()

    async def _git(self, folder: Path, *arguments: str, **env: str) -> bytes:
        if not shutil.which("git"):
            raise StepError(f"`isolate` under {self._place} needs git. Install it.", "config")
        # A worker started by a git hook has variables that point at the user's own index.
        inherited = {name: text for name, text in os.environ.items() if not name.startswith("GIT_")}
        git = await asyncio.create_subprocess_exec(
            *("git", "-c", "core.splitIndex=false", "-c", "core.fsmonitor=false"),
            *("-c", f"core.hooksPath={os.devnull}", *arguments),
            cwd=folder,
            env=inherited | env,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            output, complaint = await git.communicate()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                git.kill()
            await git.wait()
            raise
        if git.returncode:
            said = complaint.decode(errors="replace")[-500:]
            raise StepError(
                f"`isolate` under {self._place} needs `workspace` to be in a sound git repository. "
                f"In {folder}, git {arguments[0]} said: {said}",
                "config",
            )
        return output
