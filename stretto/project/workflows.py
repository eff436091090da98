"""`workflows/*.md`: entries become steps, through the same builders that Python code uses."""

import inspect
import re
from collections import Counter
from typing import Any

from stretto.core.data.errors import suggest
from stretto.core.steps import contests
from stretto.core.steps.graph import graph
from stretto.core.steps.pipeline import Pipeline, pipeline
from stretto.core.steps.step import Step
from stretto.core.wire.plans import AgentPlan, Candidate, ContestPlan, Feed, Options
from stretto.project.entries import FEED, OPTIONS, Entry, step_fields
from stretto.project.fields import Fields, names_in
from stretto.project.markdown import Document
from stretto.project.namespace import Namespace
from stretto.project.sizes import check_width
from stretto.project.sources import Place
from stretto.workflows.shapes.table import BUILT

AnyStep = Step[Any, Any]
Row = Pipeline[Any, Any]

_EARLIER = re.compile(r"(?<!\{)\{(initial|results)[.\[}]")


def build_workflow(name: str, document: Document, names: Namespace) -> AnyStep:
    """The file is one entry, and its body is the description."""
    entry = Entry(document.fields, document.place)
    if entry.get("description") is None and document.body:
        entry.table["description"] = document.body
    if entry.kind in ("step", "saved"):  # these have names of their own
        about = entry.split(["description", *(["name"] if "name" in document.fields else [])])
        alias = pipeline(name, description=about.text("description") or "")
        return alias.step(_Builder(name, names).fed(entry, whole_file=True))
    entry.table["name"] = name
    return _Builder(name, names).fed(entry, whole_file=True)


