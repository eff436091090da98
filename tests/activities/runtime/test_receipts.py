"""Receipts and leases: what was done is not done again, and what was paid for is counted."""

import asyncio
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stretto import Agent, Context, File, RunFailed, connect, pipeline, step
from stretto.testing import Say


class World:
    def __init__(self):
        self.began, self.go, self.sent, self.broken = threading.Event(), threading.Event(), [], True


world = World()


@pytest.fixture(autouse=True)
def new_world():
    world.__init__()
    yield
    world.go.set()


@step(version="1")
def send(text):
    world.began.set()
    world.go.wait(30)
    world.sent.append(text)
    return File.from_text("proof.txt", "sent")


@step(version="1")
def bad(_):
    world.began.wait(30)
    if world.broken:
        raise ValueError("down")


def mend():
    world.broken = False


@pytest.mark.parametrize("returns", ["before the resume", "during the resume"])
async def test_a_function_that_returns_after_its_cancel_is_not_called_again(
    home, failure, eventually, id, returns
):
    both = pipeline("p").parallel([send, bad])
    async with connect(home=home) as first:
        await failure(first.run(both, "x", id=id))
    mend()

    async def sent():
        return world.sent

    if returns == "before the resume":
        world.go.set()
        await eventually(sent)
    async with connect(home=home) as second:
        asyncio.get_running_loop().call_later(1, world.go.set)
        assert (await second.resume(id, both)).files[0].read_text() == "sent"
    assert world.sent == ["x"]


async def test_a_function_that_returns_after_its_timeout_is_not_called_again(client, failure, id):
    hasty = send.using(timeout=0.3)
    assert (await failure(client.run(hasty, "x", id=id))).error.kind == "timeout"
    world.go.set()
    await client.resume(id, send)
    assert world.sent == ["x"]


async def test_a_function_that_stopped_halfway_when_asked_is_called_again(client, failure, id):
    @step(version="1")
    def heeding(_, ctx: Context):
        world.began.set()
        return "half" if world.broken and ctx.cancelled.wait(30) else "whole"

    both = pipeline("p").parallel([heeding, bad])
    await failure(client.run(both, "x", id=id))
    mend()
    assert (await client.resume(id, both)).output[0] == "whole"


async def test_a_resume_gives_up_on_a_stopped_function_that_never_returns(
    client, failure, id, monkeypatch
):
    monkeypatch.setattr("stretto.activities.runtime.running_call._STILL_RUNNING", 0.5)
    both = pipeline("p").parallel([send, bad])
    await failure(client.run(both, "x", id=id))
    mend()
    with pytest.raises(RunFailed, match=r"still running.*restart its worker"):
        await client.resume(id, both)
    assert world.sent == []


async def test_every_receipt_reaches_the_disk(home, models, tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), synced.add(os.fstat(fd).st_ino)))
    models.on("m", "said")
    async with connect(home=home, settings=models.settings, blobs=tmp_path) as client:
        await client.run(Agent("a", model="openai:m").map(), ["a", "b", "c"])
    written = [path for path in (tmp_path / "receipts").rglob("*") if path.suffix != ".lease"]
    assert len(written) >= 4 and {path.stat().st_ino for path in written} <= synced


STEPS = """
import time
from stretto import Agent, step

talker = Agent("talker", model="openai:gpt-5-mini")

@step
async def send(path: str) -> str:
    with open(path, "a") as file:
        file.write("sent ")
    time.sleep(12)
    return "done"
"""


@pytest.fixture
def worker(spawn, tmp_path, id):
    (tmp_path / "steps.py").write_text(STEPS)

    def start(*options):
        process = spawn("worker", "--task-queue", id, *options)
        assert "Serving" in process.stderr.readline()
        return process

    return start


@pytest.mark.slow
async def test_a_function_that_blocks_its_workers_loop_runs_once(worker, home, tmp_path, id):
    worker(), worker()
    async with connect(home=home, task_queue=id) as client:
        assert (await client.run("send", str(tmp_path / "log"))).output == "done"
    assert (tmp_path / "log").read_text() == "sent "


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["terminate", "kill"])
async def test_a_call_that_is_cut_off_with_its_worker_is_charged_by_an_estimate(
    worker, home, models, eventually, id, stop
):
    async def noted():
        return any(
            re.search(rb'output_tokens":\d{3}', path.read_bytes()) for path in home.rglob("*.lease")
        )

    for stale in home.rglob("*.lease"):
        stale.unlink()
    models.on("gpt-5-mini", Say("word " * 3600, chunks=9, chunk_delay=20), "short", "short")
    first = worker("--grace", 0.1)
    async with connect(home=home, task_queue=id) as client:
        handle = await client.start("talker", "x")
        await eventually(noted)
        getattr(first, stop)()
        await asyncio.to_thread(first.wait, 30)
        worker()
        usage, alone = (await handle.result()).usage, (await client.run("talker", "x")).usage
    assert usage.estimated and not alone.estimated
    assert usage.output_tokens > alone.output_tokens + 300 and usage.cost_usd > alone.cost_usd


@pytest.fixture
def bucket(monkeypatch):
    """Takes one write a second to a key, as Cloud Storage and R2 do. Gives the keys it refused."""
    objects, refused = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            if time.time() - objects.get(self.path, (0,))[0] < 1:
                refused.append(self.path)
                return self.answer(429)
            objects[self.path] = time.time(), content
            return self.answer(200)

        def do_GET(self):
            self.answer(*(200, objects[self.path][1]) if self.path in objects else (404,))

        def answer(self, status, content=b""):
            self.send_response(status)
            self.send_header("ETag", '"1"')
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "someone")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "something")
        yield refused
        server.shutdown()


@pytest.mark.parametrize(
    "seconds", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in (1.7, 2.8))]
)
async def test_no_key_of_a_bucket_is_written_twice_in_a_second(
    home, models, bucket, caplog, seconds
):
    @step(retries=2)
    async def flaky(text, ctx: Context):
        await asyncio.sleep(seconds)
        if ctx.attempt < 3:
            raise ValueError("not yet")
        return File.from_text("same.txt", "for every row")

    async with connect(home=home, settings=models.settings, blobs="s3://b/f") as client:
        assert len((await client.run(flaky.map(), ["a", "b", "c"])).files) == 3
    assert bucket == [] and "can't be used" not in caplog.text


async def test_a_write_that_follows_another_workers_is_no_outage(home, bucket, caplog):
    same = step(lambda _: File.from_text("same.txt", "for both"), name="same")
    async with (
        connect(home=home, blobs="s3://b/f") as one,
        connect(home=home, blobs="s3://b/f") as other,
    ):
        await asyncio.gather(one.run(same), other.run(same))
    assert bucket and "can't be used" not in caplog.text
