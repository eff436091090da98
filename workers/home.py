"""The folder that holds a user's server, blobs and locks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stretto.core.data.errors import ServerError


def private_home(home: Path) -> Path:
    """Makes `home` a folder that only this user can open, and returns its absolute path."""
    home = home.expanduser().resolve()
    with reported(home):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (mode := home.stat().st_mode) & 0o077:
            if mode & 0o1000:  # the sticky bit: closing /tmp would break the machine
                raise PermissionError("it is a folder that all users share")
            home.chmod(0o700)
    return home


@contextmanager
def reported(home: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServerError(
            f"can't keep Stretto's data in {home}: {error}. "
            "Set STRETTO_HOME to a folder of your own."
        ) from error
