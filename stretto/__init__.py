"""Durable multi-agent workflows on Temporal.

Names are imported on first use, so that the command line starts quickly.
"""

import ast
import importlib
from typing import TYPE_CHECKING, Any

from stretto.core.steps import runner as _runner

if TYPE_CHECKING:
    from stretto.client.client import Client as Client
    from stretto.client.conversations import Conversation as Conversation
    from stretto.client.evaluation.scoring import Evaluation as Evaluation
    from stretto.client.evaluation.tuning import Tuning as Tuning
    from stretto.client.handle import Handle as Handle
    from stretto.client.inspecting.calls import Call as Call
    from stretto.client.inspecting.diffs import Diff as Diff
    from stretto.client.opening import connect as connect
    from stretto.core.code.context import Context as Context
    from stretto.core.code.meter import Meter as Meter
    from stretto.core.data.errors import (
        DefinitionError as DefinitionError,
        ErrorInfo as ErrorInfo,
        RunNotFound as RunNotFound,
        ServerError as ServerError,
        StepError as StepError,
        StrettoError as StrettoError,
        TransientError as TransientError,
        UsageError as UsageError,
    )
    from stretto.core.data.failures import RunFailed as RunFailed
    from stretto.core.data.files import File as File
    from stretto.core.data.results import (
        Attempt as Attempt,
        Result as Result,
        Row as Row,
        StageResult as StageResult,
        ToolCall as ToolCall,
    )
    from stretto.core.data.sampling import Estimate as Estimate
    from stretto.core.data.settings import (
        AcpAgent as AcpAgent,
        McpServer as McpServer,
        Price as Price,
        Provider as Provider,
        Settings as Settings,
    )
    from stretto.core.data.usage import Budget as Budget, Usage as Usage
    from stretto.core.data.values import Input as Input
    from stretto.core.steps.agent import Agent as Agent
    from stretto.core.steps.ask import ask as ask
    from stretto.core.steps.contests import (
        Stage as Stage,
        cascade as cascade,
        failover as failover,
        race as race,
    )
    from stretto.core.steps.functions import flow as flow, step as step
    from stretto.core.steps.graph import Graph as Graph, graph as graph
    from stretto.core.steps.loop import loop as loop
    from stretto.core.steps.pipeline import (
        Pipeline as Pipeline,
        compose as compose,
        pipeline as pipeline,
    )
    from stretto.core.steps.pool import Pool as Pool, pool as pool
    from stretto.core.steps.prompts import PromptContext as PromptContext
    from stretto.core.steps.step import Step as Step, saved as saved
    from stretto.core.steps.tools import Tool as Tool
    from stretto.core.wire.calls import Approval as Approval
    from stretto.core.wire.events import (
        AnswerRefused as AnswerRefused,
        ApprovalRequested as ApprovalRequested,
        ApprovalResolved as ApprovalResolved,
        ApprovalWithdrawn as ApprovalWithdrawn,
        AttemptFinished as AttemptFinished,
        BackgroundFinished as BackgroundFinished,
        BackgroundStarted as BackgroundStarted,
        CallFinished as CallFinished,
        CallStarted as CallStarted,
        Compacted as Compacted,
        Event as Event,
        MessageDelivered as MessageDelivered,
        MessageReceived as MessageReceived,
        MessageUnread as MessageUnread,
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
    from stretto.core.wire.reuse import PlannedStep as PlannedStep
    from stretto.core.wire.turns import Compact as Compact
    from stretto.project import (
        Project as Project,
        load_project as load_project,
        load_settings as load_settings,
        load_workflow as load_workflow,
        named as named,
        parse_workflow as parse_workflow,
    )
    from stretto.workers.plugin import StrettoPlugin as StrettoPlugin

if not TYPE_CHECKING:
    # The imports above are the one list of public names. Python skips them, so they are read here.
    _IMPORTS = next(
        part.body for part in ast.parse(__loader__.get_data(__file__)).body if type(part) is ast.If
    )
    _MODULES = {each.name: line.module for line in _IMPORTS for each in line.names}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'stretto' has no attribute {name!r}")
        found = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
        return found

    def __dir__() -> list[str]:
        return __all__


def _outside() -> _runner.Outside:
    from stretto.client import ambient

    return ambient


_runner.provide(_outside)
