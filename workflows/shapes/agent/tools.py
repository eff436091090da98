"""The kinds of tool: steps, MCP tools and skills."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from temporalio import workflow

from stretto.core.code import registry
from stretto.core.code.registry import version_of
from stretto.core.code.skills import SkillRef
from stretto.core.data.errors import DefinitionError, StepError, suggest
from stretto.core.data.failures import RunFailed, describe
from stretto.core.data.files import File
from stretto.core.data.plain import Json, as_text, distinct_names
from stretto.core.data.results import Result
from stretto.core.data.values import Value
from stretto.core.steps.step import Step
from stretto.core.steps.tools import MODE_ARGUMENT, parameters_of, tool_name
from stretto.core.wire.calls import McpCall, McpListing, McpTools, SkillRead
from stretto.core.wire.plans import (
    AgentPlan,
    AskPlan,
    FunctionPlan,
    NamedTool,
    Options,
    Plan,
    SavedPlan,
    ToolPlan,
    changed,
)
from stretto.core.wire.reuse import Needs
from stretto.core.wire.turns import ToolSpec
from stretto.workflows.runtime.calls import value_of
from stretto.workflows.runtime.children import in_child
from stretto.workflows.runtime.host import host
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.agent.background import Background
from stretto.workflows.shapes.function import result_of

_BEYOND_THE_MODEL = ("depth", "limit", "missing_blob")


class Told(NamedTuple):
    """What the model is told."""

    text: str
    failed: bool
    files: list[File]
    from_person: bool = False

    def after_edit(self, asked: Value, approved: Value) -> Told:
        if approved.data == asked.data:
            return self
        edit = f"A person changed your input to {as_text(approved.data)} before approving it."
        return Told(f"{edit}\n\n{self.text}", self.failed, self.files, True)


@dataclass
class Use:
    """One request for a tool."""

    key: str
    arguments: dict[str, Json]
    task: Value
    """The agent's own input."""
    scope: Scope
    outlasting: str
    """What is `pinned` for work that a later turn hears of."""
    background: Background
    untold: dict[str, Callable[[bool], None]]
    """Delegates' failures that no turn has carried yet, to remember or forget, by task id."""

    @property
    def task_id(self) -> str:
        return f"task-{self.key[:10]}"

    async def guarded(
        self,
        about: Plan | str,
        work: Callable[[], Awaitable[Result[Any]]],
        *,
        resumable: bool = False,
    ) -> Told:
        """A failure goes back to the model, and is remembered: the tool may have had effects.

        Work that is `resumable` may be tried again, until the model has acted on its failure.
        """
        scope, topic = self.scope, ("tool", self.key)
        if isinstance(about, str):
            message = scope.recall(*topic, about)
        else:
            message = await scope.recall_about(about, *topic)
        if message is not None:
            return Told(message, True, [])
        try:
            result = await work()
        except (RunFailed, StepError) as failure:
            error = describe(failure, self.scope.path)
            if error.kind in _BEYOND_THE_MODEL:
                raise
            if error.kind == "budget":  # the tool's own, or one that stops the agent too
                await self.scope.run.budgets.afford(self.scope.tally)

            def remember(told: bool) -> None:
                if isinstance(about, str):
                    scope.decide(error.message if told else None, *topic, about)
                else:
                    scope.decide_about(about, error.message if told else None, *topic)

            if resumable and not scope.ambient.pinned:
                self.untold[self.task_id] = remember
            elif not scope.ambient.pinned:
                remember(True)
            return Told(error.message, True, [])
        return Told(result.text, False, result.files, isinstance(about, AskPlan))


