"""An agent's tools: which it has, and answering the model's requests for them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from stretto.core.data.errors import DefinitionError, suggest
from stretto.core.data.results import ToolCall
from stretto.core.data.values import Value
from stretto.core.wire.events import brief
from stretto.core.wire.plans import AgentPlan, ToolPlan
from stretto.core.wire.runs import SAID
from stretto.core.wire.turns import WRITE_FILE, Message, Reply, ToolRequest, ToolSpec
from stretto.workflows.runtime.calls import MAX_IN_FLIGHT
from stretto.workflows.runtime.open_work import together
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.agent.background import Background
from stretto.workflows.shapes.agent.identity import Identity
from stretto.workflows.shapes.agent.tools import (
    AnyTool,
    SkillTool,
    StepTool,
    Told,
    Use,
    gather_tools,
)

_SHOWN, _LISTED, _NOTED = 500, 1000, 2000


class Toolbox:
    def __init__(self, plan: AgentPlan, value: Value, scope: Scope, model: str | None) -> None:
        self._plan, self._value, self._scope, self._model = plan, value, scope, model
        self._tools: dict[str, AnyTool] = {}
        self._room = asyncio.Semaphore(plan.parallelism or MAX_IN_FLIGHT)
        self._untold: dict[str, Callable[[bool], None]] = {}
        self.used: set[str] = set()
        self.background = Background(scope)
        so_far = scope.run.request.conversation  # with old keys, a turn's fork must have the same
        self.is_followed = bool(
            scope.level == 1 and so_far and (so_far.named or scope.run.old_keys)
        )
        """A conversation goes on from this agent's own transcript."""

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
    def steps(self) -> dict[str, ToolPlan]:
        return {name: tool.plan for name, tool in self._tools.items() if isinstance(tool, StepTool)}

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
        for remember in told:
            remember(True)
        try:
            yield
        except Exception:
            for remember in told:
                remember(False)
            raise

    async def use(self, reply: Reply, identity: Identity) -> list[Message]:
        """The answers to its requests."""
        requests = reply.tool_requests
        told = await together([self._answer(reply, n, identity) for n in range(len(requests))])
        messages = []
        for request, (text, failed, files, from_person) in zip(requests, told, strict=True):
            self._scope.result.tool_calls.append(
                ToolCall(
                    id=request.id,
                    name=request.name,
                    arguments=request.arguments,
                    result=text[:_SHOWN],
                    is_error=failed,
                )
            )
            said = Message(role="tool", tool_id=request.id, text=text, is_error=failed, files=files)
            messages.append(
                said.model_copy(
                    update={"minor": not self._may_act(request), "from_person": from_person}
                )
            )
        self.used.update(request.name for request in requests)
        del self._scope.result.tool_calls[:-_LISTED]
        return messages

    def note(self, path: str, message: Message) -> None:
        """For the conversation, in case the turn ends before a transcript has this message."""
        if self.is_followed and self._scope.run.format > 1:
            text = message.text[:_NOTED] + " […]" * (len(message.text) > _NOTED)
            said = message.model_dump(exclude_defaults=True) | {"text": text}
            self._scope.run.log.add(SAID, path, self._scope.span, said)

    def _may_act(self, request: ToolRequest) -> bool:
        tool = self._tools.get(request.name)
        reads = isinstance(tool, SkillTool) or (isinstance(tool, StepTool) and tool.plan.read_only)
        return not (reads or request.problem or request.answer)

    async def _answer(self, reply: Reply, number: int, identity: Identity) -> Told:
        request = reply.tool_requests[number]
        scope, name = identity.scope_after(reply.transcript), request.name
        scope.emit("tool_started", id=request.id, tool=name, arguments=brief(request.arguments))
        if request.problem:
            told = Told(request.problem, True, [])
        elif request.answer:
            told = Told(request.answer, False, [])
        elif name == WRITE_FILE and self._plan.outputs:
            told = Told("Saved.", False, [])
        elif name not in self._tools:
            told = Told(f'There is no tool "{name}".{suggest(name, self._tools)}', True, [])
        else:
            # Keys of its own: a resumed run recalls a tool's failure rather than repeat the call.
            key = identity.tool_key(reply.transcript, number, name, request.arguments)
            inner = scope.but(salt=key, model=self._model, forced_model=None, prior=None)
            use = Use(
                key,
                request.arguments,
                self._value,
                inner,
                identity.outlasting,
                self.background,
                self._untold,
            )
            async with self._room:
                told = await self._tools[name](use)
        said = Message(role="tool", tool_id=request.id, text=told.text, is_error=told.failed)
        self.note(scope.below(name), said)
        scope.emit("tool_finished", id=request.id, tool=name, is_error=told.failed)
        return told
