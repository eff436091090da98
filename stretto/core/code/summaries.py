"""What one function's text says: the names that it reads, and what it changes."""

import ast
import dis
import functools
from itertools import repeat
from types import CodeType, FunctionType
from typing import Any

from stretto.core.code.fingerprints import compiled
from stretto.core.code.sources import codes_in, source_of
from stretto.core.data.secrets import without_credentials

Chain = tuple[Any, ...]
"""A name, then attributes and keys: `a.b["c"][n]` is `("a", "b", "c", ...)`."""

MUTATORS = frozenset(
    str.split(
        "append appendleft extend extendleft insert pop popleft popitem remove clear sort "
        "reverse add discard update setdefault subtract rotate move_to_end difference_update"
    )
)
_MUTATE_ARGUMENT = {"heappush", "heappop", "heapify", "heapreplace", "insort", "shuffle", "setitem"}
_LOOK_INSIDE = {"get", "setdefault", "values", "items"}
_MAKERS = {"list", "dict", "set", "sorted", "Counter", "defaultdict", "deque"}
_NEW = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)


class Summary:
    def __init__(self) -> None:
        self.tokens: list[str] = []
        """The code without its name, docstrings, credentials, comments and layout."""
        self.reads: dict[Chain, None] = {}
        self.attributes: set[str] = set()
        self.methods: set[str] = set()
        self.changes: list[Chain] = []
        """Each ends in what is replaced, or in `...` for a whole collection."""
        self.passes: list[tuple[Chain, Any, Chain]] = []
        """What it calls, at which position or keyword, and what it hands over there."""
        self.imports: dict[str, tuple[str, int, str | None]] = {}
        self.loads: list[str] = []
        """The modules that it imports by a string. One that ends in a dot is any in a package."""
        self.assigned: list[tuple[Chain, ast.expr]] = []
        self.returned: list[ast.expr] = []
        self.locals: set[str] = set()
        self.exact = True
        self._shared: set[str] = set()
        self._aliases: dict[str, dict[Chain | None, None]] = {}

    def read(self, node: Any, name: str = "") -> Summary:
        """`name` is what the value is called where it stands, which tells a credential."""
        kind = type(node)
        if kind is ast.Constant:
            hide = type(node.value) is str
            # Not `repr`, which spells a new emoji in one way until Python knows it, then another.
            self.tokens.append(ascii(without_credentials(name, node.value) if hide else node.value))
        elif kind is ast.Name or (kind is ast.Attribute and _dotted(node)):
            chain = _chain(node)
            assert chain
            self.tokens.append(".".join(chain))
            self.reads[chain] = None
            if type(node.ctx) is not ast.Load and (len(chain) > 1 or chain[0] in self._shared):
                self.changes.append(chain)
                chain = chain[:-1]
            self.attributes.update(chain[1:])
        elif isinstance(node, ast.AST):
            self.tokens.append(kind.__name__)
            if kind in _NOTED:
                name = self._note(node)
            for field in node._fields:
                part = getattr(node, field, None)
                if isinstance(node, ast.Dict) and field == "values":
                    for key, value in zip(node.keys, node.values, strict=True):
                        self.read(value, str(getattr(key, "value", "")))
                elif part and field != "ctx":  # newer Pythons add fields, which are empty
                    self.tokens.append(field)
                    self.read(part, name if field == "value" else "")
            self.tokens.append(")")
        elif kind is list:
            for each in node:
                if not (type(each) is ast.Expr and type(each.value) is ast.Constant):
                    self.read(each)
        else:
            self.tokens.append(str(node))
        return self

    @functools.cached_property
    def changed(self) -> list[Chain]:
        """Its `changes`, less those to collections that it has just made."""
        made = {name for name, aliases in self._aliases.items() if not any(aliases)}
        others = (chain for chain in self.changes if chain[0] not in made or len(chain) > 2)
        return [each for chain in others for each in self.through(chain)]

    def through(self, chain: Chain, depth: int = 0) -> list[Chain]:
        """The chain, and then the same by way of what its local name was set to."""
        aliases = [each for each in self._aliases.get(chain[0], ()) if each and depth < 3]
        others = (self.through((*each, *chain[1:]), depth + 1) for each in aliases)
        return [chain, *(each for other in others for each in other)]

    def _note(self, node: Any) -> str:
        match node:
            case ast.Call():
                self._call(node)
            case ast.Attribute() | ast.Subscript():
                self.attributes.add(getattr(node, "attr", ""))
                if type(node.ctx) is not ast.Load:
                    self.changes.append(_chain(node) or ("", ...))
            case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) if node.value:
                self._alias(target, node.value)
                self.assigned.append((chain := _chain(target) or ("",), node.value))
                return str(chain[-1])
            case ast.For() | ast.comprehension():
                if isinstance(node, ast.comprehension):  # its names seem the function's own
                    self.locals -= {getattr(each, "id", "") for each in ast.walk(node.target)}
                self._alias(node.target, ast.Subscript(node.iter, ast.Slice(), ast.Load()))
            case ast.NamedExpr():
                self._alias(node.target, node.value)
            case ast.keyword():
                return node.arg or ""
            case ast.Return() if node.value:
                self.returned.append(node.value)
            case ast.Global() | ast.Nonlocal():
                self._shared.update(node.names)
            case ast.Import():
                for each in node.names:
                    local = each.asname or each.name.partition(".")[0]
                    self.imports[local] = (each.name, 0, "" if each.asname else None)
            case ast.ImportFrom():
                for each in node.names:
                    local = each.asname or each.name
                    self.imports[local] = (node.module or "", node.level, each.name)
        return ""

    def _call(self, node: ast.Call) -> None:
        called, name = _chain(node.func), getattr(node.func, "attr", None)
        if name:
            self.methods.add(name)
        if name in MUTATORS:
            self.changes.append((*(called or ("", ""))[:-1], ...))
        if called and called[-1] in ("import_module", "__import__") and node.args:
            first = node.args[0]
            start = getattr(first, "left", None) or getattr(first, "values", [first])[0]
            if isinstance(text := getattr(start, "value", None), str):
                self.loads.append(text if start is first else text[: text.rfind(".") + 1])
        given = [*enumerate(node.args), *((each.arg or "", each.value) for each in node.keywords)]
        for place, argument in given:
            if called and (chain := _chain(argument)):
                self.passes.append((called, place, chain))
                if place == 0 and called[-1] in _MUTATE_ARGUMENT:
                    self.changes.append((*chain, ...))

    def _alias(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple):
            for each, part in zip(target.elts, getattr(value, "elts", repeat(value)), strict=False):
                self._alias(each, part)
        elif isinstance(target, ast.Name) and target.id not in self._shared:
            new = (
                isinstance(value, _NEW) or (_chain(getattr(value, "func", 0)) or "-")[-1] in _MAKERS
            )
            alias = None if new else _chain(value) or ("",)
            if not alias or alias[0] != target.id:
                self._aliases.setdefault(target.id, {})[alias] = None


