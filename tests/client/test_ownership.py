"""Two projects that share a home, and whose folders have the same name."""

import json
import os
import shutil
import subprocess
import sys
import uuid

import pytest

from stretto import Agent, RunFailed, Settings, UsageError, connect
from stretto.core.wire.runs import PROJECT
from stretto.testing import Fail


@pytest.fixture
def folders(tmp_path, models):
    models.on("m", lambda request: f"{request.instructions}: {len(request.messages)}")
    name = f"app-{uuid.uuid4().hex[:8]}"
    for side in "xy":
        (tmp_path / side / name / "agents").mkdir(parents=True)
        (tmp_path / side / name / "agents/w.md").write_text(f"---\nmodel: openai:m\n---\n{side}")
    return tmp_path / "x" / name, tmp_path / "y" / name


@pytest.fixture
def opened(home, models):
    def open_in(folder, name=None, **options):
        settings = models.settings.model_copy(update={"folder": folder, "name": name})
        return connect(home=home, project=folder, settings=settings, **options)

    return open_in


@pytest.fixture
def worker(spawn):
    def start(folder, *flags):
        process = spawn("worker", *flags, cwd=folder)
        assert "Serving" in process.stderr.readline()
        return process

    return start


async def test_another_project_is_refused_an_id_a_resume_and_a_conversation(
    folders, opened, models, id
):
    x, y = folders
    async with opened(x) as client:
        await client.run("w", "hi", id=id)
        await client.run("w", "a secret", conversation=f"c-{id}")
    async with opened(y) as client:
        for use in (
            client.run("w", "hi", id=id),
            client.run("w", "another input", id=id),
            client.resume(id),
            client.run("w", "hi", conversation=f"c-{id}"),
        ):
            with pytest.raises(UsageError, match=f"belongs to the project in {x}"):
                await use
        assert await client.handle(id).status() == "completed"  # looking needs no project
    assert [request.instructions for request in models.requests] == ["x", "x"]


async def test_folders_with_one_name_are_one_project_also_for_runs_from_before(
    folders, opened, models, id
):
    x, y = folders
    shutil.copy(x / "agents/w.md", y / "agents/w.md")
    async with opened(x) as client:
        first = await client.run("w", "hi", id=id)
    (x / "stretto.toml").write_text('name = "shop"')
    async with opened(y, "shop") as client:
        assert (await client.run("w", "hi", id=id)).text == first.text
        await client.run("w", "hi", id=f"named-{id}")
    async with opened(x, "shop") as client:
        await client.run("w", "hi", id=f"named-{id}")
    assert len(models.requests) == 2

    async with opened(y, "another") as client:  # as two containers that both have /app
        with pytest.raises(UsageError, match="belongs to the project 'shop'"):
            await client.run("w", "hi", id=f"named-{id}")


@pytest.mark.slow
def test_a_moved_folder_keeps_its_runs_and_conversations(folders, cli, models, id):
    x, y = folders
    assert cli("run", "w", "one", "--conversation", id, cwd=x).returncode == 0
    models.on("down", Fail(401))
    assert cli("run", "w", "hi", "--id", id, "--model", "openai:down", cwd=x).returncode == 1
    refused = cli("resume", id, cwd=y)
    assert (refused.returncode, str(x) in refused.stderr) == (2, True)

    moved = x.rename(x.with_name("moved"))

    assert cli("resume", id, "--model", "openai:m", cwd=moved).returncode == 2
    assert cli("resume", id, "--model", "openai:m", "--project", ".", cwd=moved).returncode == 0
    assert cli("run", "w", "two", "--conversation", id, "--project", ".", cwd=moved).returncode == 0
    assert [text for _, text in models.requests[-1].messages if text in ("one", "two")] == [
        "one",
        "two",
    ]
    assert str(moved) in cli("run", "w", "hi", "--id", id, cwd=y).stderr


async def test_no_folder_inherits_from_a_deleted_one_unless_a_link_says_so(
    folders, opened, models, id
):
    x, y = folders
    async with opened(x) as client:
        await client.run("w", "hi", id=id)
        await client.run("w", "a secret", conversation=f"c-{id}")
    shutil.rmtree(x)
    async with opened(y) as client:
        for use in (
            client.run("w", "hi", id=id),
            client.resume(id),
            client.run("w", "hi", conversation=f"c-{id}"),
        ):
            with pytest.raises(UsageError, match="That folder is gone"):
                await use
        assert len(models.requests) == 2
        x.symlink_to(y)
        await client.run("w", "hi", conversation=f"c-{id}")
    assert "a secret" in [text for _, text in models.requests[-1].messages]


