"""Durable multi-agent workflows on Temporal.

Names are imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from stretto.core import runner as _runner

if TYPE_CHECKING:
    from stretto.client.client import Client as Client
    from stretto.client.handle import Handle as Handle
    from stretto.client.opening import connect as connect
    from stretto.core.agent import Agent as Agent
    from stretto.core.calls import Approval as Approval
    from stretto.core.contests import (
        Stage as Stage,
        cascade as cascade,
        failover as failover,
        race as race,
    )
    from stretto.core.context import Context as Context
    from stretto.core.errors import (
        DefinitionError as DefinitionError,
        ErrorInfo as ErrorInfo,
        RunFailed as RunFailed,
        RunNotFound as RunNotFound,
        ServerError as ServerError,
        StepError as StepError,
        StrettoError as StrettoError,
        TransientError as TransientError,
        UsageError as UsageError,
    )
    from stretto.core.events import (
        ApprovalRequested as ApprovalRequested,
        ApprovalResolved as ApprovalResolved,
        ApprovalWithdrawn as ApprovalWithdrawn,
        AttemptFinished as AttemptFinished,
        BackgroundFinished as BackgroundFinished,
        BackgroundStarted as BackgroundStarted,
        CallFinished as CallFinished,
        CallStarted as CallStarted,
        Event as Event,
        RowFinished as RowFinished,
        RunFinished as RunFinished,
        RunStarted as RunStarted,
        StageFinished as StageFinished,
        StageSkipped as StageSkipped,
        StageStarted as StageStarted,
        StepFinished as StepFinished,
        StepStarted as StepStarted,
        TextDelta as TextDelta,
        TextVoid as TextVoid,
        ToolFinished as ToolFinished,
        ToolStarted as ToolStarted,
    )
    from stretto.core.files import File as File
    from stretto.core.functions import flow as flow, step as step
    from stretto.core.graph import Graph as Graph, graph as graph
    from stretto.core.loop import loop as loop
    from stretto.core.map import Row as Row
    from stretto.core.meter import Meter as Meter
    from stretto.core.pipeline import Pipeline as Pipeline, compose as compose, pipeline as pipeline
    from stretto.core.pool import Pool as Pool, pool as pool
    from stretto.core.prompts import PromptContext as PromptContext
    from stretto.core.results import (
        Attempt as Attempt,
        Result as Result,
        StageResult as StageResult,
        ToolCall as ToolCall,
    )
    from stretto.core.settings import (
        AcpAgent as AcpAgent,
        McpServer as McpServer,
        Price as Price,
        Provider as Provider,
        Settings as Settings,
    )
    from stretto.core.step import Step as Step, saved as saved
    from stretto.core.tools import Tool as Tool
    from stretto.core.usage import Budget as Budget, Usage as Usage
    from stretto.core.values import Input as Input
    from stretto.project import (
        Project as Project,
        load_project as load_project,
        load_settings as load_settings,
        load_workflow as load_workflow,
        named as named,
        parse_workflow as parse_workflow,
    )
    from stretto.workers.plugin import StrettoPlugin as StrettoPlugin

_HOMES = {
    "client.client": "Client",
    "client.handle": "Handle",
    "client.opening": "connect",
    "core.agent": "Agent",
    "core.calls": "Approval",
    "core.context": "Context",
    "core.contests": "Stage cascade failover race",
    "core.errors": "DefinitionError ErrorInfo RunFailed RunNotFound ServerError StepError "
    "StrettoError TransientError UsageError",
    "core.events": "ApprovalRequested ApprovalResolved ApprovalWithdrawn AttemptFinished "
    "BackgroundFinished BackgroundStarted CallFinished CallStarted Event "
    "RowFinished RunFinished RunStarted StageFinished StageSkipped StageStarted "
    "StepFinished StepStarted TextDelta TextVoid ToolFinished ToolStarted",
    "core.files": "File",
    "core.functions": "flow step",
    "core.graph": "Graph graph",
    "core.loop": "loop",
    "core.map": "Row",
    "core.meter": "Meter",
    "core.pipeline": "Pipeline compose pipeline",
    "core.pool": "Pool pool",
    "core.prompts": "PromptContext",
    "core.results": "Attempt Result StageResult ToolCall",
    "core.settings": "AcpAgent McpServer Price Provider Settings",
    "core.step": "Step saved",
    "core.tools": "Tool",
    "core.usage": "Budget Usage",
    "core.values": "Input",
    "project": "Project load_project load_settings load_workflow named parse_workflow",
    "workers.plugin": "StrettoPlugin",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'stretto' has no attribute {name!r}")
        found = globals()[name] = getattr(
            importlib.import_module(f"stretto.{_MODULES[name]}"), name
        )
        return found

    def __dir__() -> list[str]:
        return __all__


def _outside(client: _runner.Runner | None) -> _runner.Runner:
    from stretto.client.ambient import runner_here

    return runner_here(client)


def _serving_pool(name: str) -> Any:
    from stretto.client.pools import serving_pool

    return serving_pool(name)


_runner.outside = _outside
_runner.serving_pool = _serving_pool
