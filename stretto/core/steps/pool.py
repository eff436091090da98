"""Spreads prompts over agents, a limited number at a time."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, Unpack

from stretto.core.data.errors import DefinitionError, defining, listed
from stretto.core.data.plain import Data
from stretto.core.data.results import Result, StageResult
from stretto.core.data.usage import Usage
from stretto.core.steps import runner
from stretto.core.steps.contests import agent_for
from stretto.core.steps.output_types import any_of, winner_of
from stretto.core.steps.step import Limits, Out, Step
from stretto.core.wire.plans import Labels, PoolPlan


class PoolCost(Data):
    total: Usage
    by_agent: dict[str, Usage]


class Pool(Step[Any, Out]):
    """A result's `winner` is the agent that answered.

    `async with` opens a client if none is open, and stops the pool's warm processes at its end.
    """

    def __init__(self, fields: dict[str, Any], agents: Sequence[Step[Any, Any] | str]) -> None:
        name = fields["name"]
        if not (agents := listed(agents, f'pool "{name}": the agents')):
            raise DefinitionError(f'pool "{name}" has no agents. Give it a list of at least one.')
        self._agents = [agent_for(agent, f"{name}/{index}") for index, agent in enumerate(agents)]
        for other in (agent.plan for agent in self._agents if agent.plan.kind != "agent"):
            raise DefinitionError(
                f'pool "{name}": "{other.name}" is a {other.kind}, and a pool holds only agents '
                "and models. Put the pool inside that step instead."
            )
        with defining(name):
            plan = PoolPlan.model_validate({**fields, "agents": [a.plan for a in self._agents]})
        super().__init__(plan, output_type=any_of(self._agents), holds=self._agents)
        self._spent: dict[str, tuple[str, Usage]] = {}
        """By run, since a run that is resumed or asked for again reports all its usage again."""
        self._blocks: list[AbstractAsyncContextManager[None]] = []

    @property
    def cost(self) -> PoolCost:
        """What this pool and its variants spent, in the runs of them that this process saw end."""
        labels = map(Labels(), (agent.plan for agent in self._agents))
        by_agent = dict.fromkeys(labels, Usage())
        for agent, usage in self._spent.values():
            by_agent[agent] = by_agent.get(agent, Usage()) + usage
        return PoolCost(total=sum(by_agent.values(), Usage()), by_agent=by_agent)

    def ended(self, result: Result[Any]) -> None:
        for attempt in result.attempts:
            self._spent[result.id] = attempt.step, result.usage

    async def __aenter__(self) -> Self:
        block = runner.outside().serving_pool(self.name)
        await block.__aenter__()
        self._blocks.append(block)
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._blocks.pop().__aexit__(*error)

    def _type_given(self, result: Result[Any] | StageResult) -> Any:
        return winner_of(self._agents, result)

    def _answering(self, output: Any) -> Step[Any, Any]:
        agents = [agent.using(output=output) for agent in self._agents]
        variant: Pool[Any] = Pool(self._plan.model_dump(exclude={"agents"}), agents)
        variant._spent = self._spent
        return variant


def pool(
    name: str, agents: Sequence[Step[Any, Out] | str], *, capacity: int, **limits: Unpack[Limits]
) -> Pool[Out]:
    """Give each prompt to the next of `agents`, with at most `capacity` at once on a worker.

    Prompts wait in order of arrival, which uses up no timeout. Coding agents are kept warm, and
    each prompt has a session of its own. A string is a model.
    """
    return Pool({"kind": "pool", "name": name, "capacity": capacity, **limits}, agents)
