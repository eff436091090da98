"""Finds the text of the project's code, as this process loaded it."""

import ast
import functools
import linecache
import os
import re
from collections.abc import Iterator
from importlib.util import decode_source
from types import CodeType
from typing import Any

from stretto.core.code.fingerprints import compiled, lambda_in
from stretto.core.code.registry import STARTED

Namespace = dict[str, Any]

_BINDING = re.compile(
    r"^([ \t]*)(?:(\w+) *(?::[^=\n]+)?=(?!=)|(?:lazy )?from \S+ import )|^\w+", re.M
)
_BLOCKS = ("if", "elif", "else", "try", "except", "with")
_KEPT = "__stretto_sources__"


def source_of(namespace: Namespace, file: str = "") -> Source:
    """Kept in the module, so that it is read again exactly when the module is loaded again."""
    file = file or namespace.get("__file__") or ""
    spec, kept = namespace.get(_KEPT, (_KEPT, None))
    if spec is not namespace.get("__spec__"):
        namespace[_KEPT] = (namespace.get("__spec__"), kept := {})
    source: Source = kept.get(file) or kept.setdefault(file, Source(file))
    return source


class Source:
    def __init__(self, file: str) -> None:
        try:
            with open(file, "rb", buffering=0) as opened:
                self._text = decode_source(opened.read())
                self._as_loaded = os.fstat(opened.fileno()).st_ctime < STARTED
        except OSError, SyntaxError, UnicodeError:  # a notebook's cell, or typed at a prompt
            self._text, self._as_loaded = "".join(linecache.getlines(file)), False
        self._lines = self._text.split("\n")

    def definition(self, code: CodeType) -> ast.AST | None:
        """None if the text is gone, or this function has been edited since it was loaded."""
        if not self._as_loaded:
            same = [each for each in self._codes if each.co_qualname == code.co_qualname]
            same.sort(key=lambda each: each != code)  # two lambdas may differ only in their place
            if not (same := [each for each in same if compiled(each) == compiled(code)]):
                return None
            code = same[0]
        if code.co_name == "<lambda>":
            return lambda_in(self._text, code)
        found = self._statement(code.co_firstlineno - 1)
        return found if getattr(found, "name", None) == code.co_name else None

    def spells_out(self, name: str, value: object) -> bool:
        """Whether a line is just `name = value`. Most constants then need no parsing."""
        return type(value) in (int, float, bool) and f"{name} = {value}" in self._lines

    def bindings(self, name: str) -> Iterator[ast.stmt | None]:
        """The statements that may give the module this variable."""
        in_block = False
        for each in _BINDING.finditer(self._text):
            in_block = in_block if each[1] else each[0] in _BLOCKS
            if each[1] is not None and each[2] in (name, None) and (in_block or not each[1]):
                yield self._statement(self._text.count("\n", 0, each.start()))

    @functools.cached_property
    def _codes(self) -> list[CodeType]:
        try:
            return list(codes_in(compile(self._text, "", "exec", dont_inherit=True)))
        except SyntaxError, ValueError:
            return []

    def _statement(self, first: int) -> ast.stmt | None:
        """Parsing only these lines keeps a large project quick."""
        lines = self._lines
        indent = len(lines[first]) - len(lines[first].lstrip()) if first < len(lines) else 0
        for end in range(first + 1, len(lines) + 1):
            start = lines[end][: indent + 1].strip() if end < len(lines) else "the end"
            if start and start[0] not in "#)]}" and not lines[end - 1].lstrip().startswith("@"):
                try:
                    text = "\n".join(lines[first:end])
                    found = ast.parse(f"if 1:\n{text}" if indent else text).body[0]
                except SyntaxError, IndexError:  # cut inside a string or brackets
                    continue
                return found.body[0] if indent and isinstance(found, ast.If) else found
        return None


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)