class StepTool:
    """A function runs as an activity. Anything else, and all background work, is a child."""

    def __init__(self, plan: ToolPlan) -> None:
        self.plan = plan
        self.spec = ToolSpec(
            name=plan.name, description=plan.description, parameters=plan.parameters
        )
        self._step: Plan = changed(plan.step, approval=False)

    async def __call__(self, use: Use) -> Told:
        arguments, mode = dict(use.arguments), self.plan.mode
        if mode == "model_choice":
            mode = arguments.pop(MODE_ARGUMENT, None) or "sync"
            if mode not in ("sync", "background"):
                return Told(f'{MODE_ARGUMENT} must be "sync" or "background".', True, [])
        if isinstance(self._step, FunctionPlan):
            value = Value(data=arguments, form="arguments")
        elif unknown := sorted(arguments.keys() - {"input"}):
            return Told(f'Unknown argument "{unknown[0]}". Put the task in "input".', True, [])
        else:
            given = arguments.get("input")
            empty = given is None or (isinstance(given, str) and not given.strip())
            value = use.task if empty else Value(data=given)
        approved = value

        async def approve() -> Result[Any]:
            nonlocal approved
            parameters = self.plan.parameters if value.form == "arguments" else None
            path = use.scope.below(self.plan.name)
            approved = await use.scope.approve(self._step, value, path, parameters)
            return Result()

        if self.plan.step.approval and (refusal := await use.guarded("approval", approve)).failed:
            return refusal._replace(from_person=True)
        return (await self._start(use, approved, mode)).after_edit(value, approved)

    async def _start(self, use: Use, value: Value, mode: str) -> Told:
        if mode == "background":
            use.scope = use.scope.but(pinned=use.outlasting)
            receipt = use.background.start(use.task_id, self._report(use, value, True))
            return Told(receipt, False, [])
        if isinstance(self._step, FunctionPlan | AskPlan):
            return await use.guarded(self._step, lambda: self._run(use, value, False))
        report = await self._report(use, value, False)
        return Told(as_text(report), report["status"] != "completed", [])

    async def _report(self, use: Use, value: Value, background: bool) -> dict[str, Json]:
        told = await use.guarded(
            self._step,
            lambda: self._run(use, value, background),
            resumable=not isinstance(self._step, FunctionPlan),
        )
        return {"status": "failed" if told.failed else "completed", "text": told.text}

    async def _run(self, use: Use, value: Value, background: bool) -> Result[Any]:
        scope = use.scope if self.plan.stream_events else use.scope.but(quiet=True)
        step, label = self._step, self.plan.name
        # A saved step is a child anyway.
        if isinstance(step, FunctionPlan | AskPlan | SavedPlan) and not background:
            return await scope(step, value, label)
        return await in_child(scope, step, value, label, background=background)


class McpTool:
    def __init__(
        self, server: str, spec: ToolSpec, name: str, options: NamedTool, listing: McpTools
    ) -> None:
        self._server, self._tool, self._options = server, spec.name, options
        self._gated = spec.name in listing.gated
        said = spec.name in listing.read_only if options.read_only is None else options.read_only
        self._needs = Needs(read_only=said)
        description = options.description or spec.description
        self.spec = ToolSpec(name=name, description=description, parameters=spec.parameters)

    async def __call__(self, use: Use) -> Told:
        asked = approved = Value(data=use.arguments)
        path = use.scope.below(self.spec.name)
        scope = replace(use.scope, path=path, call_timeout=self._options.timeout)

        async def work() -> Result[Any]:
            nonlocal approved
            if self._gated or self._options.approval:
                named = Options(name=f"mcp:{self._server}/{self._tool}")
                schema = {"type": "object", **self.spec.parameters}
                approved = await scope.approve(named, asked, path, schema)
            request = McpCall(server=self._server, tool=self._tool, arguments=approved.data)
            return result_of(await scope.call("mcp", request, request.model_dump(), 0, self._needs))

        return (await use.guarded("mcp", work)).after_edit(asked, approved)


class SkillTool:
    """The model sees each skill's name and description, and loads one when it needs it."""

    def __init__(self, skills: list[SkillRef]) -> None:
        self._skills = {skill.name: skill for skill in skills}
        listing = "".join(f"\n- {skill.name}: {skill.description}" for skill in skills)
        self.spec = ToolSpec(
            name="load_skill",
            description=f"Read a skill's instructions before you do what it covers.{listing}",
            parameters={
                "type": "object",
                "properties": {
                    "name": {"type": "string", "enum": list(self._skills)},
                    "file": {"type": "string", "description": "Another file of the skill."},
                },
                "required": ["name"],
            },
        )

    async def __call__(self, use: Use) -> Told:
        name, file = str(use.arguments.get("name")), use.arguments.get("file")
        if name not in self._skills:
            return Told(f'There is no skill "{name}".{suggest(name, self._skills)}', True, [])
        request = SkillRead(code=self._skills[name].code, file=str(file) if file else None)
        version = version_of(request.code)
        scope = replace(use.scope, path=use.scope.below(self.spec.name))

        async def work() -> Result[Any]:
            return result_of(await scope.call("skill", request, [version, request.file]))

        return await use.guarded(version, work)


