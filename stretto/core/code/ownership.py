"""Tells the project's own code from that of installed packages."""

import builtins
import contextlib
import functools
import os
import pkgutil
import re
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from stretto.core.code import purity
from stretto.core.code.sources import Namespace

_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen", "built-in", "frozen")
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_LOADED = "stretto_project_"


class Project:
    """The code around one function. Its own package counts even where that is installed."""

    def __init__(self, function: Any) -> None:
        self._module = getattr(function, "__module__", None) or ""
        self._package = "" if purity.is_pure(function) else self._module.partition(".")[0]

    @functools.cached_property
    def folder(self) -> str:
        file = getattr(sys.modules.get(self._module), "__file__", None)
        parents = Path(file or "none").resolve().parents
        marks = ("stretto.toml", "pyproject.toml", ".git")
        return str(next((p for p in parents if any((p / m).exists() for m in marks)), parents[0]))

    def has(self, thing: Any) -> bool:
        """Of a function, class or module. Nothing else is code."""
        if isinstance(thing, FunctionType):
            module, code = thing.__globals__.get("__name__") or "", thing.__code__
            generated = module.startswith("namedtuple_") or "__create_fn__" in code.co_qualname
            return not generated and self._has(module, code.co_filename)
        if isinstance(thing, type) and (thing := sys.modules.get(thing.__module__)) is None:
            return True  # run by runpy, or loaded from a path
        if not isinstance(thing, ModuleType):
            return False
        folders = vars(thing).get("__path__", ())
        return self._has(thing.__name__, vars(thing).get("__file__") or next(iter(folders), None))

    def _has(self, module: str, file: str | None) -> bool:
        top = module.partition(".")[0]
        if top == "stretto" or not file:
            return top == "__main__" or top.startswith(_LOADED)
        return top == self._package if _INSTALLED.search(file) else not file.startswith(_STANDARD)

    def imported(self, home: Namespace, name: str, level: int, attribute: str | None) -> Any:
        """The module that an import statement gives. None of a library: that may take seconds."""
        given = home.get("__builtins__", builtins)
        load = (given if isinstance(given, dict) else vars(given))["__import__"]
        top, package = name.partition(".")[0], (home.get("__name__") or "").partition(".")[0]
        with contextlib.suppress(Exception):
            beside = package.startswith(_LOADED) and top and find_spec(f"{package}.{top}")
            if not (level or beside or purity.is_pure_name(name)):
                spec: Any = find_spec(top)
                if not self._has(top, spec.origin or next(iter(spec.submodule_search_locations))):
                    return None
            return load(name, home, None, () if attribute is None else [attribute], level)
        return None

    def loaded(self, home: Namespace, name: str) -> list[tuple[str, Any]]:
        """The modules that `import_module` may give for a name, or for one that starts so."""
        names = [name]
        if name.endswith("."):
            folders = getattr(self.imported(home, name[:-1], 0, ""), "__path__", [])
            names = [name + each.name for each in pkgutil.iter_modules(folders)]
        return [(each, self.imported(home, each, 0, "")) for each in names]
