"""Runs a command, and ends it and all that it started once it or the worker is gone.

`python guard.py WORKER_PID SCRATCH COMMAND...`. This is a program of its own because a killed
worker can't clean up. It imports almost nothing, since every agent and MCP server waits for it.
"""

import os
import select
import signal
import sys
import time

GRACE = 1.0
"""Seconds between SIGTERM and SIGKILL."""

_PR_SET_CHILD_SUBREAPER = 36
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main(worker: int, scratch: str, command: list[str]) -> int:
    if os.getpgrp() != os.getpid():
        os.setsid()  # outlive a signal to the worker's whole group
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # adopt daemons too
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (*_STOPS, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    try:
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        child = os.posix_spawnp(command[0], command, os.environ, setsigdef=ignored_by_python)
    except OSError as error:
        print(f"can't start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)  # so that the worker sees the command's own end of file

    ended: dict[int, int] = {}
    while child not in ended and os.getppid() == worker:
        ready = select.select([signals], [], [], 0.2)[0]
        if ready and set(os.read(signals, 1024)) & set(_STOPS):
            break
        ended = _reap()
    _end_family()
    if scratch and os.getppid() != worker:
        import shutil

        shutil.rmtree(scratch, ignore_errors=True)
    status = ended.get(child, -signal.SIGTERM)
    return status if status >= 0 else 128 - status


def _reap() -> dict[int, int]:
    """The exit status of each child that has ended since the last look."""
    ended: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            pid = 0
        if not pid:
            return ended
        ended[pid] = os.waitstatus_to_exitcode(status)


def _end_family() -> None:
    started = time.monotonic()
    asked: set[int] = set()
    while (family := _family(asked)) and (waited := time.monotonic() - started) < 5 * GRACE:
        for pid in family if waited > GRACE else family - asked:
            try:
                os.kill(pid, signal.SIGKILL if waited > GRACE else signal.SIGTERM)
            except OSError:
                continue
        asked = family
        time.sleep(0.01 + waited / 4)
        _reap()


def _family(known: set[int]) -> set[int]:
    """What lives of this process's group, of `known`, and of their descendants."""
    me = os.getpid()
    table = _processes()
    family = {pid for pid, _, group in table if group == me or pid in known}
    while children := {pid for pid, parent, _ in table if parent in family} - family:
        family |= children
    return family - {me}


def _processes() -> list[tuple[int, int, int]]:
    """The id, parent and group of each process."""
    if sys.platform != "linux":
        import subprocess

        listing = ["/bin/ps", "-axo", "pid=,ppid=,pgid="]
        with subprocess.Popen(listing, stdout=subprocess.PIPE) as ps:
            rows = [line.split() for line in ps.communicate()[0].splitlines()]
        return [(int(a), int(b), int(c)) for a, b, c in rows if int(a) != ps.pid]
    table = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                _, parent, group, *_ = stat.read().rpartition(b")")[2].split()
        except OSError, ValueError:
            continue  # it has just ended
        table.append((int(name), int(parent), int(group)))
    return table


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
