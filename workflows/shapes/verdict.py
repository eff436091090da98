"""Any step as a yes or a no, or as a score."""

import math
import re
from contextlib import suppress
from typing import Any

from stretto.core.data.errors import StepError
from stretto.core.data.plain import Json, as_text, digest
from stretto.core.data.results import Result
from stretto.core.data.round_trip import written
from stretto.core.data.values import Value, essence
from stretto.core.wire.plans import Plan
from stretto.workflows.runtime.scope import Scope

_WORD = re.compile(r"\W*(?:(yes|true|accept(?:ed)?|pass)|(no|false|reject(?:ed)?|fail))\b", re.I)


def for_judge(task: Value, result: Result[Any], expected: Json = None) -> Value:
    data, origin = written(result)
    known = [] if expected is None else [f"\n\nExpected:\n{as_text(expected)}"]
    return Value(
        data=data,
        origin=origin,
        text=f"Task:\n{task.prompt}\n\nAnswer:\n{result.text}{''.join(known)}",
        files=result.files,
        form="results",
        identity=digest(task.key, essence(result), *known),
    )


async def rating(judge: Plan, value: Value, scope: Scope) -> float:
    return as_number(judge.name, (await scope(judge, value)).output)


def as_number(name: str, given: Json) -> float:
    """A number, an object with one, or else 1 for a yes and 0 for a no."""
    number = given
    if isinstance(given, dict):
        numbers = [field for field in given.values() if isinstance(field, int | float)]
        number = numbers[0] if len(numbers) == 1 else given.get("score", given)
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(found := float(number)):
            return found
    with suppress(StepError):
        if given is not None:
            return float(_as_bool(name, given))
    raise StepError(
        f'"{name}" gave {str(given)[:80]!r}, which is no score. Have it give a number or a bool '
        "(an agent: output=float), or an object with a field `score`.",
        "invalid_output",
    )


async def holds(judge: Plan, value: Value, scope: Scope, label: str | None = None) -> bool:
    return _as_bool(judge.name, (await scope(judge, value, label)).output)


def _as_bool(name: str, verdict: Json) -> bool:
    """A bool, an object with one boolean field, or text that starts with yes or no."""
    if isinstance(verdict, dict):
        flags = {name: field for name, field in verdict.items() if isinstance(field, bool)}
        verdict = next(iter(flags.values())) if len(flags) == 1 else flags.get("accept", verdict)
    if isinstance(verdict, str) and (word := _WORD.match(verdict)):
        return bool(word[1])
    if verdict is None or isinstance(verdict, int):
        return bool(verdict)
    raise StepError(
        f'"{name}" gave {str(verdict)[:80]!r}, which is neither a yes nor a no. Have it give '
        "a bool (an agent: output=bool), or an object with a boolean field `accept`.",
        "invalid_output",
    )
