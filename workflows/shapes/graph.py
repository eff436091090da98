"""Run each node once those before it have ended, or skip it if no edge to it holds."""

import asyncio
from typing import Any

from stretto.core.data.results import Result, StageResult
from stretto.core.data.values import Value
from stretto.core.steps.graph import ancestors
from stretto.core.wire.plans import Edge, GraphNode, GraphPlan, Labels
from stretto.workflows.runtime.open_work import together
from stretto.workflows.runtime.scope import Scope
from stretto.workflows.shapes.handoff import feed
from stretto.workflows.shapes.verdict import holds


async def graph(plan: GraphPlan, initial: Value, outer: Scope) -> Result[Any]:
    before = ancestors(plan)
    ended = {node.name: asyncio.Event() for node in plan.nodes}
    results: dict[str, Result[Any]] = {}
    followed: set[str] = set()

    async def live(edge: Edge) -> bool:
        await ended[edge.source].wait()
        if edge.source not in results or edge.when is None:
            return edge.source in results
        label = f"{edge.source}->{edge.target}"
        return await holds(edge.when, Value.after(results[edge.source]), outer, label)

    async def visit(node: GraphNode) -> None:
        edges = [edge for edge in plan.edges if edge.target == node.name]
        sources = {edge.source: results[edge.source] for edge in edges if await live(edge)}
        if edges and not sources:
            outer.result.stages.append(StageResult(type="serial", name=node.name, skipped=True))
            outer.emit("stage_skipped", name=node.name)
            outer.leave_out(node.name)
        else:
            followed.update(sources)
            results[node.name] = await run(node, sources, len(edges) > 1)
        ended[node.name].set()

    async def run(node: GraphNode, sources: dict[str, Result[Any]], joins: bool) -> Result[Any]:
        scope = outer
        for name in before[node.name]:
            scope = scope.redoing(name)
        previous = _merged(sources, joins) if sources else None
        value = Value.after(previous) if previous else initial
        earlier = {name: results.get(name) or Result() for name in before[node.name]}
        with scope.stage(type="serial", name=node.name) as (scope, about):
            prompting = scope.but(salt=f"{scope.ambient.salt}/{node.name}")
            value = await feed(node, value, initial, earlier, previous, prompting, Labels())
            result = await scope(node.step, value, node.name)
            about.update(winner=result.winner, attempts=result.attempts)
        return result

    await together([visit(node) for node in plan.nodes])
    order = {node.name: place for place, node in enumerate(plan.nodes)}
    outer.result.stages.sort(key=lambda stage: order[stage.name or ""])
    last = {name: results[name] for name in order if name in results and name not in followed}
    return _merged(last, len(last) != 1)


def _merged(results: dict[str, Result[Any]], by_name: bool) -> Result[Any]:
    if not by_name:
        return next(iter(results.values()))
    joined = Value.joining(results, by_name=True)
    return Result.of(joined.data, joined.files, joined.origin)
