"""A model provider on a bad day. The seed fixes what happens to each try of each call."""

import random
from collections import Counter

from stretto.testing import Cut, Fail, Say, Stall, Use

from .answers import answer
from .judge import USAGE, content_of

FAULTS = {
    "429": Fail(429, retry_after=0.2),
    "500": Fail(500),
    "503": Fail(503),
    "cut": Cut("half an ans"),
    "dropped": Cut("half an ans", drop=True),
    "stall": Stall("half an ans"),
    "401": Fail(401, delay=0.1),  # not retried, so its run fails and is resumed
}


class Provider:
    def __init__(self, seed, fault_rate, latency):
        self.injected = Counter()
        self._seed, self._fault_rate, self._latency = seed, fault_rate, latency
        self._tries = Counter()

    def __call__(self, request):
        if request.model == "down":
            return Fail(529)
        call = content_of(request)
        self._tries[call] += 1
        dice = random.Random(f"{self._seed} {call} {self._tries[call]}")
        if dice.random() < self._fault_rate:
            fault = dice.choice(list(FAULTS))
            self.injected[fault] += 1
            return FAULTS[fault]
        seconds = self._latency * dice.uniform(0.2, 1.8) * (2 if request.model == "slow" else 1)
        reply = answer(request)
        if isinstance(reply, Use):
            return [reply, Say(delay=seconds, usage=USAGE)]
        return Say(reply, delay=seconds / 2, chunks=3, chunk_delay=seconds / 4, usage=USAGE)
