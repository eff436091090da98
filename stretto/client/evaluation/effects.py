"""Finds the effects that an evaluation might make, before it spends anything."""

from collections.abc import Iterator

from stretto.activities.mcp import list_tools
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.services import Services
from stretto.activities.today import Today
from stretto.core.wire.calls import CallNote, McpListing
from stretto.core.wire.plans import AgentPlan, FlowPlan, FunctionPlan, NamedTool, Plan, TrialPlan
from stretto.core.wire.reuse import Basis
from stretto.project.flows import FlowSource
from stretto.workflows.runtime.resume.course import labelled


async def effects_in(trial: TrialPlan, services: Services, asker: str) -> list[str]:
    """Their paths, as far as definitions tell. The run itself stops at any other."""
    today, found = services.get(Today), []
    for root, model in ((trial.step, trial.variant), (trial.judge, None)):
        for path, step in _reached(root, root.name, services, set()) if root else ():
            subject = None
            if isinstance(step, FunctionPlan) and not step.read_only:
                subject = f"code:{step.code}"
            elif isinstance(step, AgentPlan):
                subject = f"model:{model or step.model or ''}"
                for tool in step.named_tools:
                    found += [f"{path}/{name}" for name in await _acting(tool, services)]
            if subject and today.subject(asker, subject, "").effect:
                found.append(path)
    return found


def _reached(
    plan: Plan, path: str, services: Services, within: set[str]
) -> Iterator[tuple[str, Plan]]:
    yield path, plan
    inside = labelled(plan)
    if isinstance(plan, FlowPlan):
        inside = [(step.name, step.plan) for step in FlowSource(plan).steps]
    elif isinstance(plan, AgentPlan):
        named = (services.catalog.steps.get(tool.step) for tool in plan.named_tools)
        inside = [(tool.name, tool.step) for tool in plan.tools]
        inside += [(step.name, step.plan) for step in named if step]
    for label, part in inside:
        if (known := f"{part.name} {part.fingerprint}") not in within:
            yield from _reached(part, f"{path}/{label}", services, within | {known})


async def _acting(tool: NamedTool, services: Services) -> list[str]:
    if tool.read_only or not tool.step.startswith("mcp:"):
        return []
    server, _, only = tool.step.removeprefix("mcp:").partition("/")
    call = Call(CallNote(run="", lineage="", key="", path=""), services, Basis())
    listing = await list_tools(McpListing(server=server), call)
    harmless = listing.read_only if tool.read_only is None else []
    names = [each.name for each in listing.tools if only in ("", each.name)]
    return [tool.name or name for name in names if name not in harmless]
