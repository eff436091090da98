import json
import textwrap

import pytest

from stretto import RunFailed, connect

PRELUDE = """
import asyncio, json
from pydantic import BaseModel
from stretto import *

LOG = {log!r}
def did(*what):
    with open(LOG, "a") as log:
        print(json.dumps(what), file=log)

last = Agent("last", model="openai:last")
writer = Agent("writer", model="openai:writer", instructions="Write.")
"""


class App:
    """A project that is loaded anew for each run, as by a new process. Its root step is `main`."""

    def __init__(self, folder, home, models, id):
        self.folder, self.id, self.settings = folder, id, models.settings
        self._home, self._log = home, folder / "effects.log"

    def write(self, source, name="steps.py"):
        prelude = PRELUDE.format(log=str(self._log)) if name == "steps.py" else ""
        (self.folder / name).write_text(prelude + textwrap.dedent(source))

    def edit(self, old, new, name="steps.py"):
        source = (self.folder / name).read_text()
        assert old in source
        (self.folder / name).write_text(source.replace(old, new))

    @property
    def effects(self):
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        return [" ".join(map(str, json.loads(line))) for line in lines]

    def connect(self, **options):
        return connect(home=self._home, project=self.folder, settings=self.settings, **options)

    async def run(self, input="x", **options):
        """The result, also that of a failure."""
        async with self.connect() as client:
            try:
                return await client.run("main", input, id=self.id, **options)
            except RunFailed as failure:
                return failure.result

    async def resume(self, **options):
        async with self.connect() as client:
            try:
                return await client.resume(self.id, **options)
            except RunFailed as failure:
                return failure.result

    async def plan(self, **options):
        async with self.connect() as client:
            steps = await client.plan_resume(self.id, **options)
        return {step.path.removeprefix("main/"): step.action for step in steps}


@pytest.fixture
def app(tmp_path, home, models, id):
    models.on("last", lambda request: f"last({request.prompt})")
    models.on("writer", lambda request: f"{request.instructions}{request.prompt}")
    return App(tmp_path, home, models, id)
