import shutil
import subprocess
from pathlib import Path

import pytest

from stretto import Agent, File, Input, race

from .acp_bot import bot_fixture  # noqa: F401


def given(**texts):
    return Input("go", files={path: File.from_text(path, text) for path, text in texts.items()})


def sh(folder, command):
    return subprocess.run(command, shell=True, cwd=folder, check=True, stdout=-1).stdout.decode()


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    return folder


@pytest.fixture
def repository(project):
    """With a staged, an unstaged, an untracked and an ignored change."""
    sh(project, "git init -q; mkdir src; echo 1 | tee src/a b gone; echo .env > .gitignore")
    sh(project, "git add .; git -c user.name=T -c user.email=t@example.com commit -qm first")
    sh(project, "echo 2 > src/a; git add src; echo 3 > b; echo 4 > new; echo 5 > .env")
    return project


async def test_files_go_in_and_out_of_a_temporary_workspace(bot):
    bot.script([["shell", "ls -A; tr a-z A-Z < EU/in.md > out.md; printf bbb > EU/in.md"]])
    files = given(**{"EU/in.md": "aaa", ".mcp.json": "{}", "opencode.json": "{}"})
    result = await bot.run(files, {"outputs": ["out.md", "EU/in.md"]})
    assert {f.path: f.read_text() for f in result.files} == {"out.md": "AAA", "EU/in.md": "bbb"}
    top, aside = sorted(result.output.split())
    assert top == "EU" and f"- {aside}/.mcp.json" in bot.prompts[0]
    assert not Path(bot.heard("session/new")[0]["cwd"]).exists()


async def test_inputs_overwrite_nothing_in_the_users_folder_and_are_removed(bot, project):
    (project / "post.md").write_text("mine")
    (project / "same.md").write_text("same")
    before = contents(project)
    bot.script([["shell", "cat post.md inputs-*/*"]])
    result = await bot.run(given(**{"post.md": " given", "same.md": "same"}), workspace=project)
    assert result.output == "mine given"
    assert "- same.md" in bot.prompts[0]
    assert contents(project) == before


async def test_a_forgotten_output_is_asked_for(bot):
    bot.script([["say", "Done."]], [["shell", "echo late > out.md"], ["say", "Now it is."]])
    result = await bot.run(agent={"outputs": ["out.md"]})
    assert (result.output, result.files[0].read_text()) == ("Now it is.", "late\n")


async def test_stale_files_links_out_and_pipes_are_no_outputs(bot, project):
    (project / "stale.md").write_text("from last week")
    make = "rm -f link up pipe; date > ../private; ln -s ../private link; ln -s .. up; mkfifo pipe"
    bot.script([["shell", make], ["say", "Done."]])
    outputs = ["stale.md", "link", "up/private", "pipe"]
    result = await bot.run(agent={"outputs": outputs}, workspace=project)
    assert result.error.kind == "missing_output" and ", ".join(outputs) in result.error.message
    assert len(bot.prompts) == 2 and not result.files


async def test_an_isolated_agent_sees_the_current_tree_and_returns_a_patch(bot, repository):
    look = "cat a ../b ../new; ls -A ..; git log --format=%s; git status --short"
    change = r"echo 6 >> a; rm ../gone; printf '\0\1\2' > ../blob; git add -A; git branch mine"
    bot.script([["shell", look], ["shell", change]])
    before = contents(repository)
    result = await bot.run(given(notes="n"), workspace=repository / "src", isolate="worktree")
    assert contents(repository) == before
    assert result.output.startswith("2\n3\n4\n") and "first\n" in result.output
    assert " M ../b" in result.output and ".env" not in result.output
    assert not Path(bot.heard("session/new")[0]["cwd"]).exists()

    [patch] = result.files
    sh(repository, f"git apply {patch.save(repository.parent)}")
    del before["gone"]
    assert contents(repository) == before | {"src/a": b"2\n6\n", "blob": b"\0\1\2"}


async def test_racers_never_share_a_tree_and_the_winners_patch_comes_back(bot, repository):
    bot.script([["shell", "echo $PPID >> racer; echo $PPID"]])
    async with bot.connect(workspace=repository, isolate="worktree"):
        result = await race("r", [Agent("a", model="acp:bot"), "acp:twin"]).run("go")
    assert result.files[0].read_text().endswith(f"@@ -0,0 +1 @@\n+{result.output}")


async def test_a_repository_without_commits_works_and_a_plain_folder_is_refused(bot, project):
    sh(project, "git init -q; echo 1 > a")
    bot.script([["shell", "cat a"]])
    async with bot.connect(workspace=project, isolate="worktree"):
        result = await bot.ask()
        assert (result.output, result.files[0].size) == ("1\n", 0)
        shutil.rmtree(project / ".git")
        assert "git repository" in (await bot.ask()).error.message
        shutil.rmtree(project)
        assert "is not a folder" in (await bot.ask()).error.message
