"""The registry of what a plan can only name: functions, flows, output types and skill folders.

A name is `label@fingerprint`. Nothing is ever imported by name.
"""

import asyncio
import sys
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from stretto.core.data.errors import StepError


@dataclass(eq=False)
class Code:
    """Stays registered as long as the step that owns it is alive."""

    name: str
    target: Any
    transient: bool


STARTED = time.time()
"""A file that is older than this is as this process loaded it."""

_registry: WeakValueDictionary[str, Code] = WeakValueDictionary()
_lock = threading.Lock()
# A workflow may be evicted, and its steps collected, before their activities start.
_made_in_workflows: deque[Code] = deque(maxlen=10_000)
_imported_again: WeakKeyDictionary[ModuleType, Counter[str]] = WeakKeyDictionary()
_counts: WeakKeyDictionary[object, Counter[str]] = WeakKeyDictionary()
_IN_FLOW = "#flow-"


class DefinedElsewhere(StepError):
    """A flow's own function is only on the workers that have run or replayed that flow."""


def in_workflow() -> bool:
    workflow = sys.modules.get("temporalio.workflow")
    return bool(workflow and workflow.in_workflow())


def register_in_flow(label: str, fingerprint: str, target: Any) -> Code:
    """Under a name that a replay gives it again, and no other run: it holds this run's values."""
    from temporalio import workflow

    stem, run = f"{label}@{fingerprint}", workflow.info().original_execution_run_id
    with _lock:
        count = _counts.setdefault(asyncio.get_running_loop(), Counter())  # a loop for each replay
        count[stem] += 1
        name = f"{stem}{_IN_FLOW}{run}-{count[stem]}"
        code = _registry[name] = Code(name, target, transient=True)
    _made_in_workflows.append(code)
    return code


def register(label: str, fingerprint: str, target: Any) -> Code:
    """Namesakes, such as two closures over different clients, are told apart by `#2`, `#3`…"""
    workflow = sys.modules.get("temporalio.workflow")
    transient = bool(workflow and (workflow.in_workflow() or workflow.unsafe.in_sandbox()))
    name = stem = f"{label}@{fingerprint}"
    with _lock:
        if workflow and workflow.unsafe.in_sandbox() and not workflow.in_workflow():
            # Temporal's sandbox, known by its own `__main__`, is importing a module again.
            # Namesakes come in the same order as they did outside it.
            seen = _imported_again.setdefault(sys.modules["__main__"], Counter())
            seen[stem] += 1
            if namesake := _registry.get(f"{stem}#{seen[stem]}"):
                return namesake
        number = 1
        while (taken := _registry.get(name)) is not None:
            if taken.target is target or transient:
                return taken
            number += 1
            name = f"{stem}#{number}"
        code = _registry[name] = Code(name, target, transient)
    if transient:
        _made_in_workflows.append(code)
    return code


def version_of(name: str) -> str:
    """The name without its number: the same in every process that has this source."""
    label, _, rest = name.rpartition("@")
    return f"{label}@{rest.partition('#')[0]}"


def find(name: str) -> Any:
    """The registered thing. A run that outlives a deployment gets today's version of it."""
    if code := _registry.get(name):
        return code.target
    label, _, rest = name.rpartition("@")
    if _IN_FLOW in rest:
        raise DefinedElsewhere(
            f'"{label}" was defined inside a flow or workflow that this worker has not run. '
            "Define it at the top level of a module that every worker loads, then resume.",
            "config",
        )
    if code := _registry.get(version_of(name)):
        return code.target
    with _lock:
        today = [
            code
            for code in _registry.values()
            if not code.transient and code.name.rpartition("@")[0] == label
        ]
    if len(today) == 1:
        return today[0].target
    raise StepError(
        f'"{label}" is not defined on this worker. Define it at the top level of a module '
        "that every worker loads, then resume.",
        "config",
    )
