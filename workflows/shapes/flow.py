"""A user's async function as workflow code."""

import asyncio
import contextlib
import traceback
from pathlib import Path
from typing import Any

from stretto.core.code import registry
from stretto.core.code.context import Context
from stretto.core.code.dependencies import dependencies
from stretto.core.code.signatures import Signature
from stretto.core.data.errors import DefinitionError, StepError
from stretto.core.data.failures import RunFailed
from stretto.core.data.origins import Handed, names_in
from stretto.core.data.plain import digest
from stretto.core.data.results import Result
from stretto.core.data.values import Value, returned
from stretto.core.steps import runner
from stretto.core.steps.step import Step
from stretto.core.wire.plans import FlowPlan, Plan
from stretto.core.wire.reuse import Needs
from stretto.workflows.runtime.calls import MAX_IN_FLIGHT
from stretto.workflows.runtime.resume.today import flow_subjects
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.flow_failures import Failures
from stretto.workflows.shapes.flow_memory import Memory


async def flow(plan: FlowPlan, value: Value, scope: Scope) -> Result[Any]:
    signature: Signature = registry.find(plan.code)
    version = ""
    if scope.ambient.trial:
        today = await scope.reuse.today.basis(Needs(subjects=flow_subjects(plan, scope.ambient)))
        version = digest(plan.outline, today.depends, scope.variant)
    memory = Memory(scope, version)
    steps = _FlowRunner(scope, memory, handed := Handed(value.data, value.origin))
    context = _context(scope) if signature.contexts else None
    entered = runner.in_flow.set(steps)
    try:
        with memory.watching():
            given = Value.of(await signature.bind(value, context)())
    except RunFailed, ExceptionGroup:
        steps.failures.uncaught()
        raise
    except SystemExit as error:  # it would take the worker along
        raise StepError(f"the flow called exit({error.code!r}). Return or raise instead.") from None
    except NotImplementedError as error:
        *_, last = frames = traceback.extract_tb(error.__traceback__)
        if last.filename != asyncio.events.__file__:
            raise
        raise StepError(
            "a flow can't use threads, sockets or subprocesses "
            f"({Path(frames[1].filename).name}:{frames[1].lineno}). Do that in a @step."
        ) from None
    finally:
        with contextlib.suppress(ValueError):  # garbage collection ends it in another context
            runner.in_flow.reset(entered)
        steps.stop()
    checked = signature.checked(given, handed)
    if scope.run.old_keys and checked.data != given.data:  # later keys hold it as it was returned
        checked = given
    return returned(checked.data, given.text, given.files, checked.origin)


def _context(scope: Scope) -> Context:
    return Context(
        run_id=scope.run.id,
        path=scope.path,
        idempotency_key=digest(scope.run.origin, scope.key),
        deadline=scope.ambient.deadline,
        values=dict(scope.run.request.values),
    )


class _FlowRunner:
    def __init__(self, scope: Scope, memory: Memory, handed: Handed) -> None:
        self._scope, self._memory, self._handed = scope, memory, handed
        self.failures = Failures(scope)
        self._harmless: set[str] = set()
        self._running: dict[asyncio.Task[Any], None] = {}
        self._stopped = False
        # So that a very wide `gather` is spread over many workflow tasks.
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT)

    async def run(
        self, step: Step[Any, Any], input: Any, /, *, id: str | None = None
    ) -> Result[Any]:
        if id is not None:
            raise DefinitionError(f'in a flow, "{step.name}" is part of the run. Leave out `id=`.')
        task = asyncio.current_task()
        assert task
        async with self._room:
            if self._stopped:
                raise asyncio.CancelledError
            self._running[task] = None
            try:
                value = self._value(input)
                async with self._memory.step():
                    result = await self.failures.run(step.plan, value)
                    self._handed.add(result.output, result.origin)
                    return step.typed(result)
            finally:
                del self._running[task]

    def check_direct_call(self, plan: Plan) -> None:
        """A flow runs again on every replay, and with it whatever it calls without `.run`."""
        if plan.approval:
            harm = "skip its approval"
        elif plan.kind != "function" or plan.read_only or self._scope.run.format == 1:
            return None
        elif plan.code in self._harmless or dependencies(registry.find(plan.code)).read_only:
            return self._harmless.add(plan.code)
        else:
            harm = "act again on every replay and resume"
        raise DefinitionError(
            f'"{plan.name}" was called directly in a flow, where it would {harm}. '
            f"Write `(await {plan.name}.run(x)).output`."
        )

    def _value(self, input: Any) -> Value:
        value = Value.of(input)
        origin = self._handed.recognise(value.data, value.origin)
        # Format 1 showed a model the JSON of a `File` or an `Input`, and its keys hold that prompt.
        if self._scope.run.old_keys and any(n.startswith("stretto.") for n in names_in(origin)):
            origin = None
        return value if origin is value.origin else value.model_copy(update={"origin": origin})

    def stop(self) -> None:
        """A failed `gather` leaves its other steps running, and paying."""
        self._stopped = True
        for task in list(self._running):
            task.cancel()
