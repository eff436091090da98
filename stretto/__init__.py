"""Durable multi-agent workflows on Temporal.

Names are imported on first use, so that the command line starts quickly.
"""

from types import LazyImportType
from typing import TYPE_CHECKING

from stretto.core.steps import runner as _runner
lazy from stretto.client.client import Client as Client
lazy from stretto.client.conversations import Conversation as Conversation
lazy from stretto.client.evaluation.scoring import Evaluation as Evaluation
lazy from stretto.client.evaluation.tuning import Tuning as Tuning
lazy from stretto.client.handle import Handle as Handle
lazy from stretto.client.inspecting.calls import Call as Call
lazy from stretto.client.inspecting.diffs import Diff as Diff
lazy from stretto.client.opening import connect as connect
lazy from stretto.core.code.context import Context as Context
lazy from stretto.core.code.meter import Meter as Meter
lazy from stretto.core.data.errors import (
    DefinitionError as DefinitionError,
    ErrorInfo as ErrorInfo,
    RunNotFound as RunNotFound,
    ServerError as ServerError,
    StepError as StepError,
    StrettoError as StrettoError,
    TransientError as TransientError,
    UsageError as UsageError,
)
lazy from stretto.core.data.failures import RunFailed as RunFailed
lazy from stretto.core.data.files import File as File
lazy from stretto.core.data.results import (
    Attempt as Attempt,
    Result as Result,
    Row as Row,
    StageResult as StageResult,
    ToolCall as ToolCall,
)
lazy from stretto.core.data.sampling import Estimate as Estimate
lazy from stretto.core.data.settings import (
    AcpAgent as AcpAgent,
    McpServer as McpServer,
    Price as Price,
    Provider as Provider,
    Settings as Settings,
)
lazy from stretto.core.data.usage import Budget as Budget, Usage as Usage
lazy from stretto.core.data.values import Input as Input
lazy from stretto.core.steps.agent import Agent as Agent
lazy from stretto.core.steps.ask import ask as ask
lazy from stretto.core.steps.contests import (
    Stage as Stage,
    cascade as cascade,
    failover as failover,
    race as race,
)
lazy from stretto.core.steps.functions import flow as flow, step as step
lazy from stretto.core.steps.graph import Graph as Graph, graph as graph
lazy from stretto.core.steps.loop import loop as loop
lazy from stretto.core.steps.pipeline import (
    Pipeline as Pipeline,
    compose as compose,
    pipeline as pipeline,
)
lazy from stretto.core.steps.pool import Pool as Pool, pool as pool
lazy from stretto.core.steps.prompts import PromptContext as PromptContext
lazy from stretto.core.steps.step import Step as Step, saved as saved
lazy from stretto.core.steps.tools import Tool as Tool
lazy from stretto.core.wire.calls import Approval as Approval
lazy from stretto.core.wire.events import (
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
lazy from stretto.core.wire.reuse import PlannedStep as PlannedStep
lazy from stretto.core.wire.turns import Compact as Compact
lazy from stretto.project import (
    Project as Project,
    load_project as load_project,
    load_settings as load_settings,
    load_workflow as load_workflow,
    named as named,
    parse_workflow as parse_workflow,
)
lazy from stretto.workers.plugin import StrettoPlugin as StrettoPlugin

if not TYPE_CHECKING:  # type checkers go by `as`, and can't read a computed list
    __all__ = sorted(name for name, each in globals().items() if type(each) is LazyImportType)


def _outside() -> _runner.Outside:
    from stretto.client import ambient

    return ambient


_runner.provide(_outside)
