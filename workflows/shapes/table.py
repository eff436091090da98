"""Which code runs which kind of plan."""

from collections.abc import Callable
from typing import Any

from stretto.core.steps import ask as asks, loop as loops, step as steps
from stretto.core.wire.plans import AskPlan, LoopPlan, MapPlan, Options, SavedPlan
from stretto.workflows.runtime.children import saved
from stretto.workflows.runtime.scope import Shape
from stretto.workflows.shapes.agent.loop import agent
from stretto.workflows.shapes.ask import ask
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
from stretto.workflows.shapes.trial import trial

BUILT: dict[str, tuple[type[Options], Callable[..., steps.Step[Any, Any]], Shape]] = {
    "ask": (AskPlan, asks.ask, ask),
    "loop": (LoopPlan, loops.loop, loop),
    "map": (MapPlan, steps.Step.map, map),
    "saved": (SavedPlan, steps.saved, saved),
}
"""Shapes whose builders take their plans' fields by name. Their markdown form follows."""

SHAPES: dict[str, Shape] = {
    **{kind: run for kind, (*_, run) in BUILT.items()},
    "agent": agent,
    "cascade": cascade,
    "failover": failover,
    "flow": flow,
    "function": function,
    "graph": graph,
    "pipeline": pipeline,
    "pool": pool,
    "race": race,
    "trial": trial,
}