AnyTool = StepTool | McpTool | SkillTool


async def gather_tools(plan: AgentPlan, scope: Scope) -> list[AnyTool]:
    tools: list[AnyTool] = [StepTool(tool) for tool in plan.tools]
    if plan.skills:
        tools.append(SkillTool(plan.skills))
    if plan.saga:
        tools.append(StepTool(_delegate(plan)))
    for named in plan.named_tools:
        if named.step.startswith("mcp:"):
            tools += await _mcp_tools(named, scope, {tool.spec.name for tool in tools})
        elif scope.run.format > 1:
            tools.append(StepTool(await scope.reuse.today.tool(named)))
        else:
            options = named.model_dump(exclude={"step"})
            tools.append(StepTool(host().catalog[named.step].as_tool(**options).plan))
    return [_as_in_format_1(tool, scope) for tool in tools] if scope.run.old_keys else tools


def _as_in_format_1(tool: AnyTool, scope: Scope) -> AnyTool:
    """Its keys hold a name without a hash, and a schema without what `Field` defaults say."""
    old: dict[str, Any] = {"name": re.sub(r"-u[0-9a-f]{8}$", "", tool.spec.name)}
    if not isinstance(tool, StepTool):
        tool.spec = tool.spec.model_copy(update=old)
        return tool
    step, recorded = tool.plan.step, scope.run.format == 1
    if isinstance(step, FunctionPlan) and not recorded and tool.plan.mode != "model_choice":
        with contextlib.suppress(StepError):
            old["parameters"] = parameters_of(registry.find(step.code).model_of_arguments(old=True))
    return StepTool(tool.plan.model_copy(update=old))


def _delegate(saga: AgentPlan) -> ToolPlan:
    """A copy that does one part: it answers in text, and the limits stay with the whole."""
    own = dict.fromkeys(["output", "output_type", "budget", "timeout"])
    part: Step[Any, Any] = Step(changed(saga, saga=False, approval=False, outputs=[], **own))
    return part.as_tool(name="delegate", description="Hand one part of the job to a helper.").plan


async def _listing(server: str, scope: Scope) -> McpTools:
    """Today's. A server that is gone needn't stop a resume, but its tools then need an approval."""
    key = scope.run.key(scope.ambient.salt, scope.path, "mcp_tools", server)
    request, recorded = McpListing(server=server), scope.reuse.recorded(key)
    if scope.run.format == 1:
        return McpTools(**await scope.reuse.call(scope, "mcp_tools", request, key, Needs(), 2))
    try:
        needs = Needs(depends={"run": workflow.info().run_id})  # so no receipt answers for it
        return McpTools(
            **value_of(await scope.calls.make(scope, "mcp_tools", request, key, needs, 2))
        )
    except StepError:
        if not recorded:
            raise
        listing = McpTools(**recorded)
        return listing.model_copy(update={"gated": [tool.name for tool in listing.tools]})


async def _mcp_tools(named: NamedTool, scope: Scope, taken: set[str]) -> list[McpTool]:
    server, _, only = named.step.removeprefix("mcp:").partition("/")
    listing = await _listing(server, scope)
    specs = [spec for spec in listing.tools if only in ("", spec.name)]
    if only and not specs:
        known = [spec.name for spec in listing.tools]
        raise DefinitionError(f'MCP server "{server}" has no tool "{only}".{suggest(only, known)}')
    tools, names = [], distinct_names((spec.name for spec in specs), tool_name)
    for spec in specs:
        name = tool_name(named.name) if only and named.name else names[spec.name]
        name = tool_name(f"{server}_{name}") if name in taken else name
        tools.append(McpTool(server, spec, name, named, listing))
    return tools
