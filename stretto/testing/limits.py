"""How much a scripted model takes: at once, and in a second."""

import math
import time
from dataclasses import dataclass

from stretto.testing.log import Request
from stretto.testing.replies import Fail


class Bucket:
    """Starts full, and refills evenly."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._rate = per_second
        self.size = self._level = max(1, per_second * burst)
        self._at = time.monotonic()

    def wait_for(self, amount: float) -> float:
        now = time.monotonic()
        self._level = min(self.size, self._level + (now - self._at) * self._rate)
        self._at = now
        return (amount - self._level) / self._rate

    def take(self, amount: float) -> None:
        self._level -= amount


@dataclass
class Limit:
    name: str
    window: int | None
    requests: Bucket | None
    tokens: Bucket | None
    retry_after: bool

    def rate_refusal(self, request: Request) -> Fail | None:
        """Counts the request, unless it is refused."""
        needs = [(self.requests, 1)] if self.requests else []
        if self.tokens:
            if request.tokens > self.tokens.size:
                return Fail(429, f"Request too large for {request.model} on tokens per min (TPM).")
            needs.append((self.tokens, request.tokens))
        if (wait := max((bucket.wait_for(amount) for bucket, amount in needs), default=0)) > 0:
            seconds = math.ceil(wait) if self.retry_after else None
            return Fail(429, f"Rate limit reached for {request.model}.", retry_after=seconds)
        for bucket, amount in needs:
            bucket.take(amount)
        return None


def window_refusal(request: Request, window: int) -> Fail | None:
    if request.tokens <= window:
        return None
    if request.api == "anthropic":
        return Fail(400, f"prompt is too long: {request.tokens} tokens > {window} maximum")
    message = (
        f"This model's maximum context length is {window} tokens. "
        f"However, your messages resulted in {request.tokens} tokens."
    )
    return Fail(400, message, code="context_length_exceeded")
