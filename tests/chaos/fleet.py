"""The worker processes and the Temporal server of a trial. It kills only what it started."""

import asyncio
import contextlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from stretto.workers.local_server.server import ensure_server, stop_server

from .answers import PROJECT
from .relay import Relay

QUEUE = "chaos"
_INHERITED = ("PATH", "HOME", "CHAOS_LEDGER")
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


class _App:
    def __init__(self, process):
        self._process, self._ends = process, {}
        loop = asyncio.get_running_loop()

        def listen():
            with contextlib.suppress(RuntimeError):  # the trial is over
                for line in process.stdout:
                    if line.startswith(b'["'):
                        loop.call_soon_threadsafe(self._ended, *json.loads(line))
                loop.call_soon_threadsafe(self._died)

        threading.Thread(target=listen, daemon=True).start()

    async def run(self, shape, id):
        """None if the process dies first."""
        end = self._ends[id] = asyncio.Future()
        os.write(self._process.stdin.fileno(), f"{shape} {id}\n".encode())
        return await end

    def _ended(self, id, end):
        if not (waiting := self._ends.pop(id)).done():
            waiting.set_result(end)

    def _died(self):
        for id in list(self._ends):
            self._ended(id, None)


class Fleet:
    def __init__(self, folder, env):
        self.home = folder / "home"
        self.killed_at = {}
        self.outages, self.cut_offs = [], []
        self._folder, self._env = folder, env
        self._started, self._relays = [], []
        self.apps = {}
        shutil.copytree(PROJECT, folder / "project")
        (folder / "project" / "stretto.toml").write_text(_SETTINGS)

    async def __aenter__(self):
        await self._start_server()
        return self

    async def __aexit__(self, *_):
        for process, relay in zip(self._started, self._relays, strict=True):
            process.kill()
            process.wait()
            relay.__exit__()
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

    async def add_worker(self, app=False):
        for _ in range(10):  # one that starts during an outage ends, and a supervisor restarts it
            number = len(self._started)
            self._started.append(process := self._spawn(number, app))
            if app:
                self.apps[number] = _App(process)
            while process.poll() is None and number not in self.serving:
                await asyncio.sleep(0.1)
            if process.poll() is None or number in self.killed_at:
                return
        raise RuntimeError(f"no worker starts: {self._log(number).read_text()}")

    async def kill_worker(self, number, blind=0):
        """For its last `blind` seconds it gets work, but Temporal hears nothing from it."""
        if blind:
            self._relays[number].hold()
        await asyncio.sleep(blind)
        self._started[number].kill()
        self.killed_at[number] = time.time()
        self._started[number].wait()
        self._relays[number].__exit__()

    async def cut_off(self, number, seconds):
        """It lives on, while its tasks time out and its activities go to others."""
        self._relays[number].hold()
        self.cut_offs.append((time.time(), time.time() + seconds))
        await asyncio.sleep(seconds)
        self._relays[number].release()

    async def run_in_app(self, shape, id, dice):
        """If its application dies, the next one starts the same id."""
        while True:
            if not (alive := [number for number in self.serving if number in self.apps]):
                await asyncio.sleep(0.2)
            elif end := await self.apps[dice.choice(alive)].run(shape, id):
                return end

    async def kill_server(self, seconds):
        began = time.time()
        os.kill(self._server.pid, signal.SIGKILL)
        await asyncio.sleep(seconds)
        await self._start_server()
        self.outages.append((began, time.time()))

    async def _start_server(self):
        with contextlib.redirect_stderr(io.StringIO()):  # it announces itself
            self._server = await asyncio.to_thread(ensure_server, self.home)

    def _spawn(self, number, app):
        kept = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), f"sk-chaos-worker-{number}")
        # By its address, so that a worker never starts a server of its own during an outage.
        self._relays.append(relay := Relay(self._server.address).__enter__())
        place = {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "CHAOS_WORKER": str(number),
            "STRETTO_HOME": str(self._folder / "workers"),
            "STRETTO_BLOBS": str(self.home / "store"),
            "TEMPORAL_ADDRESS": relay.address,
            "TEMPORAL_CONFIG_FILE": os.devnull,
        }
        command = [] if app else ["worker", "--task-queue", QUEUE]
        with self._log(number).open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "chaos.process", *command],
                cwd=self._folder / "project",
                env=kept | self._env | keys | place,
                stdin=subprocess.PIPE if app else subprocess.DEVNULL,
                stdout=subprocess.PIPE if app else log,
                stderr=log,
            )

    def _log(self, number):
        return self._folder / f"worker-{number}.log"
