"""The task queue of an in-process worker, which no other process serves."""

import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from stretto.core.data.plain import digest
from stretto.core.wire.runs import PRIVATE_QUEUE

served_here: set[str] = set()


def is_private(task_queue: str) -> bool:
    return task_queue.startswith(PRIVATE_QUEUE)


@contextmanager
def private_queue(home: Path) -> Iterator[str]:
    """A new queue. Its lock file shows that its process is alive, however that may end."""
    name = f"{_from_here(home)}{uuid.uuid4().hex[:12]}"
    lock = _lock(home, name)
    try:
        with lock:
            served_here.add(name)
            yield name
    finally:
        served_here.discard(name)
        Path(lock.lock_file).unlink(missing_ok=True)


def is_served(home: Path, task_queue: str) -> bool | None:
    """None for a queue that wasn't made under this home."""
    if not task_queue.startswith(_from_here(home)) or not task_queue.replace("-", "").isalnum():
        return None
    lock = _lock(home, task_queue)
    try:
        with lock.acquire(blocking=False):
            Path(lock.lock_file).unlink(missing_ok=True)
    except Timeout:
        return True
    return False


def _from_here(home: Path) -> str:
    return f"{PRIVATE_QUEUE}{digest(socket.gethostname(), str(home.resolve()))[:8]}-"


def _lock(home: Path, task_queue: str) -> FileLock:
    return FileLock(home / "queues" / f"{task_queue}.lock", thread_local=False)
