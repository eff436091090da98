"""Claude Code and Codex work on copies of a repository. The first patch to pass its check wins.

    python race.py REPO "Fix the login test" "pytest -q"

It needs `claude-agent-acp` and `codex-acp`. They run commands without asking, and the check runs
their code, so use a machine or container where that is safe. It writes `changes.patch` here.
"""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from stretto import AcpAgent, Agent, Result, RunFailed, Settings, connect, race


async def main(repo: str, task: str, check: str) -> None:
    def passes(result: Result[str]) -> bool:
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(repo, copy, symlinks=True, dirs_exist_ok=True)
            patch, command = result.files[0].read_bytes(), f"git apply && ({check})"
            done = subprocess.run(command, shell=True, cwd=copy, input=patch, capture_output=True)
        return done.returncode == 0

    claude = Agent("claude", model="acp:claude", instructions=f"Make `{check}` pass.")
    codex = claude.using(name="codex", model="acp:codex")
    fix = race("fix", [claude, codex], accept=passes, timeout=1800)

    isolated = AcpAgent(workspace=Path(repo).resolve(), isolate="worktree", permission="allow")
    async with connect(settings=Settings(acp={"claude": isolated, "codex": isolated})) as client:
        try:
            result = await client.run(fix, task)
        except RunFailed as failure:
            sys.exit(str(failure))
    for attempt in result.attempts:
        print(f"{attempt.step}: {attempt.outcome}")
    print(f"Apply it in {repo}: git apply {result.files[0].save('.')}")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
