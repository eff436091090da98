"""What the source imports is declared, and can be seen without running it."""

import ast
import re
import sys
import tomllib
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = [
    path
    for layer in ("stretto", "workflows", "activities", "workers")
    for path in (ROOT / layer).rglob("*.py")
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def modules_of(requirement):
    """Whole names, since several packages share `google` and `opentelemetry`."""
    for file in distribution(re.match(r"[\w-]+", requirement)[0]).files:
        parts = [*file.parts[:-1], file.name.partition(".")[0]]
        yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def test_each_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    declared = {
        module
        for requirements in (project["dependencies"], *extras)
        for requirement in requirements
        for module in modules_of(requirement)
    }
    given = {*sys.stdlib_module_names, "stretto", "pytest"}  # only pytest loads our plugin
    assert not {
        (module, path.name)
        for path in SOURCE
        for module in imported(path)
        if module.partition(".")[0] not in given and module not in declared
    }


def test_only_users_own_modules_are_imported_by_a_string():
    by_string = {path for path in SOURCE if "import_module(" in path.read_text()}
    assert by_string == {ROOT / "stretto/project/modules.py"}


def test_no_source_folder_holds_more_than_18_files():
    assert not [folder for folder, files in Counter(p.parent for p in SOURCE).items() if files > 18]
