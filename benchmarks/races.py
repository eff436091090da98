"""How soon after the winner's answer a race's loser is cut off, as the model server sees it."""

import uuid

from lab import Lab
from targets import Target
from temporalio.worker import Worker

from stretto import Agent, Client, connect, race
from stretto.activities.registry import activities
from stretto.workers.worker import make_worker

RACE = race("race", [Agent(name, model=f"openai:{name}") for name in ("winner", "loser")])


async def races(lab: Lab, rounds: int | None) -> list[Target]:
    """For the second, one worker runs only the workflow, and another only the calls."""
    queue = uuid.uuid4().hex
    async with connect() as local, connect(steps=[RACE], task_queue=queue) as remote:
        together = await _longest_gap(lab, local, rounds or 7)
        deciding = make_worker(remote.temporal, remote.plugin, queue, no_remote_activities=True)
        calling = Worker(
            local.temporal,
            task_queue=queue,
            activities=activities(local.plugin.services, local.plugin.host.around),
            max_heartbeat_throttle_interval=deciding.config()["max_heartbeat_throttle_interval"],
        )
        async with deciding, calling:
            apart = await _longest_gap(lab, remote, rounds or 7)
    title = "A race's loser is cut off, on {} worker (slowest round)"
    return [
        Target(title.format("the same"), together, most=0.3, unit=" s"),
        Target(title.format("another"), apart, most=1, unit=" s"),
    ]


async def _longest_gap(lab: Lab, client: Client, rounds: int) -> float:
    gaps = []
    for _ in range(rounds):
        lab.models.ask()
        assert (await client.run(RACE, "go")).winner == "winner"
        ended = dict(lab.models.ask())
        gaps.append(ended["loser"] - ended["winner"])
    return max(gaps)
