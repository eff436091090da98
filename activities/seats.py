"""Whose turn it is in a pool. It is a call, so that a resumed run goes to the same agent."""

from collections import Counter

from stretto.activities.call import Call
from stretto.activities.services import Services
from stretto.core.calls import SeatRequest


class Rota:
    """How many prompts each pool has handed out on this worker."""

    def __init__(self, services: Services) -> None:
        self.served: Counter[str] = Counter()


async def take_seat(request: SeatRequest, call: Call) -> int:
    served = call.services.get(Rota).served
    served[request.pool] += 1
    return (served[request.pool] - 1) % request.members
