"""Which code runs which kind of plan."""

from stretto.workflows.runtime.children import saved
from stretto.workflows.runtime.scope import Shape
from stretto.workflows.shapes.agent.loop import agent
from stretto.workflows.shapes.cascade import cascade
from stretto.workflows.shapes.failover import failover
from stretto.workflows.shapes.flow import flow
from stretto.workflows.shapes.function import function
from stretto.workflows.shapes.graph import graph
from stretto.workflows.shapes.loop import loop
from stretto.workflows.shapes.map.layout import map
from stretto.workflows.shapes.pipeline import pipeline
from stretto.workflows.shapes.pool import pool
from stretto.workflows.shapes.race import race

SHAPES: dict[str, Shape] = {
    "agent": agent,
    "cascade": cascade,
    "failover": failover,
    "flow": flow,
    "function": function,
    "graph": graph,
    "loop": loop,
    "map": map,
    "pipeline": pipeline,
    "pool": pool,
    "race": race,
    "saved": saved,
}
