"""Switches on traces and metrics. While they are off, none of OpenTelemetry is imported."""

import asyncio
import atexit
import logging
import os
import socket
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from temporalio.client import Client
from temporalio.runtime import PrometheusConfig
from temporalio.worker import WorkerConfig

from stretto.core.data.errors import UsageError

Traced = Literal["calls", "steps"]
"""How far a worker's spans reach. Those of steps need a provider that is safe under replay."""

_SDK_SUPPORT = "temporalio.contrib.opentelemetry"
_FLUSHER = "stretto-last-spans"
_FLUSH_SECONDS = 3


@asynccontextmanager
async def with_tracing(temporal: Client, wanted: bool | None) -> AsyncIterator[Client]:
    """This client, or one like it whose runs and workers trace. None asks the environment."""
    if not (_environment_asks() if wanted is None else wanted):
        yield temporal
        return
    try:
        tracing = _tracing(temporal)
    except UsageError as error:
        if wanted:
            raise
        # A platform may set the variables for every process. That is no reason to stop a run.
        logging.getLogger("stretto").warning("no traces are sent: %s", error)
        tracing = None
    try:
        yield tracing or temporal
    finally:
        if tracing:
            await asyncio.to_thread(_flush)


def traced_by(config: WorkerConfig) -> Traced | None:
    """What a worker should trace, by the SDK's interceptors that it or its client has."""
    return _traced_by(config["client"], *config.get("interceptors", ()))


def prometheus(address: str) -> PrometheusConfig:
    """Raises `UsageError` unless this process can listen at `HOST:PORT`."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise UsageError(f'metrics need HOST:PORT, such as 127.0.0.1:9464, not "{address}".')
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host.strip("[]"), int(port)), family=family) as trial:
            ip = trial.getsockname()[0]  # the SDK takes no names
    except (OSError, TypeError) as error:
        raise UsageError(
            f"can't serve metrics at {address}: {error}. Choose a free port of this machine."
        ) from None
    return PrometheusConfig(
        f"[{ip}]:{int(port)}" if ":" in ip else f"{ip}:{int(port)}",
        counters_total_suffix=True,
        unit_suffix=True,
        durations_as_seconds=True,
    )


def _traced_by(temporal: Client, *more: object) -> Traced | None:
    if (sdk := sys.modules.get(_SDK_SUPPORT)) is None:
        return None
    given = [*temporal.config(active_config=True)["interceptors"], *more]
    if any(isinstance(each, sdk.OpenTelemetryInterceptor) for each in given):
        return "steps"
    return "calls" if any(isinstance(each, sdk.TracingInterceptor) for each in given) else None


def _setting(name: str) -> str:
    """An exporter's setting for traces, or else for all signals."""
    names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return os.environ.get(names[0]) or os.environ.get(names[1], "")


def _environment_asks() -> bool:
    return (
        bool(_setting("ENDPOINT"))
        and os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true"
        and "otlp" in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower()
    )


def _tracing(temporal: Client) -> Client:
    if _traced_by(temporal):
        return temporal
    try:
        from opentelemetry import trace
        from temporalio.contrib import opentelemetry as sdk

        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            _install_provider()
    except ImportError as error:
        raise UsageError(
            f'tracing needs {error.name}. Install the extra "stretto[otel]".'
        ) from None
    config = temporal.config()
    if isinstance(trace.get_tracer_provider(), sdk.ReplaySafeTracerProvider):
        config["plugins"] = [*config["plugins"], sdk.OpenTelemetryPlugin()]
    else:  # the application's own, which the SDK's plugin refuses
        interceptor = sdk.TracingInterceptor(always_create_workflow_spans=True)
        config["interceptors"] = [*config["interceptors"], interceptor]
    return Client(**config)


def _flush() -> None:
    """OpenTelemetry ignores a flush's timeout, so a collector that is down is left to a thread."""
    from opentelemetry.trace import get_tracer_provider

    flush = getattr(get_tracer_provider(), "force_flush", None)
    flusher = threading.Thread(target=flush, name=_FLUSHER, daemon=True)
    flusher.start()
    flusher.join(None if _setting("TIMEOUT") else _FLUSH_SECONDS)
    if flusher.is_alive():
        logging.getLogger("stretto").warning(
            "the collector has not taken the last spans after %d s. "
            "Check it, or set OTEL_EXPORTER_OTLP_TIMEOUT to wait longer.",
            _FLUSH_SECONDS,
        )


def _install_provider() -> None:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from temporalio.contrib.opentelemetry import create_tracer_provider

    if _setting("PROTOCOL") == "grpc":
        raise UsageError(
            "Stretto exports over HTTP, not gRPC. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf "
            "and the collector's HTTP port, usually 4318, or set a tracer provider of your own."
        )
    resource = Resource.create({"service.name": "stretto"}).merge(OTELResourceDetector().detect())
    provider = create_tracer_provider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)

    @atexit.register
    def shut_down() -> None:
        """Unless that would wait for the collector that `_flush` gave up on."""
        if all(thread.name != _FLUSHER for thread in threading.enumerate()):
            provider.shutdown()
