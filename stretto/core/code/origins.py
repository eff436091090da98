"""Where a variable's value came from, for when that value says too little or too much."""

import ast
import functools
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from stretto.core.code.objects import variable
from stretto.core.code.ownership import Project
from stretto.core.code.sources import Namespace, Source, source_of
from stretto.core.code.summaries import Summary, summary_of

_VOLATILE = frozenset(
    str.split(
        "randint randrange getrandbits "
        "time time_ns monotonic perf_counter now utcnow today uuid1 uuid4 uuid7 getpid "
        "gethostname random urandom token_hex token_urlsafe mkdtemp mktemp TemporaryDirectory "
        "id hash"
    )
)
_READ_IN = ("environ", "getenv", "argv", "open", "read", "load", "fetch", "execute")
PLACES = {"__file__", "cwd", "getcwd", "resolve", "abspath", "absolute"}


class Origin(NamedTuple):
    """An expression that was worked out once, as a module was loaded or an object made."""

    expression: ast.expr
    home: Namespace

    @property
    def summary(self) -> Summary:
        return _summary(self.expression)


def origin_of(home: Namespace, name: str, project: Project, depth: int = 0) -> Origin | None:
    match _binding(source_of(home), name):
        case ast.expr() as expression:
            return Origin(expression, home)
        case (module, level, attribute) if depth < 5:
            if project.has(found := project.imported(home, module, level, attribute)):
                return origin_of(vars(found), attribute, project, depth + 1)
    return None


def words(origin: Origin | None, project: Project, depth: int = 0) -> set[str]:
    """What it uses from outside the project, also through other variables and functions."""
    if origin is None or depth > 5:
        return set()
    found = origin.summary.methods - {"time"}
    if {"Set", "SetComp"}.intersection(origin.summary.tokens):
        found.add("set")
    for name, *path in origin.summary.reads:
        home, value = origin.home, variable(origin.home, name, None)
        if path and isinstance(value, ModuleType) and project.has(value):
            home, name, value = vars(value), path[0], variable(vars(value), path[0], None)
        if value is None or callable(value) or isinstance(value, ModuleType) or name[:2] == "__":
            found |= (
                results(value, project, depth + 1) if project.has(value) else {*(path or [name])}
            )
        else:
            found |= words(origin_of(home, name, project), project, depth + 1)
            found |= {"set"} if isinstance(value, set | frozenset) else set()
    return found


def results(function: Any, project: Project, depth: int = 0) -> set[str]:
    """The `words` of what a function returns."""
    if not (isinstance(function, FunctionType) and project.has(function)):
        return {getattr(function, "__name__", "")}
    origins = (Origin(each, function.__globals__) for each in summary_of(function, True).returned)
    named = summary_of(function).attributes.union(name for name, *_ in summary_of(function).reads)
    reading = {word for word in named if word.startswith(_READ_IN)}
    return reading.union(*(words(each, project, depth) for each in origins))


def is_volatile(used: set[str]) -> bool:
    """It differs in each process. What is read from a file or the environment always counts."""
    return bool(used & _VOLATILE) and not any(word.startswith(_READ_IN) for word in used)


@functools.lru_cache(maxsize=16384)
def _binding(source: Source, name: str) -> Any:
    """None also where there are several, since any of them may have been the one."""
    found = [
        each.value
        if isinstance(each, ast.Assign | ast.AnnAssign)
        else Summary().read(each).imports.get(name)
        for each in source.bindings(name)
    ]
    found = [each for each in found if each]
    return found[0] if len(found) == 1 else None


@functools.lru_cache(maxsize=16384)
def _summary(expression: ast.expr) -> Summary:
    return Summary().read(expression)
