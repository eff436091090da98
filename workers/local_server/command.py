"""How the local Temporal server is tuned: its command line and its environment."""

import json
import os
from pathlib import Path

from stretto.core.wire.search import SEARCH_ATTRIBUTES

_UNLIMITED = 100_000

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
}


def command(binary: Path, database: str, *, grpc: int, ui: int, http: int) -> list[str]:
    """The arguments that start a persistent server, with every port on loopback."""
    return [
        str(binary),
        "server",
        "start-dev",
        f"--env-file={os.devnull}",  # the user's presets for `temporal` could change any flag
        "--ip=127.0.0.1",
        f"--port={grpc}",
        f"--ui-port={ui}",
        f"--http-port={http}",
        f"--db-filename={database}",
        "--sqlite-pragma=journal_mode=WAL",
        "--sqlite-pragma=synchronous=FULL",  # NORMAL can lose commits in a power cut
        *(f"--search-attribute={name}=Keyword" for name in SEARCH_ATTRIBUTES),
        *(f"--dynamic-config-value={k}={json.dumps(v)}" for k, v in DYNAMIC_CONFIG.items()),
    ]


def environment() -> dict[str, str]:
    """No keys and no TEMPORAL_* settings: only what a version manager's shim needs."""
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    return kept | {"GOGC": "400", "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