_NOTED = {
    *(ast.Call, ast.Attribute, ast.Subscript, ast.Assign, ast.AnnAssign, ast.For, ast.keyword),
    *(ast.comprehension, ast.NamedExpr, ast.Return, ast.Global, ast.Nonlocal),
    *(ast.Import, ast.ImportFrom),
}


def summary_of(function: FunctionType, trees: bool = False) -> Summary:
    """Only with `trees` has it `assigned` and `returned`, which burden the garbage collector."""
    code = function.__code__
    return _summary(source_of(function.__globals__, code.co_filename), code, trees)


@functools.lru_cache(maxsize=16384)
def _summary(source: Any, code: CodeType, trees: bool) -> Summary:
    """Defaults, type hints and decorators are left out: what they came to is on the function."""
    summary, node = Summary(), source.definition(code)
    summary.locals = set(code.co_varnames + code.co_cellvars)
    if node is None:
        return _without_text(summary, code)
    given = node.args
    for group in (given.posonlyargs, given.args, [given.vararg], given.kwonlyargs, [given.kwarg]):
        summary.tokens.append(",".join(each.arg for each in group if each))
    if isinstance(node, ast.Lambda):
        summary.returned.append(node.body)
    try:
        summary.read(node.body)
    except RecursionError:
        return _without_text(summary, code)
    if not trees:
        del summary.assigned, summary.returned
    named = {name for each in codes_in(code) for name in each.co_names}.union(code.co_freevars)
    summary.locals |= {chain[0] for chain in summary.reads} - named
    return summary


def _without_text(summary: Summary, code: CodeType) -> Summary:
    """Coarser: if it changes any collection, it may change each one that it names."""
    summary.tokens, summary.exact = [str(compiled(code))], False
    steps = [step for each in codes_in(code) for step in dis.get_instructions(each)]
    chain: Chain = ("",)
    for step in steps:
        kind, name = step.opname, step.argval
        if kind.endswith(("_ATTR", "_METHOD")):
            summary.attributes.add(name)
            chain = (*chain, name)
        elif kind.endswith(("_GLOBAL", "_DEREF", "_FAST", "_FAST_BORROW")):
            chain = (name := name[-1] if type(name) is tuple else name,)  # two steps in one
        else:
            continue
        summary.reads[chain] = None
        if name in MUTATORS or (kind.startswith("STORE") and "_FAST" not in kind):
            summary.changes.append((*chain[:-1], ...) if name in MUTATORS else chain)
    if any(step.opname == "STORE_SUBSCR" for step in steps):
        summary.changes += [(*chain, ...) for chain in summary.reads]
    return summary


def _dotted(node: ast.expr) -> bool:
    while type(node) is ast.Attribute:
        node = node.value
    return type(node) is ast.Name


def _chain(node: Any) -> Chain | None:
    kind = type(node)
    last: Any = ...
    if kind is ast.Name:
        return (node.id,)
    if kind is ast.Call and getattr(node.func, "attr", None) in _LOOK_INSIDE:
        node = node.func
    elif kind is ast.Attribute or kind is ast.Subscript:
        last = node.attr if kind is ast.Attribute else getattr(node.slice, "value", ...)
    else:
        return None
    before = _chain(node.value)
    return before and (*before, last if type(last) is str else ...)
