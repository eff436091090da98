"""A test's surroundings: scripted models, and a Temporal namespace of its own."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any, Self

from temporalio.client import Client

from stretto.client.connection import Connection, open_connection
from stretto.client.opening import diverted
from stretto.core.data.errors import UsageError
from stretto.core.data.settings import Settings
from stretto.core.steps import runner
from stretto.core.steps.catalog import Catalog, Steps
from stretto.core.steps.step import Step
from stretto.testing.models import Models
from stretto.testing.replay import Runs
from stretto.testing.rerouting import Rerouting
from stretto.testing.temporary import new_namespace, temporary_home, temporary_server
from stretto.workers.plugin import StrettoPlugin
from stretto.workers.worker import make_worker

_OUTSIDE = ("TEMPORAL_", "OPENAI_", "ANTHROPIC_", "STRETTO_BLOBS", "OTEL_EXPORTER_")


class Sandbox(Models):
    """Inside the `with` block, every `connect()` and `step.run()` of this process is a test's.

    Each model call, to whatever provider or coding agent, goes to this scripted server, and rules
    can name an agent as well as a model. Runs go to an empty namespace on a temporary server.
    A client that closes fails after an unscripted call and, with `replay`, after a run that
    takes another course when its history is replayed.
    """

    def __init__(self, *, replay: bool = True, strict: bool = True) -> None:
        super().__init__(strict=strict)
        self._replay = replay
        self._served: dict[str, Step[Any, Any]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as leaving:
            leaving.enter_context(diverted(self._open))
            if runner.current.get():
                raise UsageError("this client would call real models. Open the Sandbox before it.")
            self._home, self._address = temporary_home(), temporary_server().address
            self._namespace = new_namespace()
            super().__enter__()
            leaving.enter_context(_environment(self.env))
            self._leaving = leaving.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        __tracebackhide__ = True
        self._leaving.close()
        super().__exit__(kind, error, trace)

    @property
    def env(self) -> dict[str, str]:
        """Set inside the block, so that the vendors' SDKs and child processes come here too."""
        bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        return super().env | {
            "STRETTO_HOME": str(self._home),
            "TEMPORAL_ADDRESS": self._address,
            "TEMPORAL_NAMESPACE": self._namespace,
            "TEMPORAL_CONFIG_FILE": os.devnull,
            **dict.fromkeys(("no_proxy", "NO_PROXY"), f"{bypassed or 'localhost'},127.0.0.1"),
        }

    @asynccontextmanager
    async def serve(
        self, task_queue: str, steps: Steps, settings: Settings | None = None, deps: object = None
    ) -> AsyncIterator[None]:
        """Plays the standing worker that `saved()` steps and `connect(task_queue=)` expect."""
        catalog = Catalog(steps).steps
        self._served |= catalog
        async with (
            self._open(catalog, settings) as (opened, plugin),
            make_worker(opened.temporal, plugin, task_queue),
        ):
            plugin.services.deps = deps
            yield

    @asynccontextmanager
    async def _open(
        self, steps: Steps, settings: Settings | None
    ) -> AsyncIterator[tuple[Connection, StrettoPlugin]]:
        __tracebackhide__ = True
        rerouting = Rerouting(settings or Settings(), self, self._script)
        plugin = StrettoPlugin(
            steps, settings=rerouting.settings, blobs=self._home / "store", dynamic=True
        )
        runs = Runs(plugin)
        config = (await open_connection(None, self._home, self._home / "store")).temporal.config()
        config.update({"namespace": self._namespace, "interceptors": [runs, rerouting]})
        opened = await open_connection(Client(**config), self._home, self._home / "store")
        try:
            yield opened, plugin
        except Exception:
            self.check()  # the likelier cause of the failure
            raise
        self.check()
        if self._replay:
            try:
                await runs.replay(opened, self._served)
            except AssertionError as error:
                self._script.faults.append(error)  # in case the code under test swallows it
                raise


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    names = {*variables, *(name for name in os.environ if name.startswith(_OUTSIDE))}
    before = {name: os.environ.pop(name) for name in names if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
