"""Two workers with homes of their own, a stock Temporal server, and MinIO."""

import asyncio
import base64
import hashlib
import os
import random
import socket
import subprocess
import time
from datetime import timedelta

import pytest

from stretto import Agent, File, StepError, compose, connect, step
from stretto.testing import Fail, Use

SIZE = 50_000_000
MAKER = f"""
import random
from stretto import File, pipeline, saved, step

@step
def make(seed: int) -> File:
    return File.from_bytes("big.bin", random.Random(seed).randbytes({SIZE}))

job = pipeline("job").step(make).step(saved("check", task_queue="checkers"))
"""
CHECKER = """
import hashlib
from stretto import File, step

@step
def check(file: File) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
"""


@pytest.fixture(scope="module")
def stock(component, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [component("temporal"), "server", "start-dev", "--headless", "--ip=127.0.0.1"]
    server = subprocess.Popen(
        [*command, f"--port={port}", "--namespace=team"],
        env={
            "HOME": str(tmp_path_factory.mktemp("stock")),
            "PATH": os.environ["PATH"],
            "TEMPORAL_VERSION_CHECK_DISABLED": "1",
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    with server:
        try:
            assert server.stdout.readline()  # it prints its address once it is up
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def cluster(stock, minio, monkeypatch, tmp_path, id):
    settings = {"TEMPORAL_ADDRESS": stock, "TEMPORAL_NAMESPACE": "team"}
    for name, value in (minio.env | settings).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("STRETTO_BLOBS", f"s3://{minio.bucket}/{id}")


async def test_two_workers_hand_over_a_50_mb_file(spawn, cluster, tmp_path):
    for name, code in [("makers", MAKER), ("checkers", CHECKER)]:
        (folder := tmp_path / name).mkdir()
        (folder / "steps.py").write_text(code)
        worker = spawn("worker", cwd=folder, env={"STRETTO_HOME": str(folder / "home")})
        assert "Serving" in worker.stderr.readline()
    async with connect(task_queue="makers") as client:
        began = time.monotonic()
        result = await client.run("job", 7, id="big")
        print(f"the run took {time.monotonic() - began:.1f} s")
        assert result.output == hashlib.sha256(random.Random(7).randbytes(SIZE)).hexdigest()
        assert not list(tmp_path.glob("*/home/store"))

        manifest = await client.export("big", tmp_path / "big.stretto")
        assert (len(manifest.workflows), len(manifest.receipts)) == (2, 2)
        assert (tmp_path / "big.stretto").stat().st_size > SIZE
        async with asyncio.timeout(20):
            while not await client.runs(status="completed"):
                await asyncio.sleep(0.1)
        assert (await client.delete("big", grace=timedelta(0))).blobs >= 1
        store = client.connection.blobs.store
        assert store.list("blobs") == store.list("receipts") == {}


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "a-wrong-secret-123", "SignatureDoesNotMatch"),
        ("STRETTO_BLOBS", "s3://no-such-bucket", "NoSuchBucket"),
        ("AWS_ALLOW_HTTP", "false", "AWS_ALLOW_HTTP"),
    ],
)
async def test_a_bucket_that_refuses_is_explained(home, cluster, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    async with connect(task_queue="nobody") as client:
        with pytest.raises(StepError, match=cause) as refusal:
            await client.start("job", 1)
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in str(refusal.value)


async def test_a_bucket_that_is_down_ends_a_command(home, cluster, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        async with connect(task_queue="nobody") as client:
            client.connection.blobs.patience = 0.5
            with pytest.raises(StepError, match=r"blob store at s3://.* can't be used"):
                await client.start("job", 1)


async def test_with_a_key_no_word_reaches_the_bucket_and_a_rotated_key_resumes(
    home, cluster, models, failure, monkeypatch, id
):
    @step
    def attach(text: str) -> File:
        return File.from_text("notes.txt", text * 5000)

    story = compose(
        "story", Agent("a", model="openai:a", tools=[attach]), Agent("b", model="openai:b")
    )
    models.on("a", Use("attach", {"text": "rhubarb"}), "rhubarb")
    models.on("b", Fail(400, "rhubarb"), "the end")
    old, new = (base64.b64encode(os.urandom(32)).decode() for _ in range(2))
    monkeypatch.setenv("STRETTO_ENCRYPTION_KEY", old)
    async with connect(settings=models.settings) as client:
        await failure(client.run(story, "rhubarb", id=id))
    monkeypatch.setenv("STRETTO_ENCRYPTION_KEY", f"{new},{old}")
    async with connect(settings=models.settings) as client:
        assert (await client.resume(id, story)).text == "the end"
        store = client.connection.blobs.store
    assert [request.model for request in models.requests] == ["a", "a", "b", "b"]
    assert store.list("blobs") and store.list("receipts")
    assert [key for key in store.list("") if b"rhubarb" in store.read(key)] == []
