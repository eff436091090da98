"""The manual's samples run, its project files parse, and its links lead somewhere.

A page's `python` blocks run from top to bottom in one namespace, and may `await`. One whose first
line is `# name.py` is saved as that file instead, for later ones to import or load. `py` marks
a fragment that is not run.
"""

import ast
import asyncio
import inspect
import json
import linecache
import re
import runpy
import sys
import textwrap
import types
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote

import pytest

from stretto import DefinitionError
from stretto.activities.models.structured import schema_instructions
from stretto.project import load_project, load_settings
from stretto.testing import Sandbox

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)(`{3,})(\w*)[^\n]*\n(.*?)^\1\2$", re.MULTILINE | re.DOTALL)
SCHEMA_FOLLOWS = schema_instructions({}).removesuffix("{}")


def blocks(page, language):
    """Each block's first line number, and its text."""
    text = page.read_text()
    return [
        (text.count("\n", 0, found.start(4)) + 1, textwrap.dedent(found[4]))
        for found in FENCE.finditer(text)
        if found[3] == language
    ]


def name(page):
    return str(page.relative_to(ROOT))


def each_block(language):
    return [
        pytest.param(text, id=f"{name(page)}:{line}")
        for page in MANUAL
        for line, text in blocks(page, language)
    ]


def instance(schema, root):
    """A plain value that fits a JSON Schema."""
    if "$ref" in schema:
        return instance(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return instance(choices[0], root)
    match schema.get("type"):
        case "object":
            return {key: instance(part, root) for key, part in schema.get("properties", {}).items()}
        case "array":
            return [instance(schema.get("items", {}), root)] * schema.get("minItems", 1)
        case "integer" | "number":
            return schema.get("maximum", schema.get("minimum", 1))
        case "boolean":
            return True
    return "A scripted answer, long enough to be accepted."


def any_answer(request):
    _, asked, schema = request.instructions.rpartition(SCHEMA_FOLLOWS)
    schema = json.loads(schema) if asked else {}
    return json.dumps(instance(schema, schema)) if asked else instance({}, {})


def runnable(page):
    slow = "import pydantic_ai" in page.read_text()  # which takes seconds
    return pytest.param(page, id=name(page), marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize("page", [runnable(page) for page in MANUAL if blocks(page, "python")])
def test_the_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    # The page without its prose, so that tracebacks and `inspect` find each line in its place.
    lines = []
    monkeypatch.setitem(linecache.cache, str(page), (0, None, lines, str(page)))
    with asyncio.Runner() as runner, ExitStack() as surroundings:
        sandbox = None
        for line, text in blocks(page, "python"):
            lines += ["\n"] * (line - 1 - len(lines)) + text.splitlines(keepends=True)
            if "Sandbox(" in text:  # only one can be open
                surroundings.close()
                sandbox = None
            elif sandbox is None:
                sandbox = surroundings.enter_context(Sandbox(replay=False)).on("*", any_answer)
            if saved := re.match(r"# (\w+)\.py\n", text):
                Path(f"{saved[1]}.py").write_text(text)
                surroundings.callback(sys.modules.pop, saved[1], None)
                continue
            source = "\n" * (line - 1) + text
            code = compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(started := eval(code, vars(module))):
                runner.run(asyncio.wait_for(started, 60))


@pytest.mark.parametrize("text", [*each_block("python"), *each_block("py")])
def test_samples_and_fragments_are_python(text):
    ast.parse(text)


@pytest.mark.parametrize("text", each_block("toml"))
def test_toml_samples_are_valid_settings(text, tmp_path):
    (tmp_path / "stretto.toml").write_text(text)
    load_settings(tmp_path)


@pytest.mark.parametrize("text", each_block("markdown"))
def test_markdown_samples_load_as_an_agent_or_a_workflow(text, tmp_path):
    """The steps that a sample names are supplied as the loader asks for them."""
    shapes = "stages|step|parallel|branch|failover|race|cascade|map|loop|graph|saved"
    folder = tmp_path / ("workflows" if re.search(rf"^({shapes}):", text, re.M) else "agents")
    (tmp_path / "agents").mkdir()
    folder.mkdir(exist_ok=True)
    (folder / "sample.md").write_text(text)
    while True:
        try:
            assert load_project(tmp_path).steps
            return
        except DefinitionError as error:
            missing = re.search(r'"([\w-]+)", which is not a step', str(error))
            if not missing or (agent := tmp_path / "agents" / f"{missing[1]}.md").exists():
                raise
            agent.write_text("Stand in.")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*MANUAL, *sorted(ROOT.glob("examples/**/README.md"))], ids=name)
def test_relative_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors(target)
        ):
            broken.append(link)
    assert not broken


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    current = script["PAGE"].read_text() == script["page"]()
    assert current, "docs/reference.md is out of date. Run: python scripts/reference.py"
