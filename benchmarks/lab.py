"""The processes that a benchmark needs, all on loopback, and all gone when it ends."""

import compileall
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from stretto.workers.local_server.binary import temporal_binary
from stretto.workers.local_server.server import ensure_server, stop_server

HERE = Path(__file__).resolve().parent
STRETTO = Path(sys.executable).with_name("stretto")


class Process:
    """Answers each line of JSON with one. Its first line says that it is ready."""

    def __init__(self, command: list[Any], **options: Any) -> None:
        self._name = Path(command[1]).name
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **options)
        self.pid = self._process.pid

    def read(self) -> Any:
        for line in self._process.stdout or ():
            if line.startswith(("{", "[")):  # Temporal's SDK logs to stdout
                return json.loads(line)
        raise SystemExit(f"{self._name} ended early. Its error is above.")

    def ask(self, **order: Any) -> Any:
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return self.read()

    def close(self) -> None:
        with suppress(subprocess.TimeoutExpired, BrokenPipeError):
            self._process.communicate(timeout=5)
        self._process.kill()


class Lab(ExitStack):
    """A scratch folder, the model server and Stretto's local server."""

    def __enter__(self) -> Lab:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the servers would stay
        for folder in ("stretto", "workflows", "activities", "workers"):  # as pip does
            compileall.compile_dir(HERE.parent / folder, quiet=1)
        with ExitStack() as undo:
            undo.push(self)
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            self.home = self.folder / "home"
            # Built from nothing, so that no key, proxy or cluster of the user's gets in.
            self.env = {"PATH": os.environ["PATH"], "HOME": str(self.folder)}
            self.env["STRETTO_HOME"] = str(self.home)
            self.models = self.converse([sys.executable, HERE / "model_server.py"])
            self.env |= self.models.read()
            self.callback(stop_server, self.home)
            os.environ["STRETTO_ALLOW_OPEN"] = self.env["STRETTO_ALLOW_OPEN"] = "1"
            self.server = ensure_server(self.home)
            undo.pop_all()
        return self

    def converse(self, command: list[Any], **env: str) -> Process:
        return self.enter_context(closing(Process(command, cwd=self.folder, env=self.env | env)))

    def background(self, command: list[Any], cwd: Path | None = None) -> subprocess.Popen[bytes]:
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            command, cwd=cwd or self.folder, env=self.env, stdout=quiet, stderr=quiet
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def timed(self, command: list[Any], cwd: Path | None = None) -> tuple[float, str]:
        """The seconds that a command takes, and its output."""
        began = time.perf_counter()
        done = subprocess.run(
            command, cwd=cwd or self.folder, env=self.env, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{' '.join(map(str, command))[:300]} failed:\n{done.stderr}")
        return time.perf_counter() - began, done.stdout

    @cached_property
    def stock_server(self) -> str:
        """The address of `temporal server start-dev` as it comes, which keeps runs in memory."""
        port, self.stock_metrics_port = _spare_port(), _spare_port()
        ports = f"--port={port}", f"--metrics-port={self.stock_metrics_port}"
        self.env["TEMPORAL_VERSION_CHECK_DISABLED"] = "1"
        self.background([temporal_binary(), "server", "start-dev", "--headless", *ports])
        for _ in range(600):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                time.sleep(1)  # it listens before its namespace is ready
                return f"127.0.0.1:{port}"
            time.sleep(0.1)
        raise SystemExit("`temporal server start-dev` did not start within a minute.")


def _spare_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return int(spare.getsockname()[1])


def peer_python(name: str) -> Path:
    """The interpreter of an environment that holds the pins of `peers/NAME.txt`."""
    pins, folder = HERE / "peers" / f"{name}.txt", HERE.parent / f".venv-{name}"
    python, stamp = folder / "bin" / "python", folder / ".installed"
    wanted = f"{folder}\n{sys.version}\n{pins.read_text()}"
    if not (stamp.exists() and stamp.read_text() == wanted):
        print(f"Installing {name} into {folder} (once)", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        pip = [python, "-m", "pip", "install", "-qq", "--disable-pip-version-check"]
        subprocess.run([*pip, "--requirement", pins], check=True, stdout=sys.stderr)
        stamp.write_text(wanted)
    return python
