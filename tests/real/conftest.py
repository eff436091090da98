"""Fixtures for real third-party programs, which `scripts/test --real` installs."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from stretto.workers.local_server.binary import cache_folder

HERE = Path(__file__).parent
AGENTS = {"opencode", "opencode-1", "codex-acp", "claude-agent-acp", "gemini"}


@dataclass(frozen=True)
class Llama:
    """`url` has no path: the three APIs are under `/v1`."""

    url: str
    model: str
    api_key: str
    log: Path


@dataclass(frozen=True)
class Minio:
    url: str
    bucket: str
    env: dict[str, str]


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(HERE):
            item.add_marker(pytest.mark.real)


@pytest.fixture(scope="session")
def offline():
    """Skips the test unless loopback is the only network."""
    if not os.environ.get("STRETTO_OFFLINE"):
        pytest.skip("starts a third-party agent, so needs the namespace of scripts/test --real")


@pytest.fixture(scope="session")
def component(request):
    """`component(name)` is the path of that program. It skips the test if that can't be had."""
    manifest = Path(os.environ.get("STRETTO_COMPONENTS") or cache_folder() / "real/components.json")

    def find(name):
        if name in AGENTS and not os.environ.get("STRETTO_OFFLINE"):
            request.getfixturevalue("offline")
        if not manifest.exists():
            pytest.skip(f"{name} is not installed: run scripts/test --real")
        entry = json.loads(manifest.read_bytes())[name]
        if "error" in entry:
            pytest.skip(f"{name} could not be installed: {entry['error']}")
        return Path(entry["path"])

    return find


@pytest.fixture(scope="session")
def llama(component, tmp_path_factory):
    """llama.cpp serving SmolLM2. It is tiny: assert on protocol, and cap the output tokens."""
    yield from serve_llama(component, tmp_path_factory, 4096)


@pytest.fixture(scope="module")
def small_llama(component, tmp_path_factory):
    """The same with a window that fills in seconds."""
    yield from serve_llama(component, tmp_path_factory, 1536)


def serve_llama(component, tmp_path_factory, window):
    port = free_port()
    log = tmp_path_factory.mktemp("llama") / "server.log"
    server = Llama(f"http://127.0.0.1:{port}", "smol", "llama-test-key", log)
    command = [
        component("llama-server"),
        *["--model", component("model"), "--alias", server.model, "--api-key", server.api_key],
        *["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--ctx-size", str(window)],
        *["--jinja", "--chat-template-file", HERE / "chat.jinja", "--offline", "--no-webui"],
        # Batching and reused prompts change the arithmetic, and so the answers, from run to run.
        *["--parallel", "1", "--no-cache-prompt"],
    ]
    with serving(command, {}, log, f"{server.url}/health"):
        yield server


@pytest.fixture(scope="session")
def minio(component, tmp_path_factory):
    """MinIO with one bucket. `env` holds the variables that point obstore at it."""
    folder, address = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{free_port()}"
    url, bucket, user, password = f"http://{address}", "stretto", "minio-test", "minio-test-secret"
    (folder / "data" / bucket).mkdir(parents=True)
    command = [component("minio"), "server", "--address", address, folder / "data"]
    settings = {
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    env = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": password,
        "AWS_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
    }
    with serving(command, settings, folder / "server.log", f"{url}/minio/health/cluster"):
        yield Minio(url, bucket, env)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, env, log, health_url):
    env = {"HOME": str(log.parent), "PATH": os.environ["PATH"], **env}
    with log.open("w") as file:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        deadline = time.monotonic() + 90
        while not healthy(health_url):
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()


def healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
