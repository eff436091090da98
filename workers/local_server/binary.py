"""Finds the `temporal` program, or installs conda-forge's."""

import asyncio
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stretto.core.data.errors import ServerError

_TEMPORAL = "temporalio-cli>=1.7,<2"
_INSTALL_SECONDS = 900


def temporal_binary() -> Path:
    """The `temporal` on PATH, or else conda-forge's, installed once into the user's cache."""
    if found := shutil.which("temporal"):
        return Path(found).absolute()
    try:
        return conda_prefix("temporal", [_TEMPORAL]) / "bin" / "temporal"
    except Exception as error:  # rattler's errors share no other parent
        raise ServerError(
            f"could not install Temporal from conda-forge: {str(error) or 'it timed out'}\n"
            "  Check the network and try again, or put the `temporal` command on PATH: "
            "https://docs.temporal.io/cli"
        ) from error


def cache_folder() -> Path:
    """Where installed programs live. All of it can be fetched again."""
    import platformdirs

    return platformdirs.user_cache_path("stretto")


def conda_prefix(name: str, specs: Sequence[str]) -> Path:
    """A folder in the user's cache that holds these conda-forge packages.

    They are installed only if the specs changed or an earlier install did not finish.
    """
    from filelock import FileLock

    prefix = cache_folder() / name
    stamp, wanted = prefix / ".installed", "\n".join(specs)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.parent / f"{name}.lock"):
        if not (stamp.exists() and stamp.read_text() == wanted):
            print(f"Installing {', '.join(specs)} into {prefix} (once)", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            _run_install(specs, prefix)
            stamp.write_text(wanted)
    return prefix


def _run_install(specs: Sequence[str], prefix: Path) -> None:
    # The caller's thread may already be running a loop, so this one gets a thread of its own.
    loop = asyncio.new_event_loop()
    task = loop.create_task(_install(specs, prefix))
    try:
        with ThreadPoolExecutor(1) as thread:
            try:
                thread.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)  # so that Ctrl-C ends the download
    finally:
        loop.close()


async def _install(specs: Sequence[str], prefix: Path) -> None:
    import rattler

    async with asyncio.timeout(_INSTALL_SECONDS):
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=False)