class _Builder:
    def __init__(self, workflow: str, names: Namespace) -> None:
        self._workflow, self._names = workflow, names
        self._unnamed: Counter[str] = Counter()

    def part(self, given: Any, place: Place, role: str) -> AnyStep:
        return self.fed(Entry(given, place.at(given, role)))

    def fed(self, entry: Entry, whole_file: bool = False) -> AnyStep:
        """An entry that is not a stage of a longer row, with its prompt if it has one."""
        feed = entry.split(FEED) if entry.kind not in ("parallel", "branch") else None
        if feed is None or not feed.table:
            _check_alone(entry, whole_file)
            return self._step(entry)
        _check_alone(feed, whole_file)
        return _behind(feed, self._step(entry))

    def _step(self, entry: Entry) -> AnyStep:
        build = {"step": self._named, "stages": self._pipeline, "graph": self._graph}
        build |= dict.fromkeys(["parallel", "branch"], self._lone_stage)
        build |= dict.fromkeys(["failover", "race", "cascade"], self._contest)
        with entry.place.blamed():
            step = build.get(entry.kind, self._from_plan)(entry)
            options = entry.values(Options, OPTIONS) | self._names.output(entry)
            return self._names.sized(step.using(**options) if options else step, entry.place)

    def _name(self, entry: Entry) -> str:
        """By kind and not by position, so that a new stage doesn't rename the others."""
        if name := entry.text("name"):
            return name
        self._unnamed[entry.kind] += 1
        count = self._unnamed[entry.kind]
        return f"{self._workflow[:180]}-{entry.kind}" + (f"-{count}" if count > 1 else "")

    def _named(self, entry: Entry) -> AnyStep:
        given = entry.need("step")
        if not isinstance(given, str):
            return self.part(given, entry.place, "")
        if given not in self._names and re.fullmatch(r"(?!mcp:)[\w.-]+:\S+", given):
            return contests.agent_for(str(given), entry.place.trail)
        return self._names.find(str(given), entry.place.at(given))

    def _optional(self, fields: Fields, name: str) -> AnyStep | None:
        given = fields.get(name)
        return None if given is None else self.part(given, fields.place, name)

    def _entries(self, entry: Entry, name: str, role: str, *slot: str) -> list[Entry]:
        if not (listed := entry.listed(name)):
            raise entry.place.which(f"has no `{name}`. List at least one.")
        check_width(len(listed), name, entry.place)
        return [
            Entry(given, entry.place.at(given, f"{role} {number}"), slot)
            for number, given in enumerate(listed, 1)
        ]

    def _pipeline(self, entry: Entry) -> AnyStep:
        name, row = self._name(entry), None
        for stage in self._entries(entry, "stages", "stage"):
            with stage.place.blamed():
                row = self._then(row, name, stage)
        assert row
        return row

    def _then(self, row: Row | None, name: str, stage: Entry) -> Row:
        limits = stage.values(Options, [option for option in OPTIONS if option != "name"])
        if stage.kind == "branch":  # only one case runs, so its limits are those of the stage
            return self._branch(row or pipeline(name), stage, limits | self._names.output(stage))
        if stage.kind == "parallel" and not limits and stage.get("output") is None:
            return self._parallel(row or pipeline(name), stage)
        feed = _feed(stage.split(FEED))
        step = self._step(stage)
        return (row or pipeline(name, step.input_type if not feed else Any)).step(step, **feed)

    def _lone_stage(self, entry: Entry) -> AnyStep:
        row, branches = pipeline(self._name(entry)), entry.kind == "branch"
        return self._branch(row, entry, {}) if branches else self._parallel(row, entry)

    def _parallel(self, row: Row, stage: Entry) -> Row:
        steps = [self.fed(part) for part in self._entries(stage, "steps", "step")]
        named: dict[str, Any] = {"name": stage.text("name"), **_feed(stage)}
        named["accumulate"] = self._optional(stage, "accumulate")
        return row.parallel(steps, **named)

    def _branch(self, row: Row, stage: Entry, limits: dict[str, Any]) -> Row:
        select = stage.need("select")
        if isinstance(select, str) and select not in self._names:
            before = row.plan.stages and getattr(row.plan.stages[-1], "step", None)  # type: ignore[union-attr]
            self._check_field(select, before, stage.place.at(select, "select"))
        else:
            select = self.part(select, stage.place, "select")
        cases = {
            str(case): self.part(given, stage.place, f'case "{case}"').using(**limits)
            for case, given in stage.mapped("cases").items()
        }
        default = (other := self._optional(stage, "default")) and other.using(**limits)
        return row.branch(select, cases, default, name=stage.text("name"), **_feed(stage))

    def _check_field(self, field: str, before: Any, place: Place) -> None:
        """After an agent, a misspelt step needn't pass for a field until the run is half paid."""
        self._names.taken_as_fields[field] = place
        if not isinstance(before, AgentPlan):
            return
        known = {} if before.output is None else before.output.get("properties")
        if known is not None and field not in known:
            raise place.which(
                f'names "{field}", which is neither a step nor a field of the `output` of '
                f'"{before.name}".{suggest(field, [*known, *self._names.places])}'
            )

    def _contest(self, entry: Entry) -> AnyStep:
        name = self._name(entry)
        candidates = [
            self._candidate(candidate)
            for candidate in self._entries(
                entry, "steps", "candidate", *names_in(Candidate, "step")
            )
        ]
        if entry.kind == "race":
            accept = self._optional(entry, "accept")
            stagger = entry.values(ContestPlan, ["stagger"])
            return contests.race(name, candidates, accept=accept, **stagger)
        build = contests.failover if entry.kind == "failover" else contests.cascade
        return build(name, candidates)

    def _candidate(self, entry: Entry) -> contests.Stage[Any, Any]:
        slot, step = entry.slot, self.fed(entry)
        accept, score = self._optional(slot, "accept"), slot.get("score")
        if isinstance(score, str) and score not in self._names:
            self._check_field(score := str(score), step.plan, entry.place.at(slot.get("score")))
        else:
            score = self._optional(slot, "score")
        stage = contests.Stage(step, accept, score=score, **slot.values(Candidate, ["threshold"]))
        stage.place = str(entry.place.at(slot.get("threshold") or slot.get("score")))
        return stage

    def _from_plan(self, entry: Entry) -> AnyStep:
        """Reads each field as the plan declares it, and gives it to the builder."""
        plan, build, _ = BUILT[entry.kind]
        steps, takes = step_fields(plan), inspect.signature(build).parameters
        if steps and takes["name"].default is not None:  # else it is called after its step
            entry.table["name"] = self._name(entry)
        for name in names_in(plan):
            if name in takes and takes[name].default is inspect.Parameter.empty:
                entry.need(name)
            if plan.__annotations__.get(name, "").startswith("str |"):
                entry.text(name)
        given = entry.values(plan, [n for n in names_in(plan, "output", *steps) if n in takes])
        for name in reversed(steps):  # the order in which stored runs numbered unnamed shapes
            if plan.__annotations__[name].startswith("list"):
                given[name] = [self.fed(part) for part in self._entries(entry, name, "step")]
            elif name == "step":
                step = self.part(entry.need(name), entry.place, entry.kind)
                given[name] = _behind(entry.inner_feed, step)
            else:
                given[name] = self._optional(entry, name)
        return build(given.pop("step"), **given) if "step" in given else build(**given)

    def _graph(self, entry: Entry) -> AnyStep:
        built, edges = graph(self._name(entry)), len(entry.listed("edges"))
        check_width(len(entry.mapped("nodes")), "nodes", entry.place)
        for name, given in entry.mapped("nodes").items():
            node = Entry(given, entry.place.at(name, f'node "{name}"'), ("after", "when"))
            feed = _feed(node.split(FEED))
            after = [str(source) for source in node.slot.listed("after")]
            check_width(edges := edges + len(after), "edges", entry.place)
            step, when = self._step(node), self._optional(node.slot, "when")
            with node.place.blamed():
                built = built.node(str(name), step, after=after, when=when, **feed)
        for number, given in enumerate(entry.listed("edges"), 1):
            place = entry.place.at(given, f"edge {number}")
            if not isinstance(given, dict):
                raise place.which("must be a map, as in {source: a, target: b}.")
            edge = Fields(given, place)
            edge.allow(["source", "target", "when"])
            source, target = (str(edge.need(end)) for end in ("source", "target"))
            with place.blamed():
                built = built.edge(source, target, when=self._optional(edge, "when"))
        return built


def _feed(fields: Fields) -> dict[str, Any]:
    prompt = fields.text("prompt")
    return fields.values(Feed, ["handoff"]) | ({} if prompt is None else {"prompt": prompt})


def _behind(fields: Fields, step: AnyStep) -> AnyStep:
    """The step behind its prompt, under its own name."""
    if not (feed := _feed(fields)):
        return step
    with fields.place.blamed():
        return pipeline(step.name, description=step.plan.description).step(step, **feed)


def _check_alone(fields: Fields, whole_file: bool) -> None:
    if not whole_file and (found := _EARLIER.search(fields.text("prompt") or "")):
        raise fields.place.at(fields.get("prompt")).error(
            f"this prompt sees only its own input, {{previous}}, and not {{{found[1]}}}. "
            "Put the prompt on the whole stage."
        )
