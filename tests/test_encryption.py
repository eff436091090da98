"""With a key or a codec, nothing that was said is stored in the clear, and all else works."""

import asyncio
import base64
import os
import zipfile
from datetime import timedelta

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec

from stretto import Agent, DefinitionError, File, Input, StrettoPlugin, compose, connect, step
from stretto.client.replay import replay_export
from stretto.core.data.plain import blob_id
from stretto.testing import Fail, Say, Use
from stretto.workers.local_server.server import ensure_server, stop_server

WORD = "rhubarb"
ONE, TWO = (base64.b64encode(os.urandom(32)).decode() for _ in range(2))
NOW = timedelta(0)


@step
async def attach(text: str) -> File:
    return File.from_text("notes.txt", f"{WORD} in a file")


@step
def broken(text: str):
    raise ValueError(f"no {WORD}")


@step(approval=True)
async def count(given: Input) -> str:
    return f"{WORD} " * 5000 + given.files["notes.txt"].read_text()


aide = Agent("aide", model="openai:aide", instructions=f"Mind the {WORD}.")
boss = Agent("boss", model="openai:boss", tools=[aide, broken])
story = compose("story", boss, attach, count, Agent("last", model="openai:last"))


@pytest.fixture
def keys(monkeypatch):
    return lambda *given: monkeypatch.setenv("STRETTO_ENCRYPTION_KEY", ",".join(given))


@pytest.fixture
def fail_at_the_end(models, failure, id):
    async def run(client):
        uses = [Use("aide", {"input": WORD}), Use("broken", {"text": WORD})]
        models.on("boss", uses, Say(f"{WORD} " * 9, chunks=9, chunk_delay=0.1)).on("aide", WORD)
        models.on("last", Fail(400, f"bad {WORD}"), "the end", "the end")
        started = client.run(story, WORD, id=id, context={"a": WORD}, on_approval=lambda _: True)
        assert f"bad {WORD}" in (await failure(started)).error.message

    return run


@pytest.fixture
def own_home(tmp_path):
    yield tmp_path / "home"
    stop_server(tmp_path / "home")


def telling(*places, guess=True):
    """The files, and members of archives, that give away the word or confirm a guess of it."""
    found = {
        path: path.read_bytes()
        for place in places
        for path in [place, *place.rglob("*")]
        if path.is_file()
    }
    for path in [path for path in found if path.suffix == ".stretto"]:
        with zipfile.ZipFile(path) as archive:
            found |= {path / name: archive.read(name) for name in archive.namelist()}
    signs = WORD.encode(), blob_id(f"{WORD} in a file".encode())[7:].encode()
    signs = signs if guess else signs[:1]
    return [path for path, held in found.items() if any(s in held + bytes(path) for s in signs)]


@pytest.mark.slow
async def test_no_word_is_found_and_a_rotated_key_resumes_without_paying_again(
    own_home, models, keys, fail_at_the_end, tmp_path, id
):
    export = tmp_path / "run.stretto"
    keys(ONE)
    async with connect(home=own_home, settings=models.settings) as client:
        await fail_at_the_end(client)
        assert (await client.export(id, export)).missing == []
    paid = len(models.requests)
    keys(TWO, ONE)
    assert not (await replay_export(export, [story])).divergences
    async with connect(home=own_home, settings=models.settings) as client:
        assert (await client.prune(timedelta(days=1), grace=NOW)).unreadable == []
        result = await client.resume(id, story)
        assert not (await client.replay(id)).divergences
        copy = await client.resume_export(export, story, id="copy")
        assert result.text == (await copy.result()).text == "the end"
        assert [event async for event in client.handle(id).events()]
    assert {request.model for request in models.requests[paid:]} == {"last"}
    assert models.requests[-1].prompt.count(f"{WORD} in a file") >= 1
    assert telling(own_home, export) == []


@pytest.mark.slow
async def test_a_run_from_before_the_key_resumes_and_pruning_removes_all_of_it(
    own_home, models, keys, fail_at_the_end, eventually, id
):
    async with connect(home=own_home, settings=models.settings) as client:
        await fail_at_the_end(client)
    assert telling(own_home / "store")
    paid = len(models.requests)
    keys(ONE)
    async with connect(home=own_home, settings=models.settings) as client:
        assert (await client.resume(id, story)).text == "the end"
        assert len(models.requests) == paid + 1

        async def emptied():
            await client.prune(NOW, grace=NOW)
            return not [path for path in (own_home / "store/blobs").rglob("*") if path.is_file()]

        await eventually(emptied)


