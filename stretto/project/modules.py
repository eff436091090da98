"""Runs `steps.py`, and the modules beside it that it imports, as a package of their own.

The folder never goes on `sys.path`. So two projects can each have a `tools.py`, and a project's
`secrets.py` or `agents/` can't stand in for a module that a library needs.
"""

import builtins
import importlib
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, LazyImportType, ModuleType
from typing import Any

from stretto.core.data.errors import DefinitionError
from stretto.core.data.plain import digest
from stretto.project.sources import Placed, place_of

STEPS_FILE = "steps.py"


class Package:
    """An import finder for one project. It replaces any earlier one for the same folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.name = f"stretto_project_{digest(str(folder))[:8]}"
        self.builtins = {**vars(builtins), "__import__": self._import}
        self.loaded: list[ModuleType] = []
        for module in [name for name in sys.modules if name.partition(".")[0] == self.name]:
            del sys.modules[module]
        others = [f for f in sys.meta_path if getattr(f, "name", None) != self.name]
        sys.meta_path[:] = [self, *others]
        for cached in [p for p in sys.path_importer_cache if p.startswith(str(folder))]:
            del sys.path_importer_cache[cached]
        spec = ModuleSpec(self.name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[self.name] = module_from_spec(spec)

    def new_module(self) -> ModuleType:
        """The module of `steps.py`, not yet run."""
        name, path = f"{self.name}.steps", str(self._folder / STEPS_FILE)
        spec = ModuleSpec(name, _FromSource(name, path, self), origin=path)
        spec.has_location = True
        module = sys.modules[name] = module_from_spec(spec)
        return module

    def run(self, module: ModuleType) -> None:
        with self._placing_errors():
            _FromSource(module.__name__, str(module.__file__), self).exec_module(module)
            for each in self.loaded:  # which grows meanwhile
                self._finish_imports(vars(each))

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.name:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FromSource(name, spec.loader.path, self)
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self._has(top):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", globals, locals, fromlist)
        return module if fromlist else importlib.import_module(f"{self.name}.{top}")

    def _finish_imports(self, home: dict[str, Any]) -> None:
        """A worker must know every step before it runs any, so only libraries stay lazy."""
        for key, value in [pair for pair in home.items() if type(pair[1]) is LazyImportType]:
            top = re.split(r"['.]", repr(value))[1]  # nothing else tells what it stands for
            if top == self.name or self._has(top):
                home[key] = value.resolve()
                # Python keeps `lazy import a.b` under that name, which is not the module's here.
                for name in [name for name in sys.lazy_modules if name.startswith(f"{top}.")]:
                    with suppress(ModuleNotFoundError):  # it may be a variable
                        self._import(name)

    def _has(self, top: str) -> bool:
        if f"{self.name}.{top}" in sys.modules:
            return True
        files = [self._folder / f"{top}.py", self._folder / top / "__init__.py"]
        if getattr(sys.modules.get(top), "__file__", None) in [str(file) for file in files]:
            return False  # the program has imported it already, and expects the same classes
        if any(file.is_file() for file in files):
            return top != "stretto"
        if not any((self._folder / top).glob("*.py")):
            return False
        # As in Python, a folder without `__init__.py` gives way to an installed package.
        spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
        return not (spec and spec.origin)

    @contextmanager
    def _placing_errors(self) -> Iterator[None]:
        try:
            yield
        except Placed:
            raise
        except (Exception, SystemExit) as error:
            file, line = str(self._folder / STEPS_FILE), None
            for frame, number in traceback.walk_tb(error.__traceback__):
                if frame.f_globals.get("__name__", "").startswith(self.name):
                    file, line = frame.f_code.co_filename, number
            message = str(error).replace(f"{self.name}.", "")
            if isinstance(error, SyntaxError) and Path(error.filename or "").is_file():
                file, line, message = str(error.filename), error.lineno, error.msg
            if not isinstance(error, DefinitionError):
                message = f"{type(error).__name__}: {message}"
            raise place_of(file, line).error(message) from error


class _FromSource(SourceFileLoader):
    """A `.pyc` would hide an edit that kept the file's size and came within the same second."""

    def __init__(self, name: str, path: str, package: Package) -> None:
        super().__init__(name, path)
        self._package = package

    def get_code(self, fullname: str) -> CodeType:
        linecache.cache.pop(self.path, None)  # fingerprints read the source through it
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._package.builtins
        self._package.loaded.append(module)
        super().exec_module(module)
