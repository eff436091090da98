"""Where blobs are kept: bytes by key, in a folder or a bucket."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from stretto.core.data.errors import StepError


class StoreFailed(StepError):
    """`passing` says whether waiting may help. It isn't transient: no other model would help."""

    def __init__(self, location: str, cause: object, *, passing: bool) -> None:
        super().__init__(
            f"the blob store at {location} can't be used: {cause}. "
            "Check STRETTO_BLOBS, the store and its permissions, then try again or resume.",
            "blob_store",
        )
        self.passing = passing


class Store(Protocol):
    """Every method blocks for a bounded time, and may raise `StoreFailed`."""

    location: str
    remote: bool
    write_gap: float
    """Seconds that it wants between two writes to one key."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, content: bytes, *, durably: bool) -> None:
        """Counts as a use of `key`, even if it already has this content."""

    def list(self, prefix: str) -> dict[str, float]:
        """The keys under a folder, each with the time of its last write."""

    def remove(self, key: str, *, unused_since: float | None = None) -> bool:
        """False if it was written after `unused_since`, and so stays."""


class Folder:
    """All in it gets the permissions of the folder itself, whatever each writer's umask."""

    remote, write_gap = False, 0.0

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        self.location = str(self.root)

    def read(self, key: str) -> bytes | None:
        with self._reported(), contextlib.suppress(FileNotFoundError):
            return _read(os.path.join(self.location, key))
        return None

    def write(self, key: str, content: bytes, *, durably: bool) -> None:
        with self._reported():
            target = os.path.join(self.location, key)
            if not durably:
                return self._fill(target, content, sync=False)
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.utime(target)
                if _read(target) == content:
                    return None
            folder = os.path.dirname(target)
            draft = f"{folder}/draft-{uuid.uuid4().hex}"
            try:
                self._fill(draft, content, sync=True)
                os.replace(draft, target)
            except BaseException:
                Path(draft).unlink(missing_ok=True)
                raise
            return _sync(folder)

    def create(self, key: str, content: bytes) -> bool:
        """False if it exists. Of all who try, one succeeds."""
        with self._reported(), contextlib.suppress(FileExistsError):
            self._fill(os.path.join(self.location, key), content, sync=False, only_new=True)
            return True
        return False

    def sync(self, keys: Iterable[str]) -> None:
        """Brings to disk what was written without `durably`."""
        paths = {key.rsplit("/", up)[0] for key in keys for up in range(key.count("/") + 1)}
        for path in [*paths, ""] if paths else ():
            with contextlib.suppress(OSError):  # deleted since
                _sync(os.path.join(self.location, path))

    def list(self, prefix: str) -> dict[str, float]:
        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        found = {}
        with self._reported():
            for folder, _, names in os.walk(self.root / prefix, onerror=refuse):
                for path in (Path(folder, name) for name in names):
                    with contextlib.suppress(FileNotFoundError):
                        found[path.relative_to(self.root).as_posix()] = path.stat().st_mtime
        return found

    def remove(self, key: str, *, unused_since: float | None = None) -> bool:
        target = self.root / key
        with self._reported(), contextlib.suppress(FileNotFoundError):
            if unused_since is None:
                target.unlink()
                with contextlib.suppress(OSError):  # not empty yet
                    target.parent.rmdir()
                return True
            if target.stat().st_mtime > unused_since:
                return False
            # Moved aside first: a writer then either finds it gone, or has left its mark on it.
            aside = target.rename(target.with_name(f"draft-{uuid.uuid4().hex}"))
            if aside.stat().st_mtime > unused_since:
                aside.replace(target)
                return False
            aside.unlink()
        return True

    def _fill(self, path: str, content: bytes, *, sync: bool, only_new: bool = False) -> None:
        """Each call writes a receipt this way, and each system call lets other threads in."""
        mode = self._make(os.path.dirname(path), sync=sync) & 0o666
        try:
            descriptor, new = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), True
        except FileExistsError:
            if only_new:
                raise
            descriptor, new = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), False
        try:
            if new and mode != 0o600:
                with contextlib.suppress(OSError):  # a mount without modes
                    os.fchmod(descriptor, mode)
            left = content
            while left:
                left = left[os.write(descriptor, left) :]
            if not new:  # only now, so that a reader never finds a lease empty as it is renewed
                os.ftruncate(descriptor, len(content))
            if sync:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _make(self, path: str | Path, *, sync: bool) -> int:
        """Gives the folder's mode. A store that nobody has set up for sharing is private."""
        with contextlib.suppress(FileNotFoundError):
            return os.stat(path).st_mode
        folder = Path(path)
        if folder == self.root:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return 0o700
        mode = self._make(folder.parent, sync=sync) & 0o2777
        folder.mkdir(exist_ok=True)
        with contextlib.suppress(OSError):
            folder.chmod(mode)
        if sync:
            _sync(folder.parent)
        return mode

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # a full disk or a lost mount may be mended meanwhile
            passing = not isinstance(error, NotADirectoryError | FileExistsError)
            raise StoreFailed(self.location, error.strerror or error, passing=passing) from None


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
