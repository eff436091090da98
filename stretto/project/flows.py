"""What a flow's source shows: the steps that it names, and calls that would differ on replay."""

import ast
import inspect
import linecache
import re
from collections.abc import Iterator
from typing import Any

from stretto.core.code import registry
from stretto.core.code.signatures import underlying
from stretto.core.steps.step import Step
from stretto.core.wire.plans import FlowPlan
from stretto.project.sources import Place, place_of

_IN_A_STEP = "Do that in a @step"
_HAZARDS = [
    (
        r"time\.(time|monotonic|perf_counter|process_time|clock_gettime)(_ns)?"
        r"|datetime\.(datetime|date)\.(now|utcnow|today)",
        "reads the clock",
        f"{_IN_A_STEP}, or use temporalio.workflow.now()",
    ),
    (
        r"asyncio\.(as_completed|wait)",
        "gets its tasks in no fixed order",
        "Use the function of that name in temporalio.workflow",
    ),
    (r"time\.sleep", "blocks the worker", "Use asyncio.sleep(), which is durable"),
    (
        r"(numpy\.)?random\.(?!Random$)\w+|secrets\.(?!compare).+|uuid\.uuid[14678]|os\.urandom",
        "draws random values",
        f"{_IN_A_STEP}, or use temporalio.workflow.random()",
    ),
    (
        r"os\.(environb?|getenv|getcwd|getpid)",
        "reads the environment",
        f"{_IN_A_STEP}, or pass the value in as input",
    ),
    (
        r"(builtins|io)\.(open|input)"
        r"|(httpx|requests|aiohttp|urllib3|socket|subprocess|shutil|tempfile|sqlite3|smtplib|glob"
        r"|boto3|openai|anthropic|psycopg2?|asyncpg|redis|urllib\.request|http\.client)\..+"
        r"|os\.(system|popen|open|listdir|scandir|walk|stat|remove|unlink|rename|mkdir|makedirs)"
        r"|os\.path\.(exists|isfile|isdir|getsize|getmtime)"
        r"|asyncio\.(open_connection|create_subprocess_\w+)"
        r"|.+\.((read|write)_(text|bytes)|iterdir|rglob)|pathlib\.\w+\.(open|exists|glob|mkdir)",
        "does I/O",
        _IN_A_STEP,
    ),
    (
        r"(threading|multiprocessing|concurrent\.futures)\..+|asyncio\.to_thread",
        "uses threads",
        _IN_A_STEP,
    ),
]


class FlowSource:
    """Reads the flow, and the functions of its own package that it calls as plain functions."""

    def __init__(self, plan: FlowPlan) -> None:
        self.steps: list[Step[Any, Any]] = []
        self.hazards: list[tuple[Place, str]] = []
        self._name = plan.name
        self._read: set[object] = set()
        function = _plain(registry.find(plan.code).function)
        self._package = _package_of(function)
        self._function(function)

    def _function(self, function: Any) -> None:
        function = _plain(function)
        if not inspect.isfunction(function) or _package_of(function) != self._package:
            return
        if function in self._read:
            return
        self._read.add(function)
        module = ast.parse("".join(linecache.getlines(function.__code__.co_filename)))
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                first = min(part.lineno for part in (node, *node.decorator_list))
                if first == function.__code__.co_firstlineno:
                    self._body(node, _Scope(function, module, node))

    def _body(self, definition: ast.FunctionDef | ast.AsyncFunctionDef, scope: _Scope) -> None:
        for node in _inline(definition.body):
            if isinstance(node, ast.Name | ast.Attribute):
                found = scope.value(node)
                if isinstance(found, Step) and found not in self.steps:
                    self.steps.append(found)
                if scope.dotted(node) in ("os.environ", "os.environb"):
                    self._judge(node, scope)
            elif isinstance(node, ast.Call):
                self._judge(node.func, scope)
                self._function(scope.value(node.func))

    def _judge(self, node: ast.expr, scope: _Scope) -> None:
        dotted, place = scope.dotted(node), place_of(scope.file, node.lineno)
        for pattern, does, remedy in _HAZARDS:
            if re.fullmatch(pattern, dotted):
                message = (
                    f'flow "{self._name}" {does} with {ast.unparse(node)[:60]}, but a flow runs '
                    f"again on every replay. {remedy}."
                )
                self.hazards.append((place, message))
                return


class _Scope:
    """What the names in one function stand for."""

    def __init__(self, function: Any, module: ast.Module, definition: ast.AST) -> None:
        self.file: str = function.__code__.co_filename
        inside = list(ast.walk(definition))
        local = {n.arg for n in inside if isinstance(n, ast.arg)} | {
            n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        }
        self._local = local
        outer = {k: v for k, v in _imports(list(ast.walk(module))).items() if k not in local}
        self._imports = outer | _imports(inside)
        known = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        self._values = {name: value for name, value in known.items() if name not in local}

    def value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute) and inspect.ismodule(module := self.value(node.value)):
            return vars(module).get(node.attr)
        return self._values.get(node.id) if isinstance(node, ast.Name) else None

    def dotted(self, node: ast.expr) -> str:
        """The full name, such as `datetime.datetime.now`, with `?` for what isn't known."""
        match node:
            case ast.Attribute():
                return f"{self.dotted(node.value)}.{node.attr}"
            case ast.Call() if (made := self.dotted(node.func)).startswith("pathlib."):
                return made
            case ast.Name() if node.id in self._imports:
                return self._imports[node.id]
            case ast.Name() if node.id in self._values:
                value = self._values[node.id]
                own = getattr(value, "__name__", None) if callable(value) else None
                kind = type(value)
                if isinstance(own, str):
                    return f"{value.__module__}.{own}"
                return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
            case ast.Name() if node.id not in self._local:
                return f"builtins.{node.id}"
        return "?"


def _imports(nodes: list[ast.AST]) -> dict[str, str]:
    names = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                names[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                names[alias.asname or alias.name] = f"{'.' * node.level}{node.module}.{alias.name}"
    return names


def _inline(nodes: Any) -> Iterator[ast.AST]:
    """All that runs in the flow itself, which a nested `@step` does not."""
    for node in nodes:
        decorators = map(ast.unparse, getattr(node, "decorator_list", ()))
        if not any(re.match(r"(\w+\.)?step\b", decorator) for decorator in decorators):
            yield node
            yield from _inline(ast.iter_child_nodes(node))


def _plain(function: Any) -> Any:
    """The function inside a partial, a decorator or a bound method."""
    function = inspect.unwrap(underlying(function))
    return function.__func__ if inspect.ismethod(function) else function


def _package_of(function: Any) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]
