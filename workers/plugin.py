"""Adds Stretto to any Temporal client, worker or replayer."""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

from temporalio import activity, workflow
from temporalio.common import RawValue
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.plugin import SimplePlugin
from temporalio.worker import (
    Interceptor,
    ReplayerConfig,
    UnsandboxedWorkflowRunner,
    Worker,
    WorkerConfig,
    WorkflowInterceptorClassInput,
    WorkflowRunner,
)
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from stretto.activities.registry import activities
from stretto.activities.runtime.deliveries import Deliveries, Handler
from stretto.activities.runtime.services import Services
from stretto.activities.storage.blobs import WORKER_PATIENCE, Blobs
from stretto.activities.today import Today
from stretto.core.data.errors import DefinitionError, StrettoError
from stretto.core.data.settings import Settings
from stretto.core.steps.catalog import Catalog, Steps
from stretto.core.steps.step import Step
from stretto.core.wire.payloads import pack, unpack
from stretto.core.wire.plans import Plan
from stretto.core.wire.reuse import Basis
from stretto.core.wire.runs import FORMAT, PLAN_ACTIVITY, REHEARSAL, RunRequest
from stretto.core.wire.search import has_search_attributes
from stretto.workers.early_results import ClosingRunner
from stretto.workers.head_starts import HeadStarts
from stretto.workers.storage import TOO_LARGE, enrol, open_blobs, with_blobs
from stretto.workers.telemetry import Traced, traced_by
from stretto.workflows.entry import NamedWorkflow, RehearsalWorkflow, RunWorkflow
from stretto.workflows.runtime.host import HOST

_HEARTBEAT_THROTTLE = timedelta(seconds=1)


class StrettoPlugin(SimplePlugin):
    """Give it to `Client.connect(plugins=)`. That client's workers then serve `stretto.run`,
    and their own workflows can `await step.run(x)`.

    `steps` can be started by name. With `dynamic`, each name is also a workflow type, which
    takes the worker's one slot for a dynamic workflow. `deps` is `Context.deps`.
    """

    def __init__(
        self,
        steps: Steps = (),
        *,
        settings: Settings | None = None,
        blobs: Blobs | str | Path | None = None,
        dynamic: bool = False,
        deps: object = None,
    ) -> None:
        store = blobs if isinstance(blobs, Blobs) else open_blobs(blobs)
        self.services = Services(settings or Settings(), store, Catalog(steps))
        self.services.deps = deps
        self.host = WorkerHost(self.services)
        self._workers = 0
        super().__init__(
            "stretto",
            data_converter=lambda given: with_blobs(
                given or DataConverter.default, store, TOO_LARGE
            ),
            interceptors=[self.host],
            activities=[
                *activities(self.services, self.host.around),
                self.host.find_plan,
                self.host.rehearse,
            ],
            workflows=[RunWorkflow, RehearsalWorkflow, *[NamedWorkflow] * dynamic],
            workflow_runner=_passing_through,
            workflow_failure_exception_types=[StrettoError],
            run_context=self.serving,
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        # Cancellation arrives with heartbeats, which the SDK would send only every four seconds.
        throttle = config.get("max_heartbeat_throttle_interval", _HEARTBEAT_THROTTLE)
        config["max_heartbeat_throttle_interval"] = min(throttle, _HEARTBEAT_THROTTLE)
        runner = config.get("unsandboxed_workflow_runner") or UnsandboxedWorkflowRunner()
        config["unsandboxed_workflow_runner"] = HeadStarts(runner, self.services)
        return super().configure_worker(config)

    def configure_replayer(self, config: ReplayerConfig) -> ReplayerConfig:
        if type(config.get("unsandboxed_workflow_runner")) is UnsandboxedWorkflowRunner:
            config["unsandboxed_workflow_runner"] = ClosingRunner()
        return super().configure_replayer(config)

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        self.host.trace(traced_by(config := worker.config(active_config=True)))
        if isinstance(runner := config["unsandboxed_workflow_runner"], HeadStarts):
            runner.serve(config)
        blobs = self.services.blobs
        blobs.patience = WORKER_PATIENCE

        async def enrolled() -> None:
            try:
                await enrol(blobs, worker.client)
            except StrettoError as error:
                logging.getLogger("stretto").warning("%s", error)

        enrolling = asyncio.create_task(enrolled())  # a plugin that raises would hang `shutdown`
        try:
            await super().run_worker(worker, next)
        finally:
            enrolling.cancel()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        self.host.loop = asyncio.get_running_loop()
        self._workers += 1
        try:
            yield
        finally:
            self._workers -= 1
            if not self._workers:
                await self.services.get(Deliveries).stop()
                await self.services.aclose()


class WorkerHost(Interceptor):
    """What workflow code may ask of its worker. It calls from a thread of its own."""

    loop: asyncio.AbstractEventLoop
    rehearsal = None

    def __init__(self, services: Services) -> None:
        self.catalog = services.catalog
        self.own_runs: dict[str, Step[Any, Any] | None] = {}
        """Runs that this process started, whose plans are therefore its own."""
        self._services = services
        self._indexed: dict[str, bool] = {}
        self._around: Callable[[Handler], Handler] | None = None
        self._span: Callable[[str, str, Plan], AbstractContextManager[None]] | None = None

    def trace(self, traced: Traced | None) -> None:
        if traced:
            from stretto.activities import spans

            self._around = spans.traced
            self._span = spans.step_span if traced == "steps" else None

    def around(self, handler: Handler) -> Handler:
        return self._around(handler) if self._around else handler

    def span(self, run: str, path: str, plan: Plan) -> AbstractContextManager[None]:
        return self._span(run, path, plan) if self._span else nullcontext()

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> None:
        input.unsafe_extern_functions[HOST] = lambda: self

    def basis(self, run_id: str, subject: str, context: str) -> Basis:
        return self._services.get(Today).subject(run_id, subject, context)

    def admit(self, plan: Plan) -> None:
        if workflow.info().workflow_id not in self.own_runs:
            self.catalog.admit(plan)

    def abort(self, call: str) -> None:
        self.loop.call_soon_threadsafe(lambda: self._services.get(Deliveries).abort(call))

    def may_have_strays(self, run_id: str, lineage: str) -> bool:
        trail = self._services.get(Deliveries).trails.get(run_id)
        return bool(trail and trail.may_have_strays(lineage))

    @activity.defn(name=REHEARSAL)
    async def rehearse(self, id: str, given: RawValue) -> RawValue:
        from stretto.workers.rehearsal import rehearse

        if (request := unpack(RunRequest, given)).plan:
            self.catalog.admit(request.plan)
        return pack(await rehearse(activity.client(), self._services, id, request, {}))

    @activity.defn(name=PLAN_ACTIVITY)
    async def find_plan(self, lookup: RawValue) -> RawValue:
        request = unpack(RunRequest, lookup)
        try:
            plan = self.catalog.plan_for(request.name, request.ad_hoc)
        except DefinitionError as error:
            benign = ApplicationErrorCategory.BENIGN
            raise ApplicationError(str(error), non_retryable=True, category=benign) from None
        namespace = activity.info().namespace
        if namespace not in self._indexed:
            self._indexed[namespace] = await has_search_attributes(activity.client())
        indexed = self._indexed[namespace]
        return pack(RunRequest(stretto=FORMAT, name=request.name, plan=plan, indexed=indexed))


def _passing_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    modules = ("stretto", "pydantic_core", "annotated_types", "jsonschema")
    return dataclasses.replace(
        runner, restrictions=runner.restrictions.with_passthrough_modules(*modules)
    )
