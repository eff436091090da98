"""The Temporal server that a process's sandboxes share. It and its data end with the process."""

import asyncio
import atexit
import functools
import io
import itertools
import shutil
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path

from google.protobuf.duration_pb2 import Duration
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from stretto.client.connection import open_connection
from stretto.workers.local_server.binary import temporal_binary
from stretto.workers.local_server.server import ServerInfo, ensure_server, stop_server

_NAMESPACES_PER_SERVER = 50
"""Each costs the server about 5 MB for good, so a long suite gets a fresh server now and then."""

_uses = itertools.count(1)


@functools.cache
def temporary_home() -> Path:
    home = Path(tempfile.mkdtemp(prefix="stretto-test-")).resolve()
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    atexit.register(stop_server, home)
    return home


def temporary_server() -> ServerInfo:
    """The server for one more sandbox."""
    home = temporary_home()
    if next(_uses) % _NAMESPACES_PER_SERVER == 0:
        stop_server(home)
        for entry in list(home.iterdir()):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    temporal_binary()  # which may have an installation to announce
    with redirect_stderr(io.StringIO()):  # nobody need be told how to stop this server
        return ensure_server(home)


def new_namespace() -> str:
    """An empty one, so that tests can use the same run ids."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    request = RegisterNamespaceRequest(
        namespace=name, workflow_execution_retention_period=Duration(seconds=86_400)
    )

    async def register() -> None:
        home = temporary_home()
        temporal = (await open_connection(None, home, home / "store")).temporal
        await temporal.workflow_service.register_namespace(request)

    with ThreadPoolExecutor() as thread:  # this one may be running a loop
        thread.submit(asyncio.run, register()).result()
    return name
