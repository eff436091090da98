import json
import os
import subprocess
import sys

import pytest

from stretto.testing import Gate, Say

ECHO = """
    import os
    from stretto import Context, Input, step

    print("loading")

    @step
    def echo(given: Input, ctx: Context) -> dict:
        print("printed")
        os.system("echo from a child")
        files = {path: file.read_text() for path, file in given.files.items()}
        return {"data": given.data, "context": ctx.values, "files": files}
"""


def test_only_the_output_reaches_stdout_whatever_a_step_prints(cli, write):
    write({"steps.py": ECHO, "in.json": '{"n": 1}', "EU/a.md": "eu", "US/a.md": "us"})
    done = cli(
        *("run", "echo", "--input-file", "in.json", "--file", "EU/a.md", "--file", "US/a.md"),
        *("--context", "zip=00123", "--context", '{"seats": 2}'),
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "data": {"n": 1},
        "context": {"zip": "00123", "seats": 2},
        "files": {"EU/a.md": "eu", "US/a.md": "us"},
    }
    assert all(text in done.stderr for text in ("loading", "printed", "from a child"))


def test_an_input_file_gives_a_decimal_all_its_digits(cli, write):
    steps = """
        from decimal import Decimal
        from stretto import step

        @step
        def first(amounts: list[Decimal]) -> str:
            return str(amounts[0])
    """
    write({"steps.py": steps, "in.json": "[1.000000000000000001]"})
    assert cli("run", "first", "--input-file", "in.json").stdout == "1.000000000000000001\n"


def test_two_projects_with_the_same_names_run_side_by_side(spawn, write, models, tmp_path):
    both = Gate()
    models.on("*", lambda request: Say(f"{request.model}:{request.prompt}", until=both))
    running = {}
    for name in ("a", "b"):
        files = {
            "agents/draft.md": f"---\nmodel: openai:{name}\n---\nDraft.",
            "steps.py": f"from stretto import step\n@step\ndef sign(t: str): return t + '/{name}'",
            "workflows/job.md": "---\nstages: [{step: draft}, {step: sign}]\n---\n",
        }
        running[name] = spawn("run", "job", "[1]", cwd=write(files, tmp_path / name))
    models.wait_for_sync(lambda: len(models.requests) == 2, timeout=60)
    both.open()
    assert [each.communicate()[0] for each in running.values()] == ["a:[1]/a\n", "b:[1]/b\n"]
    assert len(models.requests) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("run", "reveiw"), 'Did you mean "review"?'), (("run", "review", "--budgte", "1"), "budgte")],
)
def test_bad_usage_exits_with_2_and_is_one_json_object_too(cli, review, arguments, message):
    done = cli(*arguments, "--json")
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    result = json.loads(done.stdout)
    assert result["status"] == "failed"
    assert message in result["error"]["message"]


def test_a_reader_that_has_left_is_no_error(spawn, review, models):
    models.on("draft", "a line\n" * 50_000)
    process = spawn("run", "draft", "hi")
    process.stdout.close()
    stderr = process.stderr.read()
    assert process.wait() == 141
    assert "Broken" not in stderr
    assert "Traceback" not in stderr


def test_help_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-P", "-X", "importtime", "-m", "stretto", "--help"],
        capture_output=True,
        text=True,
        env={**os.environ, "COLUMNS": "100"},
    )
    assert "resume" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"temporalio", "pydantic", "httpx", "aiohttp"}
