"""A step as a model sees it."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import Field, create_model

from stretto.core.code.hints import adapter, building
from stretto.core.data.plain import Json, Schema, digest
from stretto.core.data.values import Input
from stretto.core.steps.runner import Runnable
from stretto.core.wire.plans import ToolOptions, ToolPlan, changed

MODE_ARGUMENT = "invocationMode"

_MODE: Schema = {
    "type": "string",
    "enum": ["sync", "background"],
    "description": "sync waits for the result. background returns a taskId at once, "
    "and the result comes in a later message.",
}


@dataclass(frozen=True)
class Tool:
    """Made by `step.as_tool()`."""

    plan: ToolPlan
    step: Runnable

    @staticmethod
    def of(step: Runnable, options: ToolOptions, parameters: Schema | None = None) -> Tool:
        plan = step.plan
        parameters = parameters or _one_input(step.input_type)
        description = options.description or plan.description or f"Run {plan.name}."
        if options.mode == "model_choice":
            properties = {**parameters.get("properties", {}), MODE_ARGUMENT: _MODE}
            parameters = {**parameters, "properties": properties}
        elif options.mode == "background":
            description += " Returns a taskId at once; the result comes in a later message."
        gated = _is_workflow(plan.kind) if options.approval is None else options.approval
        timeout = options.timeout or plan.timeout
        if plan.kind == "function" and options.read_only:
            plan = changed(plan, read_only=True)
        return Tool(
            ToolPlan(
                name=tool_name(options.name or plan.name),
                description=description,
                parameters=parameters,
                step=changed(plan, approval=plan.approval or gated, timeout=timeout),
                mode=options.mode,
                stream_events=options.stream_events,
                title=options.title,
                read_only=bool(options.read_only),
            ),
            step,
        )

    @property
    def metadata(self) -> dict[str, Json]:
        """The capability: its schema, annotations and policies."""
        step = self.plan.step
        return {
            **self.plan.model_dump(exclude={"step"}),
            "kind": step.kind,
            "is_multi_agent": _is_workflow(step.kind),
            "approval": step.approval,
            "timeout": step.timeout,
        }


def tool_name(name: str) -> str:
    """Within what every model API allows. A hash stands for any letters that they don't."""
    allowed = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    return allowed[:64] if name.isascii() else f"{allowed[:54]}-u{digest(name)[:8]}"


def parameters_of(model: Any) -> Schema:
    """A pydantic model's schema, less the titles that would only cost tokens."""
    schema: Schema = adapter(model).json_schema()
    for part in (schema, *schema.get("properties", {}).values()):
        part.pop("title", None)
    return schema


def _is_workflow(kind: str) -> bool:
    return kind not in ("function", "agent", "pool", "ask")


def _one_input(kind: Any) -> Schema:
    kind = str if kind in (Any, Input) else kind
    field = Field(description="The task, complete in itself.")
    with building(kind):
        return parameters_of(create_model("arguments", input=(kind, field)))
