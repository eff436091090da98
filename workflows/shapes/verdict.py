"""Any step as a yes or a no."""

import re

from stretto.core.data.errors import StepError
from stretto.core.data.values import Value
from stretto.core.wire.plans import Plan
from stretto.workflows.runtime.scope import Scope

_WORD = re.compile(r"\W*(?:(yes|true|accept(?:ed)?|pass)|(no|false|reject(?:ed)?|fail))\b", re.I)


async def holds(judge: Plan, value: Value, scope: Scope, label: str | None = None) -> bool:
    """A bool, an object with one boolean field, or text that starts with yes or no."""
    verdict = (await scope(judge, value, label)).output
    if isinstance(verdict, dict):
        flags = {name: field for name, field in verdict.items() if isinstance(field, bool)}
        verdict = next(iter(flags.values())) if len(flags) == 1 else flags.get("accept", verdict)
    if isinstance(verdict, str) and (word := _WORD.match(verdict)):
        return bool(word[1])
    if verdict is None or isinstance(verdict, int):
        return bool(verdict)
    raise StepError(
        f'"{judge.name}" gave {str(verdict)[:80]!r}, which is neither a yes nor a no. Have it give '
        "a bool (an agent: output=bool), or an object with a boolean field `accept`.",
        "invalid_output",
    )
