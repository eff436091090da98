"""A newcomer's first commands."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OWN_MODULES = dict.fromkeys(("workflows.py", "activities.py", "workers.py"), "raise SystemExit(9)")


def test_three_commands_lead_from_init_through_a_failure_to_a_resume(cli, write, models):
    models.on("mine", "a draft", "two words")
    folder = write({"agents/editor.md": "My own editor."})
    started = cli("init", "--model", "local:mine", "--base-url", f"{models.url}/v1")
    assert "left alone: agents/editor.md" in started.stderr
    assert (folder / "agents/editor.md").read_text() == "My own editor."

    first = shlex.split(started.stderr.rpartition("Next: stretto ")[2])
    failed = cli(*first, "--budget-tokens", 1)
    assert failed.returncode == 1
    *resume, _ = shlex.split(failed.stderr.rpartition(": stretto ")[2])
    assert cli(*resume, 10_000).stdout == "two words\n\n(2 words)\n"
    assert [request.prompt for request in models.requests] == [
        "why tides happen",
        "Topic: why tides happen\n\nDraft:\na draft",
    ]


def test_the_demo_reviews_the_user_s_document_on_the_user_s_model(cli, write, models):
    models.on("mine", "a review").on("mine", "edited", instructions="final editor")
    write({"post.md": "My post.", **OWN_MODULES})
    done = cli("demo", "post.md", "--model", "openai:mine")
    assert done.stdout == "edited\n"
    assert "with the model openai:mine" in done.stderr
    assert "/namespaces/default/workflows/demo-" in done.stderr
    assert ["My post." in request.prompt for request in models.requests] == [1, 1, 1, 0, 1]


def test_check_and_diagram_read_the_project_and_spend_nothing(cli, review, models):
    keyless = cli("check", "--json", env={"ANTHROPIC_API_KEY": ""})
    assert keyless.returncode == 2
    assert "ANTHROPIC_API_KEY" in json.dumps(json.loads(keyless.stdout)["findings"])
    assert cli("diagram", "review").stdout.startswith("flowchart")
    assert not models.requests


def test_bash_completes_commands_and_their_options(cli):
    ask = """
        COMP_WORDS=(stretto resume --fr); COMP_CWORD=2; _stretto; echo "${COMPREPLY[@]}"
        COMP_WORDS=(stretto dem); COMP_CWORD=1; _stretto; echo "${COMPREPLY[@]}"
    """
    script = cli("completion", "bash").stdout + ask
    assert subprocess.check_output(["bash"], input=script, text=True).split() == ["--from", "demo"]


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(origin, home, write, tmp_path):
    def run(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done

    source = tmp_path / "source"
    for name in ("stretto", "workflows", "activities", "workers"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
        run(sys.executable, "-P", "-c", build, cwd=source)
        [wanted] = (source / "dist").iterdir()
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost")
        for action in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            run(*git, *action)
        wanted = f"git+{source.as_uri()}"

    # It borrows this environment's libraries, but not the .pth file that leads to the checkout.
    place = tmp_path / "venv"
    venv.create(place, with_pip=True)
    [packages] = place.glob("lib/*/site-packages")
    shutil.rmtree(packages / "setuptools", ignore_errors=True)
    for stale in packages.glob("setuptools-*"):
        shutil.rmtree(stale)
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(place / "bin/pip", "install", *offline, wanted)
    shutil.rmtree(source)

    folder = write(OWN_MODULES, tmp_path / "work")
    env = {**os.environ, "STRETTO_HOME": str(home), "PYTHONPATH": str(folder)}
    found = run(place / "bin/python", "-c", "import stretto; print(stretto.__file__)", cwd=folder)
    assert Path(found.stdout.strip()).is_relative_to(packages)
    done = run(place / "bin/stretto", "demo", "--json", cwd=folder, env=env)
    result = json.loads(done.stdout)
    assert [stage["type"] for stage in result["stages"]] == ["parallel", "serial"]
    assert "Some thoughts on retries" in result["output"]
    assert "scripted replies" in done.stderr
