"""Which code runs which kind of plan."""

from stretto.workflows.agent import agent
from stretto.workflows.cascade import cascade
from stretto.workflows.children import saved
from stretto.workflows.failover import failover
from stretto.workflows.flow import flow
from stretto.workflows.function import function
from stretto.workflows.graph import graph
from stretto.workflows.loop import loop
from stretto.workflows.map import map
from stretto.workflows.pipeline import pipeline
from stretto.workflows.pool import pool
from stretto.workflows.race import race
from stretto.workflows.run import Shape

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
