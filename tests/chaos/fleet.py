"""The worker processes and the Temporal server of a trial. It kills only what it started."""

import asyncio
import contextlib
import io
import os
import shutil
import signal
import subprocess
import sys
import time

from stretto.workers.local_server.server import ensure_server, stop_server

from .answers import PROJECT

QUEUE = "chaos"
_INHERITED = ("PATH", "HOME", "PYTHONPATH")
_SETTINGS = """\
retry_delay = 0.2
[providers.openai]
stall_timeout = 4
[providers.openai-responses]
api = "openai-responses"
stall_timeout = 4
[providers.anthropic]
api = "anthropic"
stall_timeout = 4
"""


class Fleet:
    def __init__(self, folder, env):
        self.home = folder / "home"
        self.killed_at = {}
        self.outages = []
        self._folder, self._env = folder, env
        self._started = []
        shutil.copytree(PROJECT, folder / "project")
        (folder / "project" / "stretto.toml").write_text(_SETTINGS)

    async def __aenter__(self):
        await self._start_server()
        return self

    async def __aexit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()
        stop_server(self.home)

    @property
    def serving(self):
        return [
            number
            for number, process in enumerate(self._started)
            if process.poll() is None and "Serving" in self._log(number).read_text()
        ]

    @property
    def crashed(self):
        """Workers that ended by themselves after they had begun to serve."""
        return [
            number
            for number, process in enumerate(self._started)
            if number not in self.killed_at
            and process.poll() is not None
            and "Serving" in self._log(number).read_text()
        ]

    async def add_worker(self):
        for _ in range(10):  # one that starts during an outage ends, and a supervisor restarts it
            number = len(self._started)
            self._started.append(process := self._spawn(number))
            while process.poll() is None and number not in self.serving:
                await asyncio.sleep(0.1)
            if process.poll() is None or number in self.killed_at:
                return
        raise RuntimeError(f"no worker starts: {self._log(number).read_text()}")

    def kill_worker(self, number):
        self._started[number].kill()
        self.killed_at[number] = time.time()
        self._started[number].wait()

    async def kill_server(self, seconds):
        began = time.time()
        os.kill(self._server.pid, signal.SIGKILL)
        await asyncio.sleep(seconds)
        await self._start_server()
        self.outages.append((began, time.time()))

    async def _start_server(self):
        with contextlib.redirect_stderr(io.StringIO()):  # it announces itself
            self._server = await asyncio.to_thread(ensure_server, self.home)

    def _spawn(self, number):
        kept = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), f"sk-chaos-worker-{number}")
        # By its address, so that a worker never starts a server of its own during an outage.
        place = {
            "STRETTO_HOME": str(self._folder / "workers"),
            "STRETTO_BLOBS": str(self.home / "store"),
            "TEMPORAL_ADDRESS": self._server.address,
            "TEMPORAL_CONFIG_FILE": os.devnull,
        }
        with self._log(number).open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "stretto", "worker", "--task-queue", QUEUE],
                cwd=self._folder / "project",
                env=kept | self._env | keys | place,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _log(self, number):
        return self._folder / f"worker-{number}.log"
