import json
import zipfile

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec

from stretto import Agent, DefinitionError, File, RunFailed, UsageError, connect, pipeline, step
from stretto.testing import Fail, Stall, Use
from stretto.workers.local_server.server import stop_server

reader = Agent("reader", model="openai:reader")
last = Agent("last", model="openai:last")
DIGEST = "sha256:" + "ab" * 32


@step
def attach(text: str) -> File:
    return File.from_text("notes.txt", f"{text} of image {DIGEST}\n" * 500)


@step
def measure(file: File) -> str:
    return f"{len(file.read_text())} " + "x" * 10_000


boss = Agent("boss", model="openai:boss", tools=[reader.as_tool()])
job = pipeline("job").step(attach).step(measure).step(boss).step(last)


@pytest.fixture(scope="module")
def other_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    yield folder
    stop_server(folder)


@pytest.fixture
async def exported(client, models, id, tmp_path):
    """A run that failed twice: in the middle of a conversation with a delegate, and at its end."""
    models.on("reader", "read").on("last", Fail(401), "fine")
    models.on("boss", Use("reader", {"input": "look"}), Fail(401), "delegated")
    for _ in range(2):
        with pytest.raises(RunFailed):
            await client.run(job, "hello", id=id)
    await client.export(id, tmp_path / "run.stretto")
    return tmp_path / "run.stretto"


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def with_manifest(**fields):
    def change(members):
        members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | fields)

    return change


async def test_an_export_resumes_on_another_server_without_paying_again(
    exported, models, other_home, id
):
    before = len(models.requests)
    async with connect(home=other_home, settings=models.settings, steps=[job]) as there:
        result = await (await there.resume_export(exported)).result()
        assert (result.id, result.text) == (id, "fine")
        assert [call.model for call in models.requests[before:]] == ["last"]
        assert result.usage.output_tokens == 4 * 5
        # Its files and transcripts came along, so earlier stages can run afresh.
        again = await there.resume_export(exported, id=f"{id}-b", from_stage="measure")
        assert (await again.result()).text == "fine"
    assert exported.stat().st_mode & 0o077 == 0


async def test_an_export_has_the_batch_of_a_killed_run(client, models, other_home, id, tmp_path):
    models.on("reader", "read").on("reader", Stall(), "late", prompt="b")
    await client.start(reader.map(within="6h"), ["a", "b"], id=id)
    await models.wait_for(lambda: any(each.polls and each.results for each in models.batches), 60)
    await client.temporal.get_workflow_handle(id).terminate()
    await client.export(id, path := tmp_path / "run.stretto")
    async with connect(home=other_home, settings=models.settings, steps=[reader.map()]) as there:
        assert (await (await there.resume_export(path)).result()).output == ["read", "late"]
    assert sorted(request.prompt for request in models.requests) == ["a", "b", "b"]


async def test_an_export_restores_lost_blobs_to_its_own_server(exported, home, models, tmp_path):
    async with connect(home=home, settings=models.settings, blobs=tmp_path / "empty") as client:
        handle = await client.resume_export(exported, job)
        assert (await handle.result()).text == "fine"
    assert len(models.calls("reader")) == 1


async def test_an_export_names_the_blobs_that_its_store_lacks(client, models, home, id, tmp_path):
    await client.run(attach, "hello", id=id)
    assert (await client.export(id, tmp_path / "whole")).missing == []
    async with connect(home=home, settings=models.settings, blobs=tmp_path / "empty") as other:
        assert len((await other.export(id, tmp_path / "partial")).missing) == 1


async def test_an_export_does_not_replace_another_run_of_its_id(exported, client, id):
    await client.run(reader, "other", id=f"{id}-taken")
    with pytest.raises(UsageError, match="has another run"):
        await client.resume_export(exported, job, id=f"{id}-taken")


async def test_an_exported_plan_may_use_only_what_the_client_serves(exported, client, id):
    with pytest.raises(DefinitionError, match="doesn't serve"):
        await client.resume_export(exported, id=f"{id}-b")


async def test_a_bad_file_is_refused_with_its_cause(exported, client, tmp_path):
    whole = exported.read_bytes()

    def spoil(members):
        members[next(name for name in members if name.startswith("sha256/"))] = b"other"

    def lose(members):
        del members[next(name for name in members if name.startswith("sha256/"))]

    for change, message in [
        (spoil, "does not match its hash"),
        (lose, "damaged"),
        (with_manifest(version=2, shiny=True), "format 2.*Upgrade"),
        (with_manifest(receipts={"../../escape": DIGEST}), "damaged"),
        (with_manifest(blobs=["../../escape"]), "damaged"),
        (lambda members: members.update({"manifest.json": "[" * 100_000}), "damaged"),
    ]:
        exported.write_bytes(whole)
        rewrite(exported, change)
        with pytest.raises(UsageError, match=message):
            await client.resume_export(exported, job)
    for content in (b"", b"hello", whole[: len(whole) // 2]):
        exported.write_bytes(content)
        with pytest.raises(UsageError, match="not a Stretto export"):
            await client.resume_export(exported, job)
    claimed = bytearray(whole)
    entry = whole.rindex(b"PK\x01\x02")
    claimed[entry + 24 : entry + 28] = (2**31).to_bytes(4, "little")
    exported.write_bytes(claimed)
    with pytest.raises(UsageError, match="larger than an export may be"):
        await client.resume_export(exported, job)
    with pytest.raises(UsageError, match="can't read"):
        await client.resume_export(tmp_path / "absent", job)


async def test_a_failed_export_leaves_nothing_behind(client, id, tmp_path):
    await client.run(attach, "hello", id=id)
    (tmp_path / "taken").mkdir()
    with pytest.raises(UsageError, match="can't write"):
        await client.export(id, tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        sealed = {"encoding": b"binary/encrypted"}
        return [Payload(metadata=sealed, data=each.SerializeToString()[::-1]) for each in payloads]

    async def decode(self, payloads):
        return [
            Payload.FromString(each.data[::-1])
            if each.metadata["encoding"] == b"binary/encrypted"
            else each
            for each in payloads
        ]


async def test_an_export_finds_the_blobs_that_a_codec_hides(client, models, id, tmp_path):
    converter = DataConverter(payload_codec=Reversing())
    temporal = Client(client.temporal.service_client, data_converter=converter)
    async with connect(temporal=temporal, settings=models.settings) as sealed:
        result = await sealed.run(attach, "hello", id=id)
        assert result.output.blob in (await sealed.export(id, tmp_path / "run")).blobs
