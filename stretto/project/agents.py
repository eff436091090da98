"""`agents/*.md`: the front matter has the agent's fields, and the body is its instructions."""

from pathlib import Path
from typing import Any

from stretto.core.steps.agent import Agent
from stretto.core.steps.step import Step
from stretto.core.steps.tools import Tool
from stretto.core.wire.plans import AgentPlan, NamedTool, ToolOptions
from stretto.project.claude_code import FIELDS, translate
from stretto.project.fields import Fields, names_in
from stretto.project.markdown import Document
from stretto.project.namespace import Namespace
from stretto.project.sources import Place

_FIELDS = names_in(AgentPlan, "named_tools", "output_type")
_PLAIN = [name for name in _FIELDS if name not in ("name", "output", "tools", "skills")]


def build_agent(name: str, document: Document, names: Namespace, folder: Path) -> Step[Any, Any]:
    fields = Fields(document.fields, document.place)
    added = translate(fields, names)
    fields.allow([*_FIELDS, *FIELDS])
    written = fields.split(["instructions"] * isinstance(fields.get("instructions"), dict))
    options = fields.values(AgentPlan, _PLAIN)
    if written.table:
        source = Fields(written.table["instructions"], fields.place.at(None, "instructions"))
        source.allow(["step"])
        options["instructions"] = names.find(str(source.need("step")), source.place)
    if added:
        options["options"] = added | options.get("options", {})
    if "instructions" in options and document.body:
        raise fields.place.at(fields.get("instructions")).error(
            "there are `instructions` and a body, which is the instructions too. Keep one."
        )
    options.setdefault("instructions", document.body)
    tools = [
        _tool(name, given, fields.place.at(given, f"tool {number}"), names)
        for number, given in enumerate(fields.listed("tools"), 1)
    ]
    skills = [_skill(given, fields.place.at(given), folder) for given in fields.listed("skills")]
    agent: Step[Any, Any] = Agent(
        name, tools=tools, skills=skills, **names.output(fields), **options
    )
    return agent


def _tool(agent: str, given: Any, place: Place, names: Namespace) -> Tool | NamedTool:
    fields = Fields(given if isinstance(given, dict) else {"step": given}, place)
    if server := fields.split(["mcp"]).text("mcp"):  # `mcp: files`, typed with a space
        fields.table.setdefault("step", f"mcp:{server}")
    fields.allow(names_in(NamedTool))
    fields.need("step")
    target = fields.text("step") or ""
    options = fields.values(ToolOptions, names_in(ToolOptions))
    if target.startswith("mcp:") or names.leads(target, agent):
        return NamedTool(step=target, **options)
    return names.find(target, place).as_tool(**options)


def _skill(given: Any, place: Place, folder: Path) -> Path:
    if not isinstance(given, str):
        raise place.error("a skill is a folder, or the name of one in skills/.")
    by_name = (folder / inside / given for inside in ("skills", ".claude/skills"))
    return next(filter(Path.is_dir, by_name), folder / Path(given).expanduser())
