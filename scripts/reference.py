"""Writes docs/reference.md from the signatures and docstrings of the public names."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
MODULES = ["stretto", "stretto.testing"]
OTHERS = [
    "stretto.activities.models.ModelApi",
    "stretto.activities.models.register_api",
    "stretto.client.replay.replay_export",
    "stretto.project.checks.check",
    "stretto.project.diagram.mermaid",
    "stretto.workers.serve.serve",
]
OPTIONS = {
    "Limits": "stretto.core.steps.step.Limits",
    "Variant": "stretto.core.steps.step.Variant",
    "AgentOptions": "stretto.core.steps.agent.AgentOptions",
    "FunctionOptions": "stretto.core.steps.functions.FunctionOptions",
    "RunOptions": "stretto.client.client.RunOptions",
    "ResumeOptions": "stretto.client.resuming.ResumeOptions",
    "SeriesOptions": "stretto.client.evaluation.series.SeriesOptions",
}
HOOKS = {"typed", "ended"}
"""Methods of a step that only the client calls."""
Function = ast.FunctionDef | ast.AsyncFunctionDef


def page() -> str:
    sections = {
        module: {name: f"{module}.{name}" for name in importlib.import_module(module).__all__}
        for module in MODULES
    }
    sections["Keyword options"] = OPTIONS
    sections["Other modules"] = {path: path for path in OTHERS}
    parts = [
        "# Reference",
        "`python scripts/reference.py` makes this page from the docstrings. "
        "The classes of events are in [Events](events.md#types).",
    ]
    for title, paths in sections.items():
        parts.append(f"## {title}")
        for name in sorted(paths, key=str.lower):
            module, _, attribute = paths[name].rpartition(".")
            parts += entry(name, getattr(importlib.import_module(module), attribute))
    return "\n\n".join(parts) + "\n"


def entry(name: str, found: object) -> Iterator[str]:
    if not (inspect.isclass(found) or inspect.isfunction(found)):
        return
    if found.__module__.endswith(".events"):
        return
    node = ast.parse(textwrap.dedent(inspect.getsource(found))).body[0]
    assert isinstance(node, ast.ClassDef | Function)
    yield f"### {name}"
    if isinstance(node, ast.ClassDef):
        yield from members(node)
    elif "<locals>" in found.__qualname__:  # a decorator, described where it is assigned
        yield f"`@{name}` or `@{name}(**options: Unpack[FunctionOptions])`"
        yield described(ast.parse(inspect.getsource(inspect.getmodule(found))).body)[name]
    else:
        yield f"`{signature(node)}`"
        yield from filter(None, [ast.get_docstring(node)])


def members(node: ast.ClassDef) -> Iterator[str]:
    """The constructor, the fields, and each method that has a docstring."""
    methods = [part for part in node.body if isinstance(part, Function)]
    texts = described(node.body) | {method.name: ast.get_docstring(method) for method in methods}
    shown = {method.name: method for method in reversed(methods)}  # overloads have the real types
    bases = ", ".join(f"`{ast.unparse(base)}`" for base in node.bases if is_public(base))
    made = [method for method in methods if method.name == "__init__"]
    if node.name not in ("Client", "Handle", "Pool", "Step"):  # which users don't construct
        for method in made[:-1] or made:
            yield f"`{signature(method).replace('__init__', node.name, 1)}`"
    yield from filter(None, [ast.get_docstring(node), bases and f"Extends {bases}."])
    lines = [
        item(field(part), texts.get(ast.unparse(part.target)))
        for part in node.body
        if isinstance(part, ast.AnnAssign) and not ast.unparse(part).startswith("_")
    ]
    lines += [
        item(signature(shown[name]), text)
        for name, text in texts.items()
        if text and name in shown and not name.startswith("_") and name not in HOOKS
    ]
    yield from filter(None, ["\n".join(lines)])


def is_public(base: ast.expr) -> bool:
    name = ast.unparse(base).partition("[")[0]
    return name in OPTIONS or any(name in importlib.import_module(m).__all__ for m in MODULES)


def described(body: list[ast.stmt]) -> dict[str, str]:
    """The docstrings that stand below assignments, by name."""
    return {
        re.split(r"[: ]", ast.unparse(part))[0]: inspect.cleandoc(after.value.value)
        for part, after in pairwise(body)
        if isinstance(part, ast.Assign | ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def field(part: ast.AnnAssign) -> str:
    default = part.value
    if isinstance(default, ast.Call):  # such as pydantic's Field(default=)
        default = next((k.value for k in default.keywords if k.arg == "default"), None)
    shown = f"{ast.unparse(part.target)}: {ast.unparse(part.annotation)}"
    return shown + (f" = {ast.unparse(default)}" if default else "")


def signature(node: Function) -> str:
    result = ast.unparse(node.returns) if node.returns else "None"
    if any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
        return f"{node.name}: {result}"
    arguments = re.sub(r"^(self|cls)\b(: [^,]+)?(, /)?(, )?", "", ast.unparse(node.args))
    kind = "async " * isinstance(node, ast.AsyncFunctionDef)
    return f"{kind}{node.name}({arguments})" + f" -> {result}" * (result != "None")


def item(code: str, text: str | None) -> str:
    return f"- `{code}`: {' '.join(text.split())}" if text else f"- `{code}`"


if __name__ == "__main__":
    PAGE.write_text(page())
