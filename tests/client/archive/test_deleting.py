import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest
from google.protobuf.duration_pb2 import Duration
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec

from stretto import (
    Agent,
    File,
    RunFailed,
    RunNotFound,
    StrettoPlugin,
    UsageError,
    connect,
    pipeline,
    step,
)
from stretto.testing import Fail, Gate, Say, Use
from stretto.workers.worker import make_worker

NOW = timedelta(0)
aide = Agent("aide", model="openai:aide")
boss = Agent("boss", model="openai:boss", tools=[aide.as_tool()])


@step
def attach(text: str) -> File:
    return File.from_text("notes.txt", text)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def tenant(client, models, store, id):
    """A client of a new namespace, on a store that only this test has."""

    @asynccontextmanager
    async def enter(name="a"):
        request = RegisterNamespaceRequest(
            namespace=f"{id}-{name}", workflow_execution_retention_period=Duration(seconds=86_400)
        )
        await client.temporal.workflow_service.register_namespace(request)
        temporal = Client(client.temporal.service_client, namespace=request.namespace)
        async with connect(temporal=temporal, blobs=store, settings=models.settings) as opened:
            yield opened

    return enter


def kept(store, folder):
    return [path.read_bytes() for path in (store / folder).rglob("*") if path.is_file()]


async def indexed(client, count, query="CloseTime IS NOT NULL"):
    async with asyncio.timeout(10):
        while (await client.temporal.count_workflows(query)).count != count:
            await asyncio.sleep(0.05)


async def test_delete_removes_every_try_its_children_receipts_and_blobs(tenant, models, store):
    models.on("aide", "a" * 9000).on("boss", Use("aide", {"input": "x"}), Fail(401), "done")
    async with tenant() as client:
        with pytest.raises(RunFailed):
            await client.run(boss, "go", id="job")
        await client.resume("job", boss)
        await indexed(client, 4)
        assert kept(store, "blobs") and kept(store, "receipts")
        deleted = await client.delete("job", grace=NOW)
        assert (deleted.runs, deleted.workflows, deleted.spared) == (["job"], 4, 0)
        assert kept(store, "blobs") == kept(store, "receipts") == []
        with pytest.raises(RunNotFound):
            await client.delete("job")


async def test_blobs_stay_while_another_run_or_namespace_needs_them(tenant, store):
    async with tenant() as client, tenant("b") as neighbour:
        for id, text in [("1", "twice"), ("2", "twice"), ("3", "shared"), ("4", "alone")]:
            await client.run(attach, text, id=id)
        await neighbour.run(attach, "shared")
        await indexed(client, 4)
        await indexed(neighbour, 1)
        assert (await client.delete("1", grace=NOW)).blobs == 0
        assert (await client.prune(NOW, grace=NOW, dry_run=True)).blobs == 2
        assert len(kept(store, "blobs")) == 3
        assert (await client.prune(timedelta(days=1), grace=NOW)).runs == []
        assert (await client.prune(NOW, grace=NOW)).runs == ["2", "3", "4"]
        assert kept(store, "blobs") == [b"shared"]


async def test_a_new_blob_is_left_for_a_later_prune(tenant, store):
    async with tenant() as client:
        await client.run(attach, "new", id="1")
        deleted = await client.delete("1")
        assert (deleted.blobs, deleted.spared) == (0, 1)
        await indexed(client, 0, "")
        assert (await client.prune(timedelta(days=1), grace=NOW)).blobs == 1


async def test_no_blob_goes_from_a_store_that_another_cluster_uses(tenant, store):
    async with tenant() as client:
        await client.run(attach, "needed there", id="1")
        (store / "namespaces" / "0123").write_text("default")
        deleted = await client.delete("1", grace=NOW)
        assert "another cluster" in deleted.unreadable[0]
        assert kept(store, "blobs") == [b"needed there"]


async def test_a_run_in_progress_is_refused_and_outlives_a_prune(tenant, models):
    gate = Gate()
    models.on("aide", Say("read", until=gate))
    job = pipeline("job").step(attach).step(aide)
    async with tenant() as client:
        handle = await client.start(job, "input", id="open")
        await models.wait_for(lambda: models.requests)
        await indexed(client, 1, "")
        with pytest.raises(UsageError, match="still running"):
            await client.delete("open")
        deleted = await client.prune(NOW, grace=NOW)
        assert (deleted.runs, deleted.blobs) == ([], 0)
        gate.open()
        assert (await handle.result()).text == "read"


async def test_prune_keeps_the_blobs_that_a_schedule_names(tenant, store, eventually):
    size = step(lambda text: len(text), name="size")
    async with tenant() as client:
        action = ScheduleActionStartWorkflow("size", "x" * 300_000, id="nightly", task_queue="q")
        schedule = await client.temporal.create_schedule("s", Schedule(action, ScheduleSpec()))

        async def listed():
            return [each async for each in await client.temporal.list_schedules()]

        async def started():
            return (await schedule.describe()).info.recent_actions

        await eventually(listed)
        assert (await client.prune(timedelta(days=30), grace=NOW)).blobs == 0
        assert kept(store, "blobs")
        plugin = StrettoPlugin([size], blobs=client.connection.blobs, dynamic=True)
        async with make_worker(client.temporal, plugin, "q"):
            await schedule.trigger()
            (run,) = await eventually(started)
            assert (await client.handle(run.action.workflow_id).result()).output == 300_000
