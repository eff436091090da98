"""What one session has cost, from whichever figures its agent reports."""

from collections import Counter

from stretto.activities.acp.catalog import Choice
from stretto.activities.models.prices import estimate_tokens, spend_of
from stretto.core.data.plain import Json
from stretto.core.data.settings import Settings
from stretto.core.data.usage import NOTHING, Spend


class Meter:
    def __init__(self, choice: Choice, settings: Settings) -> None:
        self._choice, self._settings = choice, settings
        self._prompts = self._answers = self._counted = 0
        self._sent = self._received = 0
        self._turns: Counter[str] = Counter()
        self._session: Counter[str] | None = None
        self._contexts = 0
        """The sum of the context sizes that it reported: about one for each model request."""
        self._cost: float | None = None
        self._partial = False

    def sent(self, text: str) -> None:
        self._prompts += 1
        self._sent += len(text)

    def received(self, text: str) -> None:
        self._received += len(text)

    def update(self, report: dict[str, Json]) -> None:
        """Its cost and cumulative usage cover the whole session so far."""
        match report.get("cost"):
            case {"amount": int(amount) | float(amount), "currency": "USD"} if 0 <= amount < 1e9:
                self._cost = amount
        self._session = _tokens(report.get("cumulativeUsage")) or self._session
        if isinstance(used := report.get("used"), int):
            self._contexts += max(used, 0)

    def ended(self, answer: dict[str, Json], *, partial: bool) -> None:
        self._answers += answer.get("stopReason") != "cancelled"
        if tokens := _tokens(answer.get("usage")):
            self._turns += tokens
            self._counted += 1
            self._partial |= partial

    def __call__(self) -> Spend:
        if not self._prompts:
            return NOTHING
        tokens = self._session or self._turns
        known = self._session or self._counted == self._prompts
        spend = spend_of(
            self._choice.name,
            self._settings,
            tokens["read"] if known else None,
            tokens["written"] if known else None,
            cache_read_tokens=tokens["cached"],
            input_estimate=max(tokens["read"], self._contexts, estimate_tokens(self._sent)),
            output_estimate=max(tokens["written"], estimate_tokens(self._received)),
            cut_off=self._answers < self._prompts,
            # opencode reports 0 for a model that it has no price for.
            cost_usd=self._cost if self._cost or not (tokens or self._received) else None,
        )
        if self._partial and not self._session:
            usage = spend.usage.model_copy(update={"estimated": True})
            return spend.model_copy(update={"usage": usage})
        return spend


def _tokens(usage: Json) -> Counter[str] | None:
    read, written = ((usage or {}).get(name) for name in ("inputTokens", "outputTokens"))
    if not (isinstance(read, int) and isinstance(written, int)) or read + written <= 0:
        return None
    cached = usage.get("cachedReadTokens") or 0
    # The protocol counts these within input and output, but several agents count them apart.
    if (usage.get("totalTokens") or 0) > read + written:
        read += cached + (usage.get("cachedWriteTokens") or 0)
        written = max(written, usage["totalTokens"] - read)
    return Counter(read=read, written=written, cached=cached)
