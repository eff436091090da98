import json

import pytest
from temporalio import workflow
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from stretto import Agent, File, Price, connect, pipeline, step
from stretto.testing import Fail, Use


@workflow.defn
class Unrelated:
    @workflow.run
    async def run(self) -> None:
        pass


async def test_runs_lists_the_latest_of_each_id_with_all_that_it_spent(
    cli, home, models, tmp_path, failure, eventually, id
):
    odd = "it's \\ \"odd\"' OR WorkflowType != '"
    helper = Agent("helper", model="openai:helper")
    boss = Agent(odd, model="openai:boss", tools=[helper])
    models.on("helper", "helped")
    delegate = Use("helper", {"input": "x"})
    models.on("boss", delegate, Fail(401), "done", delegate, Fail(401))
    prices = {f"openai:{name}": Price(input=1000, output=0) for name in ("boss", "helper")}
    settings = models.settings.model_copy(update={"folder": tmp_path, "prices": prices})

    async with connect(home=home, settings=settings) as client:
        await failure(client.run(boss, "go", id=f"{id}-resumed"))
        await client.resume(f"{id}-resumed", boss)
        await failure(client.run(boss, "go", id=f"{id}-failed"))
        await client.run(helper, "go", id=f"{id}-other")
        runner = UnsandboxedWorkflowRunner()
        queue = tmp_path.name
        async with Worker(
            client.temporal, task_queue=queue, workflows=[Unrelated], workflow_runner=runner
        ):
            await client.temporal.execute_workflow(Unrelated.run, id=id, task_queue=queue)

        async def listed(**filters):
            runs = await client.runs(project=tmp_path, **filters)
            return [(run.id.removeprefix(f"{id}-"), run.usage.cost_usd) for run in runs]

        async def indexed():
            query = f"WorkflowId STARTS_WITH '{id}' AND ExecutionStatus != 'Running'"
            return (await client.temporal.count_workflows(query)).count >= 5

        await eventually(indexed)
        other, failed, resumed = ("other", 0.01), ("failed", 0.02), ("resumed", pytest.approx(0.03))
        assert await listed() == [other, failed, resumed]
        assert await listed(status="failed") == [failed]
        assert await listed(step=odd) == [failed, resumed]
        assert await listed(limit=1) == [other]

    [run] = json.loads(cli("runs", "--project", ".", "--status", "failed", "--json").stdout)
    assert (run["id"], run["step"], run["project"]) == (f"{id}-failed", odd, str(tmp_path))


@pytest.mark.slow
async def test_files_are_downloaded_but_never_over_others_or_through_a_link(
    cli, client, tmp_path, id
):
    @step
    def make(text: str) -> list[File]:
        return [File.from_text("a.md", "ours"), File.from_text("EU/b.md", "eu")]

    @step
    def first(text: str) -> File:
        return File.from_text("a.md", "a draft")

    await client.run(pipeline("both").step(first).step(make, prompt="x"), "x", id=id)
    listed = json.loads(cli("files", id, "--json").stdout)
    assert sorted(file["path"] for file in listed) == ["EU/b.md", "a.1.md", "a.md"]

    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    for folder in (out, elsewhere):
        folder.mkdir()
    (out / "a.md").write_text("mine")
    assert "--force" in cli("files", id, "--out", out).stderr
    assert [path.read_text() for path in out.iterdir()] == ["mine"]

    (out / "EU").symlink_to(elsewhere)
    assert cli("files", id, "--out", out, "--force").returncode == 2
    assert not list(elsewhere.iterdir())

    (out / "EU").unlink()
    assert cli("files", id, "--out", out, "--force").returncode == 0
    assert [(out / name).read_text() for name in ("a.md", "EU/b.md")] == ["ours", "eu"]
