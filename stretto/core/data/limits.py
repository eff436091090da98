"""What a run may be given: how large and deep an input, which JSON text, budget and time."""

import json
import re
from datetime import timedelta
from typing import Annotated, Any, NoReturn

import pydantic_core
from pydantic import BeforeValidator, ValidationError

from stretto.core.data.errors import DefinitionError, UsageError, problems
from stretto.core.data.plain import Json
from stretto.core.data.usage import Budget

MAX_INPUT_BYTES = 32 * 2**20
MAX_DEPTH = 100
"""A value is wrapped several times on its way, and pydantic reads JSON only 200 levels deep."""
_NUMBER, _UNITS = r"[0-9]+(?:\.[0-9]+)?", {"d": 86_400, "h": 3600, "m": 60, "s": 1, "": 1}


def check_size(name: str, *parts: Json) -> None:
    if (size := len(pydantic_core.to_json(parts))) > MAX_INPUT_BYTES:
        raise UsageError(
            f"{name} has {size:,} bytes as JSON; {MAX_INPUT_BYTES // 2**20} MB is the most. "
            "Pass it as a File, or run its rows with `stretto run --each`."
        )


def checked_budget(given: object) -> Budget | None:
    try:
        return None if given is None else Budget.model_validate(given)
    except ValidationError as error:
        raise UsageError(f"the budget is not valid: {'; '.join(problems(error))}.") from None


def _seconds(given: object) -> float:
    seconds = given.total_seconds() if isinstance(given, timedelta) else 0.0
    text = str(given).lower().replace(" ", "")[:50]
    if re.fullmatch(rf"({_NUMBER}[dhms])+|{_NUMBER}", text):
        seconds = sum(float(n) * _UNITS[u] for n, u in re.findall(rf"({_NUMBER})([dhms]?)", text))
    if not 0 < seconds <= 366 * _UNITS["d"]:
        raise ValueError(
            'must be a time of up to a year, such as "6h", "1h30m", "2d" or 90 (seconds)'
        )
    return seconds


Span = Annotated[float, BeforeValidator(_seconds)]
"""Seconds, which may be given as a `timedelta` or as text such as `6h`."""


def checked_span(given: object) -> float | None:
    try:
        return None if given is None else _seconds(given)
    except ValueError as error:
        raise UsageError(f"`within` {error}, not {given!r:.60}.") from None


def check_depth(value: Any) -> None:
    if too_deep(value):
        raise DefinitionError(f"a value is nested over {MAX_DEPTH} levels deep. Flatten it.")


def too_deep(value: Any) -> bool:
    """Also true of a value that contains itself."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = {id(each): each for each in level if isinstance(each, dict | list | tuple)}
        if not nests:
            return False
        level = [v for n in nests.values() for v in (n.values() if isinstance(n, dict) else n)]
    return True


def parse_json(text: str, name: str) -> Json:
    """Refuses what Python alone would let through: NaN, and a key with two values."""

    def refuse(word: str) -> NoReturn:
        raise UsageError(f"{name}: {word} is not JSON. Use null, or put it in quotes.")

    def distinct(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
        fields: dict[str, Json] = {}
        for key, value in pairs:
            if fields.setdefault(key, value) != value:
                raise UsageError(f'{name}: the key "{key}" has two values. Remove one.')
        return fields

    try:
        value = json.loads(text, parse_constant=refuse, object_pairs_hook=distinct)
        if not too_deep(value):
            return value
    except json.JSONDecodeError as error:
        line = f"line {error.lineno} " if "\n" in text else ""
        fault = f"{error.msg}: {line}column {error.colno}"
        raise UsageError(f"{name} is not valid JSON: {fault}. Correct it.") from None
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON: {error}. Correct it.") from None
    except RecursionError:
        pass
    raise UsageError(f"{name} is nested over {MAX_DEPTH} levels deep. Flatten it.")
