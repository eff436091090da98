"""Keeps what a flow saw: the clock, chance, timers, signals and its own Temporal work.

The SDK has no interceptor for these, so methods of the workflow's own event loop are replaced.
"""

import asyncio
import base64
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, takewhile
from random import Random
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.bridge.proto.workflow_activation import SignalWorkflow

from stretto.core.data.plain import Json, digest
from stretto.workflows.runtime.resume.versions import unallowed
from stretto.workflows.runtime.scope import Scope

_SLEEPS = ("_set_result_unless_cancelled", ".workflow_sleep.")
_WORTH_AN_EVENT = 1.0


class Memory:
    """Timers and signals come again in their order, each after as many steps as the first time.

    In an evaluation, a timer that beat a running step comes again only in the same `version`.
    """

    def __init__(self, scope: Scope, version: str) -> None:
        self.scope, self._version = scope, version
        self._loop: Any = asyncio.get_running_loop()
        self._running = self._ended = 0
        saw: list[Json] = list(takewhile(bool, (scope.recall("saw", n) for n in count())))
        self._ahead = [seen for seen in saw if not version or seen.get("beat", version) == version]
        self._ahead.sort(key=lambda seen: seen["after"])
        self._numbers = count(len(saw))
        self._timeouts: list[Json] = []
        self._timers: dict[str, tuple[asyncio.Handle, Callable[[], object]]] = {}
        self.handlers: dict[str | None, Context] = {}
        self._signals = count()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the flow's code. Format 1 remembered nothing, and replays as it ran."""
        if self.scope.run.format == 1:
            yield
            return
        if "create_task" not in vars(self._loop):
            _hook(self._loop)
        repeating = asyncio.create_task(self._repeat()) if self._ahead else None
        try:
            with _as(_Task(self, "")):
                yield
            self._keep_timeouts()
        finally:
            self._ahead.clear()
            if repeating:
                repeating.cancel()

    @asynccontextmanager
    async def step(self) -> AsyncIterator[None]:
        """Around a step, whose own timers and clock are none of the flow's."""
        self._keep_timeouts()
        self._running += 1
        try:
            with _as(None):
                if self._due():  # it may be the timeout that cancelled this step
                    await workflow.wait_condition(lambda: not self._due())
                yield
        finally:
            self._running -= 1
            self._ended += 1

    def timer(self, name: str, start: Any, delay: float, callback: Any, context: Any) -> Any:
        loop = self._loop
        is_sleep = any(each in getattr(callback.func, "__qualname__", "") for each in _SLEEPS)
        name = name if is_sleep else f"{name} of {delay}"  # a longer timeout gets its chance
        if any(each.get("timer") == name for each in self._ahead):
            handle = asyncio.Handle(callback, (), loop, context)
            self._timers[name] = handle, partial(loop.call_soon, callback, context=context)
            return handle
        if is_sleep and delay > _WORTH_AN_EVENT and not self._version:
            if (began := self.scope.recall(name)) is None:
                self.scope.decide(loop.time(), name)
                self.scope.run.log.flush()
            else:
                delay = max(0.001, began + delay - loop.time())

        def fire() -> None:
            beat = {"beat": self._version} if self._running else {}
            # A timeout that ends the flow starts afresh on resume, so it is kept only later.
            (self._keep if is_sleep else self._timeouts.append)(
                {"timer": name, "after": self._ended, **beat}
            )
            callback()

        return start(delay, callback=fire, context=context)

    def signal(self, job: SignalWorkflow) -> None:
        earlier = [each["after"] for each in self._ahead if "signal" in each]
        sent = base64.b64encode(job.SerializeToString()).decode()
        seen = {"signal": job.signal_name, "sent": sent, "after": max([self._ended, *earlier])}
        self._keep(seen)
        self.scope.run.log.flush()
        if earlier:
            self._ahead.append(seen)
        else:
            self._deliver(seen)

    def _keep(self, seen: Json) -> None:
        self.scope.decide(seen, "saw", next(self._numbers))

    def _keep_timeouts(self) -> None:
        while self._timeouts:
            self._keep(self._timeouts.pop(0))

    def _due(self) -> Json:
        """With no step running, an edited flow may be waiting for one that came later before."""
        for seen in self._ahead:
            if seen["after"] > self._ended and self._running:
                break
            if self._route(seen) if "signal" in seen else seen["timer"] in self._timers:
                return seen
        return None

    def _route(self, seen: Json) -> Any:
        defined = self._loop._signals
        name = seen["signal"] if seen["signal"] in defined else None
        return name in defined and name in self.handlers and (defined[name], self.handlers[name])

    async def _repeat(self) -> None:
        seen = None
        self.scope.reuse.motion.holds.append(busy := lambda: bool(seen or self._due()))
        try:
            while self._ahead:
                await workflow.wait_condition(busy)
                while seen := self._due():
                    self._ahead.remove(seen)
                    self._deliver(seen)
                    await workflow.wait_condition(lambda: True)  # until the flow has taken it in
        finally:
            self.scope.reuse.motion.holds.remove(busy)

    def _deliver(self, seen: Json) -> None:
        if "timer" in seen:
            handle, fire = self._timers.pop(seen["timer"])
            if not handle.cancelled():
                fire()
            return
        definition, context = self._route(seen)
        job = SignalWorkflow.FromString(base64.b64decode(seen["sent"]))
        job.originating_event_id = 1  # its own event may be in another run's history
        context = context.copy()
        context.run(_task.set, _Task(self, f"signal {next(self._signals)}"))
        context.run(type(self._loop)._process_signal_job, self._loop, definition, job)


