"""Whose turn it is in a pool. It is a call, so that a resumed run goes to the same agent."""

from collections import Counter

from stretto.activities.runtime.call import Call
from stretto.activities.runtime.services import Services
from stretto.core.wire.calls import MemberRequest


class Served:
    """How many prompts each pool has handed out on this worker."""

    def __init__(self, services: Services) -> None:
        self.served: Counter[str] = Counter()


async def next_member(request: MemberRequest, call: Call) -> int:
    served = call.services.get(Served).served
    served[request.pool] += 1
    return (served[request.pool] - 1) % request.members
