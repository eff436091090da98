"""How the local server is started and tuned: its command lines and their environments."""

import json
import os
import sys
from pathlib import Path

from stretto.core.wire.search import SEARCH_ATTRIBUTES
from stretto.workers.local_server.access import Access

_UNLIMITED = 100_000
CODEC_SOCKET = "codec.socket"

DYNAMIC_CONFIG: dict[str, object] = {
    # At the stock 20 polls a second, each hop of a workflow waits up to 50 ms.
    "history.transferProcessorMaxPollRPS": 1000,
    "history.timerProcessorMaxPollRPS": 1000,
    "system.enableActivityEagerExecution": True,
    "system.enableEagerWorkflowStart": True,
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
    # Results that arrive during a workflow task are buffered. Past these, the task is failed.
    "history.maximumBufferedEventsBatch": 5000,
    "history.maximumBufferedEventsSizeInBytes": 16 * 2**20,
    # A resume starts a new run under the same id, often within the stock second.
    "history.workflowIdReuseMinimalInterval": "0s",
    # Otherwise a run that has just ended lingers for up to a minute after it is deleted.
    "history.transferProcessorEnsureCloseBeforeDelete": False,
    # The stock server reads its search attributes from the database for each request.
    "system.forceSearchAttributesCacheRefreshOnRead": False,
    # Rate limits protect a cluster's tenants from each other. Here there is one.
    "frontend.rps": _UNLIMITED,
    "frontend.namespaceRPS": _UNLIMITED,
    "frontend.namespaceRPS.visibility": _UNLIMITED,
    "frontend.namespaceCount": _UNLIMITED,
    "frontend.persistenceMaxQPS": _UNLIMITED,
    "history.rps": _UNLIMITED,
    "history.persistenceMaxQPS": _UNLIMITED,
    "matching.rps": _UNLIMITED,
    "matching.persistenceMaxQPS": _UNLIMITED,
    "frontend.enableServerVersionCheck": False,
    # Temporal's second HTTP API can't be turned off, and would take any site's POST. So it answers
    # only to a name that doesn't exist. The UI's port has the same API.
    "frontend.httpAllowedHosts": ["closed.invalid"],
}


def command(binary: Path, database: str, access: Access, ports: list[int], lock: int) -> list[str]:
    """The arguments that start the gate, and a persistent Temporal server behind it.

    `ports` are for gRPC and the UI: the gate's two, then Temporal's. Both hold the file `lock`.
    """
    grpc, ui, inner_grpc, inner_ui = ports
    temporal = [
        str(binary),
        "server",
        "start-dev",
        f"--env-file={os.devnull}",  # the user's presets for `temporal` could change any flag
        "--ip=127.0.0.1",
        f"--port={inner_grpc}",
        f"--ui-port={inner_ui}",
        "--ui-codec-endpoint=/codec",
        f"--db-filename={database}",
        "--sqlite-pragma=journal_mode=WAL",
        "--sqlite-pragma=synchronous=FULL",  # NORMAL can lose commits in a power cut
        *(f"--search-attribute={name}=Keyword" for name in SEARCH_ATTRIBUTES),
        *(f"--dynamic-config-value={k}={json.dumps(v)}" for k, v in DYNAMIC_CONFIG.items()),
    ]
    module = [sys.executable, "-P", "-m"]
    gate = {
        "access": access,
        "grpc": (grpc, inner_grpc),
        "ui": (ui, inner_ui),
        "lock": lock,
        "temporal": temporal,
        "environment": _temporal_environment(),
        "codec": [*module, "stretto.workers.codec_endpoint"],
        "codec_socket": CODEC_SOCKET,  # relative to the home, as a socket's path must be short
    }
    return [*module, "stretto.workers.local_server.gate", json.dumps(gate)]


def environment() -> dict[str, str]:
    """The gate's: no model's key, only what Python needs and what opens the blob store."""
    wanted = ("PATH", "HOME", "TMPDIR", "PYTHONHOME", "LD_LIBRARY_PATH", "STRETTO_", "AWS_")
    kept = {name: value for name, value in os.environ.items() if name.startswith(wanted)}
    if "://" not in (blobs := kept.get("STRETTO_BLOBS", "://")) and blobs:
        kept["STRETTO_BLOBS"] = os.path.abspath(os.path.expanduser(blobs))
    # The gate runs in the home, and must find this same Stretto from there.
    found = (os.path.abspath(each) for each in sys.path if os.path.isdir(Path(each, "stretto")))
    return kept | {"PYTHONPATH": os.pathsep.join(found)}


def _temporal_environment() -> dict[str, str]:
    # No keys and no TEMPORAL_* settings: only what a version manager's shim needs. Without a
    # passwd entry, Temporal wants both HOME and USER.
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    stand_ins = {"HOME": "/", "USER": "stretto"}
    return stand_ins | kept | {"GOGC": "400", "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
