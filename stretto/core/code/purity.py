"""The short list of what plainly can't act. Whatever is not on it may."""

import builtins
import collections
import datetime
import decimal
import re
from typing import Any

_MODULES = frozenset(
    str.split(
        "abc annotated_types base64 bisect collections copy dataclasses datetime decimal "
        "difflib enum fractions functools hashlib heapq html itertools json math pydantic "
        "pydantic_core re statistics string textwrap types typing typing_extensions unicodedata"
    )
)
_NAMES = (
    *("urllib.parse.", "operator.itemgetter.", "uuid.UUID.", "stretto.core.data."),
    *("stretto.core.code.context.", "stretto.core.steps.", "_hashlib."),
)
_ACTING = "open print input exec eval compile getattr setattr delattr globals vars __import__ "
BUILTINS = frozenset(vars(builtins)) - {*_ACTING.split(), "breakpoint", "exit", "quit", "help"}
_DATA = (str, bytes, list, dict, set, int, float, re.Pattern, re.Match, decimal.Decimal)
METHODS = frozenset(
    name
    for kind in (*_DATA, datetime.datetime, datetime.timedelta, collections.Counter)
    for name in dir(kind)
).union(
    str.split(
        "model_dump model_dump_json model_copy model_validate model_validate_json hexdigest "
        "digest substitute popleft _asdict _replace"
    )
)


def is_pure_name(dotted: str) -> bool:
    return dotted.partition(".")[0] in _MODULES or f"{dotted}.".startswith(_NAMES)


def is_pure(thing: Any) -> bool:
    """For a class, function or object that is not the project's own."""
    named = thing if isinstance(thing, type) or type(thing).__name__ in _ROUTINES else type(thing)
    owner = getattr(named, "__objclass__", type(getattr(named, "__self__", None)))
    module, name = getattr(named, "__module__", None) or owner.__module__, named.__name__
    if module == "builtins":
        return name in BUILTINS or name in METHODS or name in ("NoneType", "ellipsis")
    return is_pure_name(f"{module}.{name}")


_ROUTINES = ("function", "builtin_function_or_method", "method_descriptor")
