"""What would stop a project's runs, found without calling a model or starting a program."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from stretto.activities.acp.catalog import choose, command_for, reports_cost
from stretto.activities.mcp.entries import Entry
from stretto.activities.models.prices import is_priced, unpriced
from stretto.activities.models.providers import provider_for
from stretto.core.data.errors import StepError, suggest
from stretto.core.data.secrets import Secrets
from stretto.core.data.settings import Settings
from stretto.core.wire.plans import AgentPlan, FlowPlan, Plan, parts
from stretto.project.flows import FlowSource
from stretto.project.loading import Project


@dataclass(frozen=True)
class Finding:
    """An error would fail a run, or make it unsafe to resume. A warning would not."""

    severity: Literal["error", "warning"]
    place: str
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


def check(project: Project) -> list[Finding]:
    """Each fault once, errors first. Keys and programs are those of this process."""
    uses = _Uses(project)
    lacking: dict[str, Finding] = {}
    for finding in (*_models(uses, project.settings), *_tools(uses, project)):
        lacking.setdefault(finding.message, finding)
    hazards = dict.fromkeys(hazard for flow in uses.flows.values() for hazard in flow.hazards)
    unsafe = [Finding("error", str(place), message) for place, message in hazards]
    return sorted([*lacking.values(), *unsafe], key=lambda finding: finding.severity)


@dataclass(frozen=True)
class _Way:
    """What a step gets from those around it."""

    root: str
    place: str
    forced: str | None = None
    inherited: str | None = None
    capped: bool = False


class _Uses:
    """Each agent, once for every way in which a run can reach it."""

    def __init__(self, project: Project) -> None:
        self.agents: list[tuple[AgentPlan, _Way]] = []
        self.flows: dict[str, FlowSource] = {}
        self.nested: set[str] = set()
        self._project = project
        ahead = [(s.plan, _Way(s.name, project.places[name])) for name, s in project.steps.items()]
        seen = set()
        for plan, way in ahead:
            if (id(plan), way) not in seen:
                seen.add((id(plan), way))
                ahead += self._visit(plan, way)

    def _visit(self, plan: Plan, way: _Way) -> Iterator[tuple[Plan, _Way]]:
        steps, inner = self._project.steps, list(parts(plan))
        if plan.name in steps and plan.model == steps[plan.name].plan.model:
            way = replace(way, place=self._project.places[plan.name])
        way = replace(way, capped=way.capped or bool(plan.budget and plan.budget.usd is not None))
        if isinstance(plan, AgentPlan):
            way = replace(way, inherited=way.forced or plan.model or way.inherited, forced=None)
            self.agents.append((plan, way))
            if summariser := getattr(plan.compact, "model", None):
                self.agents.append((plan, replace(way, inherited=summariser)))
            inner += [steps[tool.step].plan for tool in plan.named_tools if tool.step in steps]
        else:
            way = replace(way, forced=way.forced or plan.model)
        if isinstance(plan, FlowPlan):
            if plan.code not in self.flows:
                self.flows[plan.code] = FlowSource(plan)
            inner += [step.plan for step in self.flows[plan.code].steps]
        self.nested |= {part.name for part in inner}
        return ((part, way) for part in inner)


def _models(uses: _Uses, settings: Settings) -> Iterator[Finding]:
    provided = {agent.name for agent, way in uses.agents if way.inherited}
    places: dict[str, str] = {}
    capped: dict[str, str] = {}
    for agent, way in uses.agents:
        if model := way.inherited or settings.model:
            places.setdefault(model, way.place if way.inherited else "stretto.toml")
            if way.capped:
                capped.setdefault(model, way.place)
        elif agent.name not in provided or way.root not in uses.nested:
            yield Finding(
                "error",
                way.place,
                f'agent "{agent.name}" has no model. Give it one, such as openai:gpt-6-luna, '
                "or set `model` at the top of stretto.toml.",
            )
    for model, place in places.items():
        try:
            (_reach_agent if model.startswith("acp:") else provider_for)(model, settings)
        except StepError as error:
            yield Finding("error", place, str(error))
            if error.kind != "auth":
                continue
        if (reports_cost if model.startswith("acp:") else is_priced)(model, settings):
            continue
        if model in capped:
            yield Finding("error", capped[model], str(unpriced(model)))
        else:
            yield Finding(
                "warning",
                place,
                f"{model} has no known price, so its cost will be unknown and a budget in USD "
                f'refused. Add [prices."{model}"] with input and output to stretto.toml.',
            )


def _reach_agent(model: str, settings: Settings) -> None:
    command_for(model, settings)
    choice = choose(model, settings)
    workspace = choice.settings.workspace
    if workspace and not (settings.folder / workspace.expanduser()).is_dir():
        raise StepError(f'{choice.section}: the workspace "{workspace}" is not a folder.', "config")


def _tools(uses: _Uses, project: Project) -> Iterator[Finding]:
    named = {tool.step: way.place for agent, way in uses.agents for tool in agent.named_tools}
    for name, place in named.items():
        try:
            if name.startswith("mcp:"):
                _reach_server(name.removeprefix("mcp:").partition("/")[0], project.settings)
            elif name not in project.steps:
                raise StepError(f'the tool "{name}" is not a step.{suggest(name, project.steps)}')
        except StepError as error:
            yield Finding("error", place, str(error))


def _reach_server(name: str, settings: Settings) -> None:
    entry = Entry(name, settings, Secrets())
    entry.headers()
    if entry.settings.url:
        entry.url()
    else:
        entry.command()
