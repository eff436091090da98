"""Finds Temporal: the cluster that its standard settings name, or else the local server."""

import asyncio
import functools
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import (
    LogForwardingConfig,
    LoggingConfig,
    Runtime,
    TelemetryConfig,
    TelemetryFilter,
)
from temporalio.service import GrpcCompression

from stretto.activities.runtime.services import Services
from stretto.activities.storage.blobs import Blobs
from stretto.core.data.errors import DefinitionError, ServerError, UsageError
from stretto.core.data.settings import default_home
from stretto.workers.in_order import InOrder
from stretto.workers.local_server.server import ensure_server, server_status
from stretto.workers.plugin import StrettoPlugin
from stretto.workers.storage import open_blobs, with_blobs
from stretto.workers.telemetry import prometheus


@dataclass(frozen=True)
class Connection:
    temporal: Client
    blobs: Blobs
    home: Path
    ui: str | None
    services: Services | None = None
    """Those of the worker in this process."""
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def link(self, id: str) -> str | None:
        """The run's page in the web UI, where its address is known."""
        return (
            self.ui and f"{self.ui}/namespaces/{self.temporal.namespace}/workflows/{quote(id, '')}"
        )


async def open_connection(
    temporal: Client | None, home: Path | None, blobs: str | Path | None, metrics: str | None = None
) -> Connection:
    """Naming a `home` chooses its local server, whatever the environment says."""
    ui, named_home = None, home is not None
    home = home or default_home()
    if temporal and metrics:
        raise UsageError("this Temporal client has its own runtime. Set up metrics on that.")
    if temporal is None:
        runtime = quiet_runtime(metrics)
        options: dict[str, Any] = (
            {} if named_home else {**ClientConfig.load_client_connect_config()}
        )
        if address := options.get("target_host"):
            local = server_status(home)
            if local and address.replace("localhost", "127.0.0.1") == local.address:
                ui = local.ui
            elif not (blobs or os.environ.get("STRETTO_BLOBS")):
                raise DefinitionError(
                    f"Temporal's settings name the cluster at {address}, whose workers need one "
                    "blob store. Set STRETTO_BLOBS to a shared folder or a bucket's URL."
                )
        else:
            local = await asyncio.to_thread(ensure_server, home)
            options, ui = {"target_host": local.address, "namespace": local.namespace}, local.ui
        if ui:  # on loopback, the SDK's gzip only costs both ends CPU time
            options["grpc_compression"] = GrpcCompression.NONE
        temporal = await _connect({**options, "runtime": runtime})
    config = temporal.config()
    # The application's plugin would register everything a second time on this process's worker.
    theirs = [plugin for plugin in config["plugins"] if isinstance(plugin, StrettoPlugin)]
    config["plugins"] = [plugin for plugin in config["plugins"] if plugin not in theirs]
    store = theirs[0].services.blobs if theirs and not blobs else open_blobs(blobs, home)
    config["data_converter"] = with_blobs(config["data_converter"], store)
    config["service_client"] = InOrder(config["service_client"])
    return Connection(Client(**config), store, home, ui)


async def _connect(options: dict[str, Any]) -> Client:
    try:
        return await Client.connect(**options)
    except RuntimeError as error:
        raise ServerError(
            f"can't reach Temporal at {options['target_host']}: {error}. Check that it is up, "
            "or unset TEMPORAL_ADDRESS to use the local server."
        ) from None


@functools.cache
def quiet_runtime(metrics: str | None = None) -> Runtime:
    """The SDK's core would log to stdout, which is for a run's output."""
    logs = LoggingConfig(
        TelemetryFilter(core_level="ERROR", other_level="ERROR"),
        forwarding=LogForwardingConfig(logging.getLogger("temporalio.core")),
    )
    telemetry = TelemetryConfig(logging=logs, metrics=prometheus(metrics) if metrics else None)
    return Runtime(telemetry=telemetry, worker_heartbeat_interval=None)
