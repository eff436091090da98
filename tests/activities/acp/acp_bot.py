"""The test's side of `acp_agent.py`, which is the model `acp:bot`."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from stretto import AcpAgent, Agent, RunFailed, connect


class Bot:
    def __init__(self, folder, home, models):
        self.folder, self._home, self._models = folder, home, models
        self.command = [sys.executable, "-IS", str(Path(__file__).with_name("acp_agent.py"))]
        self.command.append(str(folder))
        folder.mkdir()
        (folder / "log.jsonl").touch()

    def script(self, *turns, **handshake):
        (self.folder / "script.json").write_text(json.dumps({"turns": turns, **handshake}))

    def connect(self, *, settings=None, **options):
        agent = AcpAgent(command=self.command, **options)
        changes = {"acp": {"bot": agent, "twin": agent}, **(settings or {})}
        return connect(home=self._home, settings=self._models.settings.model_copy(update=changes))

    async def run(self, input="go", agent=None, **options):
        """The result of one run, also of one that fails."""
        async with self.connect(**options):
            return await self.ask(input, **agent or {})

    async def ask(self, input="go", **options):
        try:
            return await Agent("bot", **{"model": "acp:bot", "retries": 0, **options}).run(input)
        except RunFailed as failure:
            return failure.result

    def heard(self, *methods):
        lines = (self.folder / "log.jsonl").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["method"] in methods]

    @property
    def prompts(self):
        return [entry["prompt"][0]["text"] for entry in self.heard("session/prompt")]

    @property
    def alive(self):
        """The agents and their daemons that still run."""
        found = []
        for entry in self.heard("started", "daemon"):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(entry.get("daemon", entry["pid"]))
                found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        return found

    def open(self, gate):
        (self.folder / gate).touch()


@pytest.fixture(name="bot")
def bot_fixture(tmp_path, home, models):
    bot = Bot(tmp_path / "bot", home, models)
    yield bot
    assert not bot.alive
