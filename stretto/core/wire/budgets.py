"""What the workflows of one run tell each other, so that its budgets hold across all of them."""

from stretto.core.data.errors import ErrorInfo
from stretto.core.data.plain import Data
from stretto.core.data.usage import Account

Amounts = dict[str, int]
"""By unit: `tokens`, and `usd` in whole picodollars, so that what is given back adds up exactly."""

Rate = tuple[float, float]
"""USD for a token in, and for a token out."""

Answers = dict[str, tuple[int, Amounts]]
"""By step: how many of its calls have ended, and the most that one cost beyond its size."""


class Claim(Data):
    """What is known of a call's cost before it starts."""

    step: str
    size: int
    max_tokens: int | None
    rate: Rate


class Statement(Data):
    """A child's news: what it has spent, what its parent need no longer hold, and what waits."""

    account: Account
    released: Amounts
    answers: Answers
    claim: Claim | None = None
    waiting: int = 0


class Grant(Data):
    """What a child may spend unasked. With `one_call`, on one call only: it overdraws a budget."""

    amounts: Amounts = {}
    one_call: bool = False
    refusal: ErrorInfo | None = None
    answers: Answers = {}
    rates: dict[str, Rate] = {}
