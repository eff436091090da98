"""An agent's tools: which it has, and answering the model's requests for them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from stretto.core.data.errors import DefinitionError, suggest
from stretto.core.data.plain import Json
from stretto.core.data.results import ToolCall
from stretto.core.data.values import Value
from stretto.core.wire.events import brief
from stretto.core.wire.plans import AgentPlan
from stretto.core.wire.turns import WRITE_FILE, Message, ToolRequest, ToolSpec
from stretto.workflows.runtime.calls import MAX_IN_FLIGHT
from stretto.workflows.runtime.open_work import together
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.agent.background import Background
from stretto.workflows.shapes.agent.tools import AnyTool, StepTool, Told, Use, gather_tools

_SHOWN = 500


class Toolbox:
    def __init__(self, plan: AgentPlan, value: Value, scope: Scope, model: str | None) -> None:
        self._plan, self._value, self._scope, self._model = plan, value, scope, model
        self._tools: dict[str, AnyTool] = {}
        self._room = asyncio.Semaphore(plan.parallelism or MAX_IN_FLIGHT)
        self._untold: dict[str, tuple[Json, str]] = {}
        self.background = Background(scope)

    async def __aenter__(self) -> Self:
        for tool in await gather_tools(self._plan, self._scope):
            if self._tools.setdefault(tool.spec.name, tool) is not tool:
                raise DefinitionError(f'two tools are named "{tool.spec.name}". Rename one.')
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, asyncio.CancelledError):  # after a failure, a resume can use them
            self.background.cancel()

    @property
    def specs(self) -> list[ToolSpec]:
        return [tool.spec for tool in self._tools.values()]

    @property
    def can_work_in_background(self) -> bool:
        tools = self._tools.values()
        return any(isinstance(tool, StepTool) and tool.plan.mode != "sync" for tool in tools)

    @property
    def instructions(self) -> str:
        if not self._plan.saga:
            return ""
        return (
            "\n\nIf the job has independent parts, hand each to the delegate tool, all in one "
            "turn. Then combine their results into your answer."
        )

    @contextmanager
    def telling(self) -> Iterator[None]:
        """Around a turn. The delegates' failures in it are remembered only if it is answered.

        So when one bad key fails both a delegate and its parent, a resume mends both.
        """
        told = [
            self._untold.pop(id) for id in list(self._untold) if id not in self.background.pending
        ]
        for topic, message in told:
            self._scope.decide(message, *topic)
        try:
            yield
        except Exception:
            for topic, _ in told:
                self._scope.decide(None, *topic)
            raise

    async def use(self, requests: list[ToolRequest]) -> list[Message]:
        """The answers to these requests. With none, it waits for a background task instead."""
        if not requests:
            await self.background.wait()
            return []
        told = await together([self._answer(request) for request in requests])
        messages = []
        for request, (text, failed, files) in zip(requests, told, strict=True):
            self._scope.result.tool_calls.append(
                ToolCall(
                    id=request.id,
                    name=request.name,
                    arguments=request.arguments,
                    result=text[:_SHOWN],
                    is_error=failed,
                )
            )
            messages.append(
                Message(role="tool", tool_id=request.id, text=text, is_error=failed, files=files)
            )
        return messages

    async def _answer(self, request: ToolRequest) -> Told:
        scope, name = self._scope, request.name
        scope.emit("tool_started", id=request.id, tool=name, arguments=brief(request.arguments))
        if request.problem:
            told = Told(request.problem, True, [])
        elif name == WRITE_FILE and self._plan.outputs:
            told = Told("Saved.", False, [])
        elif name not in self._tools:
            told = Told(f'There is no tool "{name}".{suggest(name, self._tools)}', True, [])
        else:
            # Keys of its own: a resumed run recalls a tool's failure rather than repeat the call.
            key = scope.run.key("tool", scope.ambient.salt, scope.path, name, request.arguments)
            inner = scope.but(salt=key, model=self._model, forced_model=None)
            use = Use(key, request.arguments, self._value, inner, self.background, self._untold)
            async with self._room:
                told = await self._tools[name](use)
        scope.emit("tool_finished", id=request.id, tool=name, is_error=told.failed)
        return told
