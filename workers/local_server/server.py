"""The local Temporal server: one per home, which outlives the command that started it.

The server inherits a lock on its pid file, and the kernel drops that lock when it dies. So a
pid is believed only while the lock is held, and a reboot or a reused pid misleads nobody.
"""

import fcntl
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from stretto.core.data.errors import ServerError
from stretto.workers.home import private_home, reported
from stretto.workers.local_server.access import CONSENT, Access, tightest_access
from stretto.workers.local_server.binary import temporal_binary
from stretto.workers.local_server.command import CODEC_SOCKET, command, environment

_HOST = "127.0.0.1"
_NAMESPACE = "default"
_NAMESPACE_PATH = f"/api/v1/namespaces/{_NAMESPACE}"
_RETENTION = f"{365 * 86400}s"
_PATIENCE = 60

_DATABASE, _LOG, _PID, _RECORD = "temporal", "server.log", "server.pid", "server.json"
_ACCESS = "server.access"
"""Not in the record, since an earlier release kills a server whose record has a new field."""


@dataclass(frozen=True)
class ServerInfo:
    """A running server. `address` is its gRPC `host:port`, and `ui` the web UI's base URL.

    `access` is `owner` if only its owner's processes get in, or `open` if any account's do.
    """

    address: str
    namespace: str
    ui: str
    pid: int
    access: Access = "open"


def ensure_server(home: Path, *, open: bool = False) -> ServerInfo:
    """This home's server, ready for use. Starts it if it is not up, and says so on stderr.

    Any number of processes may call this at once. A home keeps its ports while they are free.
    With `open`, it lets in every account of this machine, and is restarted if it didn't.
    """
    home = private_home(home)
    with reported(home):
        if open:
            (home / CONSENT).touch()
        elif (info := _answering(home)) and _gate_access(home, info):
            return info
        binary = temporal_binary()
        with _exclusive(home):
            info = _answering(home)
            if info and _gate_access(home, info) in (("open",) if open else ("owner", "open")):
                return info
            try:
                access = "open" if open else tightest_access(home)
                if info and not open and _has_calls_in_progress(info):
                    raise ServerError("it will be replaced once no call is in progress.")
            except ServerError as error:
                if info is None:
                    raise
                _say(f"An earlier release's server is up, and open to every account: {error}")
                return info
            _end(home, signal.SIGTERM if info else signal.SIGKILL)
            started = _start(home, binary, access)
    verb = "Restarted the" if info else "Started a"
    _say(f"{verb} local Temporal server (web UI: {started.ui}). To stop it: stretto server stop")
    return started


def server_status(home: Path) -> ServerInfo | None:
    """This home's server, if it is up. Starts and creates nothing."""
    with reported(home):
        info = _recorded(home)
        if info is None or info.pid != _live_pid(home):
            return None
        return replace(info, access=_gate_access(home, info) or "open")


def stop_server(home: Path) -> bool:
    """Stops this home's server and waits for it to end. False if none was up. Runs are kept."""
    with reported(home):
        if not _alive(home):
            return False
        with _exclusive(home):
            return _end(home, signal.SIGTERM)


def _say(text: str) -> None:
    print(text, file=sys.stderr)