class _Task:
    """One task of a flow, named by who started it: tasks may take turns in another order."""

    def __init__(self, memory: Memory, name: str) -> None:
        self.memory, self._name, self._counts = memory, name, Counter[str]()

    def next(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{self._name}/{kind} {self._counts[kind]}"

    @cached_property
    def seed(self) -> int:
        scope = self.memory.scope
        return int(digest(scope.run.origin, scope.memory or scope.key, self._name), 16)

    @cached_property
    def random(self) -> Random:
        return Random(self.seed)

    def time_ns(self, now: int) -> int:
        scope, name = self.memory.scope, self.next("clock")
        if (seen := scope.recall(name)) is None:
            scope.decide(str(now), name)  # as text: tools in other languages round large numbers
        return int(seen or now)


class _OwnWork:
    """An activity or child that a flow starts through Temporal. It may act, so it runs once."""

    def __init__(self, scope: Scope, name: str, input: Any) -> None:
        self._input, self._converter = input, workflow.payload_converter()
        given = [each.data.hex() for each in self._converter.to_payloads(input.args)]
        key = scope.run.key("own", scope.ambient.salt, scope.path, name, given)
        self._scope, self._path = replace(scope, key=key), scope.below(name)

    def finished(self) -> Any:
        """Stands in for its handle, if it has finished in an earlier run."""
        if (kept := self._scope.recall()) is None:
            if not (trial := self._scope.ambient.trial) or trial.allows(self._path):
                return None
            with _as(None):
                self._scope.run.keep_running(self._scope.reuse.stop(unallowed(self._path)))
            return _Finished()  # which it never is
        payload, handle = Payload.FromString(base64.b64decode(kept)), _Finished()
        handle.id = getattr(self._input, "id", "")
        handle.set_result(self._converter.from_payload(payload, self._input.ret_type))
        return handle

    def watched(self, handle: asyncio.Task[Any]) -> Any:
        handle.add_done_callback(self._keep)
        return handle

    def _keep(self, handle: asyncio.Task[Any]) -> None:
        if not handle.cancelled() and not handle.exception():
            payload = self._converter.to_payload(handle.result())
            self._scope.decide(base64.b64encode(payload.SerializeToString()).decode())
            self._scope.run.log.flush()


class _Finished(asyncio.Future[Any]):
    id = ""

    async def signal(self, *_: object, **__: object) -> None:
        """It has had its signals."""


_task: ContextVar[_Task | None] = ContextVar("stretto_flow_task", default=None)


@contextmanager
def _as(task: _Task | None) -> Iterator[None]:
    entered = _task.set(task)
    try:
        yield
    finally:
        with suppress(ValueError):  # garbage collection ends it in another context
            _task.reset(entered)


def _hook(loop: Any) -> None:
    sdk, listeners = type(loop), dict[str | None, Memory | None]()

    def create_task(coro: Any, *, context: Context | None = None, **options: Any) -> Any:
        if (task := _task.get()) and context is None:
            context = copy_context()
            context.run(_task.set, _Task(task.memory, task.next("task")))
        return sdk.create_task(loop, coro, context=context, **options)

    def timer(delay: float, options: Any, callback: Any, *args: Any, context: Any = None) -> Any:
        if not (task := _task.get()):
            return sdk._timer_impl(loop, delay, options, callback, *args, context=context)
        start = partial(sdk._timer_impl, loop, options=options)
        return task.memory.timer(
            task.next("timer"), start, delay, partial(callback, *args), context
        )

    def set_signal_handler(name: str | None, handler: Any) -> None:
        task = _task.get()
        if task:
            task.memory.handlers[name] = copy_context()
        listeners[name] = task.memory if task else None
        sdk.workflow_set_signal_handler(loop, name, handler)

    def process_signal(definition: Any, job: SignalWorkflow) -> None:
        if memory := listeners.get(definition.name):
            loop.call_soon(memory.signal, job)  # this may be called from outside the loop
        else:
            sdk._process_signal_job(loop, definition, job)

    def start_activity(input: Any) -> Any:
        if not (task := _task.get()):
            return sdk._outbound_schedule_activity(loop, input)
        own = _OwnWork(task.memory.scope, input.activity, input)
        return own.finished() or own.watched(sdk._outbound_schedule_activity(loop, input))

    async def start_child(input: Any) -> Any:
        if not (task := _task.get()):
            return await sdk._outbound_start_child_workflow(loop, input)
        own = _OwnWork(task.memory.scope, input.workflow, input)
        return own.finished() or own.watched(await sdk._outbound_start_child_workflow(loop, input))

    def in_flows(name: str, instead: Callable[[_Task, Any], Any]) -> None:
        usual = getattr(loop, name)
        setattr(loop, name, lambda: instead(task, usual()) if (task := _task.get()) else usual())

    loop.create_task, loop._timer_impl = create_task, timer
    loop.workflow_set_signal_handler, loop._process_signal_job = set_signal_handler, process_signal
    loop._outbound_schedule_activity = start_activity
    loop._outbound_start_child_workflow = start_child
    in_flows("workflow_time_ns", _Task.time_ns)
    in_flows("workflow_random", lambda task, _: task.random)
    in_flows("workflow_random_seed", lambda task, _: task.seed)
