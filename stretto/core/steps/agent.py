"""A model with instructions, and perhaps tools, as a step."""

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from pydantic import BaseModel

from stretto.core.code import registry
from stretto.core.code.context import Context
from stretto.core.code.hints import adapter
from stretto.core.code.signatures import OfContext
from stretto.core.code.skills import load_skill
from stretto.core.data.errors import DefinitionError, listed
from stretto.core.data.plain import Json, Schema, digest
from stretto.core.steps.functions import in_role, step
from stretto.core.steps.step import Limits, Step, planned
from stretto.core.steps.tools import Tool
from stretto.core.wire.plans import AgentPlan, NamedTool
from stretto.core.wire.turns import Compact

Out = TypeVar("Out", covariant=True, default=str)


class AgentOptions(Limits, total=False):
    model: str | None
    """`provider:model`. Without one, the agent takes that of whoever delegated to it."""
    instructions: str | Callable[[Context], str | Awaitable[str]]
    """The system prompt, or a function of the `Context`, which is called once a run."""
    tools: Sequence[Tool | Step[Any, Any] | Callable[..., Any] | NamedTool | str]
    """Steps, functions, `"mcp:server"`, `"mcp:server/tool"` or names of the worker's steps."""
    skills: Sequence[str | os.PathLike[str]]
    outputs: Sequence[str]
    """Files that the agent must deliver."""
    max_turns: int
    repairs: int
    """How often the model is asked to mend an answer that breaks `output` or lacks `outputs`."""
    max_tokens: int | None
    temperature: float | None
    options: dict[str, Json]
    """Further fields for the body of each request."""
    saga: bool
    """The agent may split its job and hand the parts to copies of itself."""
    parallelism: int | None
    """The most tool calls that run at once."""
    compact: Compact | bool
    """Whether older turns are summarised when the context fills. On by default."""
    max_tool_result: int | None
    """Characters above which a result is stored, and shown in part. Default: 1/4 of the window."""
    cache: bool | Literal["always"]
    """Prompt caching. By default, of what the run will send again; "always" is for many runs."""


class Agent(Step[Any, Out]):
    """Its output is the model's text or, with `output=`, a checked instance of that type."""

    @overload
    def __init__(self: Agent[str], name: str, **options: Unpack[AgentOptions]) -> None: ...
    @overload
    def __init__[Answer](
        self: Agent[Answer], name: str, *, output: type[Answer], **options: Unpack[AgentOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any], name: str, *, output: Schema | None, **options: Unpack[AgentOptions]
    ) -> None: ...
    def __init__(self, name: str, *, output: Any = None, **options: Any) -> None:
        offered = listed(options.pop("tools", ()), f'agent "{name}": `tools`')
        given = [_tool(name, tool) for tool in offered]
        tools = [tool for tool in given if isinstance(tool, Tool)]
        names = [tool.plan.name for tool in tools]
        for twice in (tool for tool in names if names.count(tool) > 1):
            raise DefinitionError(
                f'agent "{name}" has two tools named "{twice}". Rename one with as_tool(name=).'
            )
        folders = listed(options.pop("skills", ()), f'agent "{name}": `skills`')
        skills = [load_skill(folder) for folder in folders]
        fields, output_type, checker = answer_fields(name, output)
        written = _instructions(name, options)
        fields["tools"] = [tool.plan for tool in tools]
        fields["named_tools"] = [tool for tool in given if isinstance(tool, NamedTool)]
        fields["skills"] = [skill for skill, _ in skills]
        plan = planned(AgentPlan, "agent", name, **fields, **options)
        super().__init__(plan, output_type=output_type, holds=[tools, skills, checker, written])

    def _with(self, *holds: object, **fields: Any) -> Self:
        written = _instructions(self.name, fields)
        return super()._with(*holds, written, **fields)

    def _answering(self, output: Any) -> Step[Any, Any]:
        fields, output_type, checker = answer_fields(self.name, output)
        variant = self._with(checker, **fields)
        variant.output_type = output_type
        return variant


def _instructions(agent: str, options: dict[str, Any]) -> Step[Any, Any] | None:
    """Puts a function's plan in its place among the options, and gives its step."""
    if not callable(given := options.get("instructions")):
        return None
    written = in_role(given, f"{agent}/instructions", reading=OfContext)
    options["instructions"] = written.plan
    return written


def _tool(agent: str, given: object) -> Tool | NamedTool:
    match given:
        case Tool() | NamedTool():
            return given
        case str():
            return NamedTool(step=given)
        case Step():
            return given.as_tool()
    if callable(given):
        return step(given).as_tool()
    raise DefinitionError(f'agent "{agent}": a tool is a step, function or name, not {given!r}.')


def answer_fields(agent: str, output: Any) -> tuple[dict[str, Any], Any, registry.Code | None]:
    """The plan's fields for this output, its Python type, and the registered checker."""
    if output is None or output is str:
        return {"output": None, "output_type": None}, str, None
    if isinstance(output, dict):
        _check_schema(agent, output)
        return {"output": output, "output_type": None}, Any, None
    if isinstance(output, str | list | BaseModel):
        raise DefinitionError(
            f'agent "{agent}": `output` is a type, such as Review or list[str], or a JSON Schema, '
            f"not {output!r}."
        )
    schema = adapter(output).json_schema()
    checker = registry.register(f"type:{agent}", digest(schema)[:12], output)
    return {"output": schema, "output_type": checker.name}, output, checker


def _check_schema(agent: str, schema: Schema) -> None:
    import jsonschema

    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise DefinitionError(
            f'agent "{agent}": `output` is not a JSON Schema at {error.json_path}: {error.message}'
        ) from None