@contextmanager
def _exclusive(home: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    try:
        with FileLock(home / "server.lock", timeout=3 * _PATIENCE):
            yield
    except Timeout:
        raise ServerError(
            f"another command is stuck starting or stopping the server of {home}. "
            "End that command, then try again."
        ) from None


def _alive(home: Path) -> bool:
    try:
        with (home / _PID).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _live_pid(home: Path) -> int | None:
    text = (home / _PID).read_text().strip() if _alive(home) else ""
    return int(text) if text.isdecimal() else None


def _recorded(home: Path) -> ServerInfo | None:
    """The last server that finished starting here, alive or not."""
    try:
        return ServerInfo(**json.loads((home / _RECORD).read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return None


def _gate_access(home: Path, info: ServerInfo) -> Access | None:
    """None for the server of an earlier release, which has no gate."""
    with suppress(FileNotFoundError, ValueError):
        pid, access = (home / _ACCESS).read_text().split()
        if int(pid) == info.pid:
            return "owner" if access == "owner" else "open"
    return None


def _has_calls_in_progress(info: ServerInfo) -> bool:
    ui, query = _port(info.ui), urlencode({"query": "ExecutionStatus = 'Running'"})
    runs = _request(ui, f"/workflows?{query}").get("executions", ())
    return any(
        call.get("state") == "PENDING_ACTIVITY_STATE_STARTED"
        for run in runs
        for call in _request(ui, f"/workflows/{quote(run['execution']['workflowId'], '')}").get(
            "pendingActivities", ()
        )
    )


def _answering(home: Path) -> ServerInfo | None:
    # A server that was just killed holds its lock a moment longer, so ask it something.
    info = server_status(home)
    if info is None:
        return None
    if not _wait(lambda: _request(_port(info.ui)) or server_status(home) != info, _PATIENCE):
        raise ServerError(
            f"the local Temporal server (pid {info.pid}) does not answer; its log is "
            f"{home / _LOG}. Run `stretto server stop`, then try again. Runs are kept."
        )
    return server_status(home)


def _start(home: Path, binary: Path, access: Access) -> ServerInfo:
    grpc, ui, *_ = ports = list(_free_ports(*_wanted_ports(home), None, None))

    def launch(folder: str) -> int:
        # Relative, because Temporal reads the path as a URL, in which # ? and % mean other things.
        return _launch(home, partial(command, binary, f"{folder}/temporal.db", access, ports), ui)

    try:
        if not (home / _DATABASE).exists():
            _create_database(home, launch, ui)
        pid = launch(_DATABASE)
    except BaseException:
        _end(home, signal.SIGKILL)
        raise
    info = ServerInfo(f"{_HOST}:{grpc}", _NAMESPACE, f"http://{_HOST}:{ui}", pid, access)
    record = asdict(info)
    (home / _ACCESS).write_text(f"{pid} {record.pop('access')}\n")
    draft = home / f"{_RECORD}.new"
    draft.write_text(json.dumps(record))
    draft.replace(home / _RECORD)
    return info


def _create_database(home: Path, launch: Callable[[str], int], ui: int) -> None:
    # A server of its own makes it, off to one side. Temporal can't open a half-made database,
    # and it caches retention for seconds, so the first runs would be kept for only a day.
    draft = home / f"{_DATABASE}.new"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    launch(draft.name)
    if not _request(ui, "/update", {"config": {"workflowExecutionRetentionTtl": _RETENTION}}):
        raise _failure(home, "refused to keep runs for a year")
    _end(home, signal.SIGKILL)
    draft.rename(home / _DATABASE)


def _launch(home: Path, arguments: Callable[[int], list[str]], ui: int) -> int:
    with suppress(FileNotFoundError):
        (home / _LOG).replace(home / f"{_LOG}.1")
    with (home / _PID).open("w") as pid_file, (home / _LOG).open("w") as log:
        fcntl.flock(pid_file, fcntl.LOCK_EX)
        # The shell exits at once, so the server is nobody's child, and its pid is on disk even
        # if this process is killed now.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" >&2 & echo $!', "sh", *arguments(pid_file.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=pid_file,
            stderr=log,
            pass_fds=[pid_file.fileno()],
            cwd=home,
            env=environment(),
            start_new_session=True,
        )
    if not _wait(lambda: not _alive(home) or _request(ui), _PATIENCE):
        raise _failure(home, f"was not ready after {_PATIENCE} s")
    if (pid := _live_pid(home)) is None:
        raise _failure(home, "stopped while starting")
    return pid


def _failure(home: Path, what: str) -> ServerError:
    lines = (home / _LOG).read_text(errors="replace").splitlines()
    tail = "".join(f"    {line[:300]}\n" for line in lines[-10:])
    return ServerError(
        f"the local Temporal server {what}. The end of {home / _LOG}:\n{tail}"
        "  Stretto needs Temporal's CLI 1.7 or later, and installs it if PATH has none. "
        "If the database is at fault, set STRETTO_HOME to another folder."
    )


def _end(home: Path, first: signal.Signals) -> bool:
    _wait(lambda: _live_pid(home) or not _alive(home), 1)
    if (pid := _live_pid(home)) is None:
        return False
    for how, seconds in ((first, 3), (signal.SIGKILL, _PATIENCE)):
        with suppress(ProcessLookupError):
            os.killpg(os.getpgid(pid), how)  # the group, as `temporal` may be a wrapper script
        if _wait(lambda: not _alive(home), seconds):
            (home / CODEC_SOCKET).unlink(missing_ok=True)  # some tools can't copy a socket
            return True
    raise ServerError(f"the local Temporal server (pid {pid}) won't stop. End it by hand.")


def _wanted_ports(home: Path) -> tuple[int | None, int | None]:
    import platformdirs

    if last := _recorded(home):
        return _port(last.address), _port(last.ui)
    with suppress(RuntimeError):  # an account with no HOME and no passwd entry has no such folder
        if home == platformdirs.user_data_path("stretto").resolve():
            return 7233, 8233  # where Temporal's own tools look
    return None, None


def _free_ports(*wanted: int | None) -> Iterator[int]:
    # Below the range of outgoing connections, which could take a port during a restart.
    candidates = random.SystemRandom().sample(range(10_000, 32_768), 100)
    spare = (port for port in candidates if port not in wanted and _is_free(port))
    for port in wanted:
        # A server that has just died frees its ports a moment after its lock.
        if port and _wait(partial(_is_free, port), 0.3):
            yield port
        elif other := next(spare, None):
            yield other
        else:
            raise ServerError(f"can't listen on {_HOST}. Check that the loopback interface is up.")


def _is_free(port: int) -> bool:
    try:
        socket.create_server((_HOST, port)).close()
    except OSError:
        return False
    return True


def _port(address: str) -> int:
    return int(address.rpartition(":")[2])


def _request(port: int, action: str = "", body: object = None) -> dict[str, Any]:
    """The HTTP API's answer about the namespace, or nothing if the server gives none."""
    method, data = ("POST", json.dumps(body)) if body else ("GET", None)
    with (
        suppress(OSError, HTTPException, ValueError),
        closing(HTTPConnection(_HOST, port, timeout=10)) as connection,
    ):
        # The UI's check against forgery wants any token, twice.
        headers = {"Cookie": "_csrf=stretto", "X-CSRF-Token": "stretto"}
        connection.request(method, _NAMESPACE_PATH + action, data, headers)
        if (response := connection.getresponse()).status == 200:
            return dict(json.load(response))
    return {}


def _wait(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
