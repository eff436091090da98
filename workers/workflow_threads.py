"""Where workflow code runs: Stretto's own on the event loop, and a user's in a thread.

A flow may block its thread. The SDK would wait for that for ever, to try again and to shut down.
"""

import asyncio
import contextlib
import os
import queue
import sys
import sysconfig
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, InvalidStateError
from contextvars import Context
from functools import partial
from operator import call
from typing import Any

from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError

_LOOK_EVERY = 0.9
_USERS_CODE = (b'"flow"', b'"key":{')
"""How a plan names what runs in its workflow: a flow, or the function that gives a map's keys."""
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<")


class _Thread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="stretto-workflow", daemon=True)
        self.inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        while job := self.inbox.get():
            job()
            del job  # it holds a whole workflow

    def users_line(self) -> str | None:
        """None while it is in Stretto's own code, or in an import, which ends by itself."""
        for frame, line in traceback.walk_stack(sys._current_frames()[self.ident or 0]):
            module, path = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
            if module.startswith(("stretto.", "importlib")):
                return None
            if not path.startswith(_LIBRARIES):
                said = traceback.FrameSummary(path, line, "").line
                return f"{os.path.basename(path)}:{line} (`{said}`)"
        return None


_idle: list[_Thread] = []
_never_collected: list[object] = []
"""Workflows that would not end when evicted. Collecting one would wake it in any thread."""


class WorkflowThreads(Executor):
    """With `final` a blocked run fails, since no worker with mended code will ever take it."""

    def __init__(self, converter: DataConverter, *, final: bool) -> None:
        self._converter, self._final = converter, final
        self._blocked: dict[str, tuple[_Thread, str]] = {}
        self._threaded: set[str] = set()
        self._waiting: deque[tuple[asyncio.Future[Any], Callable[[], Any]]] = deque()

    def submit(self, activate: Callable[..., Any], /, *given: Any, **_: Any) -> Any:
        activation, run, loop = given[0], given[0].run_id, asyncio.get_running_loop()
        evicts = is_eviction(activation)
        work = partial(_evict if evicts else call, activate, activation)
        if run not in self._threaded and not _brings_users_code(activation):
            self._waiting.append((soon := loop.create_future(), work))
            if len(self._waiting) == 1:
                loop.call_soon(self._take_turn, loop)
            return soon  # the SDK takes either kind of future
        (self._threaded.discard if evicts else self._threaded.add)(run)
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()
        thread, cause = self._blocked.get(run, (None, ""))
        if thread and evicts and thread.is_alive():
            thread.inbox.put(lambda: activate(activation))  # for when it wakes
            thread.inbox.put(None)
            answer.set_result(None)
        elif thread and thread.is_alive():
            self._give_up(answer, cause)
        else:
            self._blocked.pop(run, None)
            thread = _idle.pop() if _idle else _Thread()
            thread.inbox.put(lambda: _work(thread, answer, work))
            loop.call_later(_LOOK_EVERY, self._look, run, thread, answer, None)
        return answer

    def _take_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        """One in each round of the loop, so that the first's calls needn't wait for the last."""
        (answer, work), hooks = self._waiting.popleft(), sys.get_asyncgen_hooks()
        if self._waiting:
            loop.call_soon(self._take_turn, loop)
        sys.set_asyncgen_hooks(None, None)  # or this loop would close the workflow's generators
        try:
            with contextlib.suppress(asyncio.InvalidStateError):  # its worker was cancelled
                try:
                    answer.set_result(Context().run(work))
                except Exception as error:
                    answer.set_exception(error)
        finally:
            asyncio._set_running_loop(loop)  # the SDK leaves none
            sys.set_asyncgen_hooks(*hooks)

    def _look(self, run: str, thread: _Thread, answer: Future[Any], before: str | None) -> None:
        if answer.done():
            return
        if (line := thread.users_line()) and before:
            cause = (
                f"a flow blocked its worker at {line}, which Temporal counts as a deadlock. "
                "Move that into a step, or wait with `await asyncio.sleep()`."
            )
            with contextlib.suppress(InvalidStateError):  # it has just ended
                self._give_up(answer, cause)
                self._blocked[run] = thread, cause
        else:
            asyncio.get_running_loop().call_later(
                _LOOK_EVERY, self._look, run, thread, answer, line
            )

    def _give_up(self, answer: Future[Any], cause: str) -> None:
        completion, converter = WorkflowActivationCompletion(), self._converter
        commands = completion.successful.commands
        failed = commands.add().fail_workflow_execution if self._final else completion.failed
        error = ApplicationError(cause)
        converter.failure_converter.to_failure(error, converter.payload_converter, failed.failure)
        answer.set_result(completion)


def is_eviction(activation: Any) -> bool:
    return any(job.HasField("remove_from_cache") for job in activation.jobs)


def _brings_users_code(activation: Any) -> bool:
    """Plans reach a workflow in its payloads. A false alarm only costs a thread."""
    content = activation.SerializeToString()
    return any(sign in content for sign in _USERS_CODE)


def _evict(activate: Callable[[Any], Any], activation: Any) -> None:
    """The SDK would try again for ever, and so never shut down."""
    try:
        activate(activation)
    except Exception:
        _never_collected.append(activate)


def _work(thread: _Thread, answer: Future[Any], activate: Callable[[], Any]) -> None:
    with contextlib.suppress(InvalidStateError):  # given up, and this thread with it
        try:
            answer.set_result(activate())
        except BaseException as error:
            answer.set_exception(error)
        _idle.append(thread)
