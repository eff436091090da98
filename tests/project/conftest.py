from textwrap import dedent

import pytest

from stretto import DefinitionError, load_project

AGENTS = {f"agents/{name}.md": f"---\nmodel: openai:{name}\n---\nBe {name}." for name in "abc"}


@pytest.fixture
def project(tmp_path):
    """`project({"steps.py": text})` writes those files beside agents a, b and c, and loads them."""

    def load(files=None, folder=tmp_path, **options):
        for name, content in (AGENTS | (files or {})).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else dedent(content).encode()
            (folder / name).write_bytes(data)
        return load_project(folder, **options)

    return load


@pytest.fixture
def workflow(project):
    """`workflow(front_matter)` is the step that `workflows/w.md` then defines."""

    def load(front_matter, files=None):
        text = f"---\n{dedent(front_matter).strip()}\n---\n"
        return project({"workflows/w.md": text, **(files or {})}).steps["w"]

    return load


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """`refusal(load, *arguments)` is the message with which loading is refused."""
    monkeypatch.chdir(tmp_path)

    def message(load, *arguments):
        with pytest.raises(DefinitionError) as refused:
            load(*arguments)
        return str(refused.value)

    return message