async def test_a_run_of_format_1_belongs_to_the_folder_in_its_memo(folders, opened, id):
    x, y = folders
    async with opened(y) as client:
        run = await client.temporal.start_workflow(
            "w", "hi", id=id, task_queue="stretto-private-gone", memo={PROJECT: str(x)}
        )
        await run.terminate()
        with pytest.raises(UsageError, match=str(x)):
            await client.run("w", "hi", id=id)
    async with opened(x) as client:
        assert (await client.run("w", "hi", id=id)).text.startswith("x")


async def test_a_client_without_a_project_can_resume_a_run_and_leaves_it_to_its_owner(
    folders, opened, client, models, id
):
    x, _ = folders
    models.on("m", Fail(401), "fine")
    async with opened(x) as theirs:
        with pytest.raises(RunFailed):
            await theirs.run("w", "hi", id=id)
    assert (await client.resume(id, Agent("w", model="openai:m", instructions="x"))).text == "fine"
    async with opened(x) as theirs:
        assert (await theirs.run("w", "hi", id=id)).text == "fine"


SCRIPT = """
import asyncio, sys
from stretto import Agent
print(asyncio.run(Agent("w", model="openai:m").run("hi", id=sys.argv[1])).text)
"""


@pytest.mark.slow
def test_a_script_keeps_its_runs_wherever_it_is_started(folders, home, models, id, tmp_path):
    x, y = folders

    def run(folder, cwd):
        (folder / "main.py").write_text(SCRIPT)
        env = os.environ | models.env | {"STRETTO_HOME": str(home)}
        command = [sys.executable, folder / "main.py", id]
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)

    first = run(x, x)
    assert (first.returncode, run(x, tmp_path).stdout) == (0, first.stdout)
    assert f"belongs to the project in {x}" in run(y, y).stderr
    assert len(models.requests) == 1


@pytest.mark.slow
async def test_a_default_queue_is_refused_while_another_projects_worker_serves_it(
    folders, cli, worker, client, id
):
    x, y = folders
    serving = worker(x)
    for command in (["run", "w", "hi", "--detach"], ["worker"]):
        refused = cli(*command, cwd=y)
        assert refused.returncode == 2
        assert f'{x} has a worker on the queue "{x.name}"' in refused.stderr

    plain = await client.temporal.execute_workflow("w", "hi", id=id, task_queue=x.name)
    assert plain["text"].startswith("x")
    assert str(x) in cli("run", "w", "hi", "--id", id, cwd=y).stderr

    serving.kill()
    serving.wait()
    worker(y)


@pytest.mark.slow
async def test_a_worker_does_not_take_another_projects_waiting_run(
    folders, cli, worker, client, eventually, id
):
    x, y = folders
    assert cli("run", "w", "hi", "--detach", "--id", id, cwd=y).returncode == 0
    await eventually(lambda: client.runs(project=y.name))
    assert f"{y} has open runs" in cli("worker", cwd=x).stderr

    (x / "stretto.toml").write_text(f'name = "{id}"')
    worker(x)
    detached = json.loads(cli("run", "w", "hi", "--detach", "--json", cwd=x).stdout)
    assert (await client.handle(detached["id"]).result()).text.startswith("x")
    assert await client.handle(id).status() == "running"

    worker(y)
    assert (await client.handle(id).result()).text.startswith("y")


async def test_an_id_on_one_queue_is_not_answered_for_another(home, standing_worker, models, id):
    models.on("m", "hello")
    steps = [Agent("w", model="openai:m")]
    async with standing_worker(steps) as one, standing_worker(steps) as two:
        for _ in range(2):
            async with connect(home=home, task_queue=one, settings=Settings()) as client:
                assert (await client.run("w", "hi", id=id)).text == "hello"
        async with connect(home=home, task_queue=two, settings=Settings()) as client:
            with pytest.raises(UsageError, match=f'belongs to the task queue "{one}"'):
                await client.run("w", "hi", id=id)
