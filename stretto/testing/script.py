"""Which reply a request gets, or why it gets none."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stretto.activities.models.prices import listing
from stretto.testing.batches import Batches
from stretto.testing.billing import Billing
from stretto.testing.checks import anthropic, openai
from stretto.testing.checks.refusals import Refusal
from stretto.testing.limits import Limit, window_refusal
from stretto.testing.log import Request
from stretto.testing.replies import Fail, Raw

Match = str | Callable[[Request], object]

_FITS_ANY_WINDOW = 32_000
"""Bytes below which the price library, which is slow to load, is not asked."""


@dataclass
class Rule:
    match: Match
    instructions: str
    prompt: str
    replies: list[Any]

    def fits(self, request: Request) -> bool:
        if self.instructions not in request.instructions or self.prompt not in request.prompt:
            return False
        return (
            is_named(self.match, request)
            if isinstance(self.match, str)
            else bool(self.match(request))
        )

    def take(self) -> Any:
        return self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]


def is_named(name: str, request: Request) -> bool:
    """Whether `name` is the model, with or without its provider, or ends the agent's path."""
    if name == "*" or f"/{request.step}".endswith(f"/{name}"):
        return True
    return request.model in (name, name.partition(":")[2] or name)


class Script:
    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.billing = Billing()
        self.batches = Batches()
        self.limits: list[Limit] = []
        self.refused: list[Request] = []
        self.rules: list[Rule] = []
        self.unscripted: list[Request] = []
        self.faults: list[Exception] = []
        self.steps: dict[str, str] = {}
        """The path of each call, by its idempotency key."""
        self.compatible: set[str] = set()
        """The models of providers whose rules are unknown."""
        self._sent_raw = False

    def refusal(self, request: Request, strict: bool) -> Fail | None:
        """What the real API would say before any model saw the request."""
        limits = [limit for limit in reversed(self.limits) if is_named(limit.name, request)]
        window = next((limit.window for limit in limits if limit.window), None)
        if strict and request.model not in self.compatible:
            try:
                self._check(request)
            except Refusal as refusal:
                return Fail(400, refusal.message, code=refusal.code, param=refusal.param)
            if not window and int(request.headers.get("content-length", 0)) > _FITS_ANY_WINDOW:
                listed = listing((request.api.partition("-")[0], None, request.model))
                window = listed.context_window if listed else None
        if window and (too_long := window_refusal(request, window)):
            return too_long
        rated = next((limit for limit in limits if limit.requests or limit.tokens), None)
        return rated.rate_refusal(request) if rated and not request.batched else None

    def _check(self, request: Request) -> None:
        if request.api == "anthropic":
            anthropic.check(request.body, request.headers.get("anthropic-beta", ""), self._sent_raw)
        elif request.api == "openai":
            openai.check_chat(request.body)
        else:
            openai.check_responses(request.body)

    async def reply_to(self, request: Request) -> Any:
        """A 400 where the script is at fault, since no client tries that again."""
        try:
            rule = next((rule for rule in reversed(self.rules) if rule.fits(request)), None)
            if rule is None:
                self.unscripted.append(request)
                return Fail(400, _how_to_script(request))
            reply = rule.take()
            while callable(reply):
                reply = reply(request)
                reply = await reply if inspect.isawaitable(reply) else reply
            self._sent_raw |= isinstance(reply, Raw)
            return reply
        except Exception as error:
            return self.fault(error)

    def fault(self, error: Exception) -> Fail:
        self.faults.append(error)
        return Fail(400, f"the scripted reply raised {error!r}")

    def check(self) -> None:
        __tracebackhide__ = True
        if self.faults:
            raise self.faults[0]
        if self.unscripted:
            lines = list(dict.fromkeys(map(_how_to_script, self.unscripted)))
            raise AssertionError("\n".join(lines[:10]))


def _how_to_script(request: Request) -> str:
    agent = request.step.rpartition("/")[2]
    caller = request.step and f" from {request.step}"
    return (
        f"unscripted call{caller} to the model {request.model!r}, with the instructions "
        f"{request.instructions[:80]!r} and the prompt {request.prompt[:80]!r}. "
        f"Script it: models.on({agent or request.model!r}, 'its reply')"
    )
