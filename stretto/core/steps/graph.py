"""Steps joined by edges, each running as soon as those before it have ended."""

import graphlib
from collections.abc import Callable, Sequence
from typing import Any, Unpack, cast

from stretto.core.code.signatures import Predicate
from stretto.core.data.errors import DefinitionError, defining, suggest
from stretto.core.steps.functions import as_step, in_role
from stretto.core.steps.prompts import Prompt, check_template, prompt_step
from stretto.core.steps.step import Limits, Step, planned
from stretto.core.wire.plans import Edge, GraphNode, GraphPlan, Handoff, grown

Condition = Step[Any, Any] | Callable[[Any], object]


class Graph(Step[Any, Any]):
    """A node runs if any edge to it holds, and is skipped otherwise.

    It gets the output of the one node before it or, after several, their outputs by name. The
    graph's output is that of the last node that ran or, if there are several, theirs by name.
    """

    _types: dict[str, Any] = {}

    def node(
        self,
        name: str,
        step: Step[Any, Any] | Callable[..., Any],
        *,
        after: str | Sequence[str] = (),
        when: Condition | None = None,
        prompt: Prompt | None = None,
        handoff: Handoff = "artifacts",
    ) -> Graph:
        """Add a node. Its prompt may name any node before it, as in `{draft}`."""
        sources = [after] if isinstance(after, str) else list(after)
        if name in self._types:
            raise DefinitionError(f'graph "{self.name}" has two nodes named "{name}". Rename one.')
        if when is not None and not sources:
            raise DefinitionError(f'graph "{self.name}": node "{name}" has `when` but no `after`.')
        takes = self._types.get(sources[0], Any) if len(sources) == 1 and not prompt else Any
        made = as_step(step, f"{self.name}/{name}", takes)
        maker: Any = prompt
        if callable(prompt):
            maker = prompt_step(prompt, f"{self.name}/{name}/prompt", self.input_type, self._types)
        with defining(self.name):
            node = GraphNode(
                name=name, step=made.plan, prompt=getattr(maker, "plan", maker), handoff=handoff
            )
        larger = self._following(grown(self._plan, "nodes", node), made, maker)
        larger._types = {**self._types, name: made.output_type}
        if not self._types and prompt is None:
            larger._first = made
        for source in sources:
            larger = larger.edge(source, name, when=when)
        return larger._typed()

    def edge(self, source: str, target: str, *, when: Condition | None = None) -> Graph:
        """Make `target` wait for `source`. With `when`, the edge holds only for some outputs."""
        condition = None
        if when is not None:
            place = f"{self.name}/{source}/{target}/when"
            condition = in_role(when, place, self._types.get(source, Any), Predicate)
        edge = Edge(source=source, target=target, when=condition.plan if condition else None)
        larger = self._following(grown(self._plan, "edges", edge), condition)
        if target == next(iter(self._types), None):
            larger._first = None
        if any(each.source == target for each in larger._graph.edges):  # else it closes no cycle
            _in_order(larger._graph)
        return larger._typed()

    @property
    def plan(self) -> GraphPlan:
        """Names are checked here, because a node may name one that is added after it."""
        graph = self._graph
        for edge in graph.edges:
            for name in {edge.source, edge.target} - self._types.keys():
                raise DefinitionError(
                    f'graph "{self.name}": an edge names "{name}", which is not a node.'
                    f"{suggest(name, self._types)}"
                )
        before = ancestors(graph)
        for node in graph.nodes:
            if isinstance(node.prompt, str):
                place = f'graph "{self.name}", node "{node.name}"'
                check_template(node.prompt, place, before[node.name])
        return graph

    @property
    def _graph(self) -> GraphPlan:
        return cast(GraphPlan, self._plan)

    def _typed(self) -> Graph:
        """The output's type is known when the same node always ends the graph."""
        edges = self._graph.edges
        ends = list(self._types.keys() - {edge.source for edge in edges})
        certain = len(ends) == 1 and not any(edge.when for edge in edges)
        self.output_type = self._types[ends[0]] if certain else Any
        return self


def graph(name: str, input: Any = Any, **limits: Unpack[Limits]) -> Graph:
    """Start a graph. Add to it with `.node` and `.edge`."""
    return Graph(planned(GraphPlan, "graph", name, **limits), input_type=input)


def ancestors(plan: GraphPlan) -> dict[str, list[str]]:
    """For each node, all nodes before it. Both are in an order in which they could run."""
    before: dict[str, list[str]] = {}
    for name, sources in _in_order(plan).items():
        chains = (earlier for source in sources for earlier in (*before[source], source))
        before[name] = list(dict.fromkeys(chains))
    return before


def _in_order(plan: GraphPlan) -> dict[str, list[str]]:
    """Each node after those that it waits for, and with them. Refuses a cycle."""
    sources: dict[str, list[str]] = {node.name: [] for node in plan.nodes}
    for edge in plan.edges:
        sources.setdefault(edge.target, []).append(edge.source)
    try:
        order = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise DefinitionError(
            f'graph "{plan.name}" has a cycle: {" -> ".join(error.args[1])}. '
            "Remove an edge, or use loop() to repeat a step."
        ) from None
    return {name: sources.get(name, []) for name in order}