@pytest.mark.parametrize("other", [(), (TWO,)], ids=["missing", "wrong"])
async def test_without_its_key_a_run_is_refused_listed_and_kept(
    home, models, keys, fail_at_the_end, eventually, tmp_path, id, other
):
    export, store = tmp_path / "run.stretto", tmp_path / "store"
    keys(ONE)
    async with connect(home=home, settings=models.settings, blobs=store) as client:
        await fail_at_the_end(client)
        await client.export(id, export)
    paid, before = len(models.requests), set(store.rglob("*"))
    keys(*other)
    async with connect(home=home, settings=models.settings, blobs=store) as client:
        for attempt in (
            lambda: client.resume(id, story),
            lambda: client.run(story, WORD, id=id),
            lambda: client.handle(id).result(),
            lambda: client.replay(id),
            lambda: client.export(id, tmp_path / "again.stretto"),
            lambda: client.resume_export(export, story),
        ):
            with pytest.raises(DefinitionError, match="STRETTO_ENCRYPTION_KEY"):
                await attempt()

        async def listed():
            return [run.status for run in await client.runs() if run.id == id]

        assert await eventually(listed) == ["failed"]
        assert (await client.prune(timedelta(days=1), grace=NOW)).unreadable
    assert len(models.requests) == paid and set(store.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("other", ["", TWO], ids=["missing", "wrong"])
async def test_a_worker_without_the_key_does_no_work_and_the_caller_hears_why(
    home, models, keys, spawn, tmp_path, caplog, eventually, id, other
):
    (tmp_path / "steps.py").write_text(
        'from stretto import Agent\na = Agent("a", model="openai:a")'
    )
    worker = spawn("worker", "--task-queue", id, env={"STRETTO_ENCRYPTION_KEY": other})
    assert "Serving" in worker.stderr.readline()
    keys(ONE)
    async with connect(home=home, task_queue=id) as client:
        waiting = asyncio.create_task(client.run("a", WORD, id=id))

        async def heard():
            return str(waiting.exception()) if waiting.done() else caplog.text

        assert "STRETTO_ENCRYPTION_KEY" in await eventually(heard)
        waiting.cancel()
    assert not models.requests


@pytest.mark.parametrize(
    "given", ["hunter2", ONE[:-8], f"{ONE},", f"{ONE};{TWO}", "é" * 44], ids=list("abcde")
)
async def test_a_malformed_key_is_refused_unrepeated(home, keys, given):
    keys(given)
    with pytest.raises(DefinitionError, match="stretto key") as refusal:
        async with connect(home=home):
            pass
    assert given[:7] not in str(refusal.value)


async def test_a_printed_key_works_and_a_plain_client_reads_with_the_plugin(home, keys, cli, id):
    keys(cli("key").stdout)
    async with connect(home=home) as client:
        await client.run(attach, "x", id=id)
    plain = await Client.connect(ensure_server(home).address, plugins=[StrettoPlugin()])
    assert (await plain.get_workflow_handle(id).result())["status"] == "completed"


class OnOneLoop(PayloadCodec):
    """Like one that calls a key service through a session."""

    def __init__(self):
        self.loop = asyncio.get_running_loop()

    async def encode(self, payloads):
        assert asyncio.get_running_loop() is self.loop
        sealed = {"encoding": b"binary/encrypted"}
        return [
            Payload(metadata=sealed, data=base64.b85encode(each.SerializeToString()))
            for each in payloads
        ]

    async def decode(self, payloads):
        return [Payload.FromString(base64.b85decode(each.data)) for each in payloads]


@pytest.mark.parametrize("key", [(), (ONE,)], ids=["alone", "with a key"])
async def test_a_users_codec_covers_the_store_and_exports(
    client, models, keys, fail_at_the_end, tmp_path, id, key
):
    keys(*key)
    converter = DataConverter(payload_codec=OnOneLoop())
    temporal = Client(client.temporal.service_client, data_converter=converter)
    store, export = tmp_path / "store", tmp_path / "run.stretto"
    async with connect(temporal=temporal, settings=models.settings, blobs=store) as sealed:
        await fail_at_the_end(sealed)
        await sealed.export(id, export)
        paid = len(models.requests)
        copy = await sealed.resume_export(export, story, id=f"{id}-copy")
        assert (await copy.result()).text == "the end" and len(models.requests) == paid + 1
    assert telling(store, export, guess=False) == []  # a codec has no key to name blobs with


@pytest.mark.slow
def test_a_batch_leaves_no_word_in_the_home(own_home, models, cli, tmp_path, keys):
    keys(ONE)
    (tmp_path / "steps.py").write_text(
        'from stretto import Agent\na = Agent("a", model="openai:a")'
    )
    rows = tmp_path / f"{WORD}.csv"
    rows.write_text("id,text\n" + "".join(f"{WORD}{n},{WORD}\n" for n in range(3)))
    models.on("a", Fail(400, WORD), WORD)
    here = {"STRETTO_HOME": str(own_home)}
    files = ["--each", rows, "--out", f"{WORD}.jsonl", "--key", "id"]
    assert cli("run", "a", *files, "--id", "batch", env=here).returncode == 1
    assert cli("resume", "batch", env=here).returncode == 0
    assert len(models.requests) == 4 and telling(own_home) == []
