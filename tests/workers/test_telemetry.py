"""Traces as a collector gets them, and metrics as Prometheus does.

OpenTelemetry's provider is set once per process, so what traces runs in a process of its own.
"""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from stretto import UsageError, connect
from stretto.testing import Fail, Say, Stall, Use
from stretto.workers.local_server.server import server_status

STEPS = """
from stretto import Agent, pipeline, race

def weather(city: str) -> str:
    if city == "Atlantis":
        raise ValueError(f"no private city {city}")
    return "private rain"

helper = Agent("helper", model="anthropic:claude-sonnet-4-5", instructions="private rules")
boss = Agent("boss", model="openai:gpt-5-mini", tools=[weather, helper], temperature=0.5)
trip = pipeline("trip").step(boss)
quick = race("quick", ["openai:slow", "openai:fast"])
"""
RUN = """
import asyncio, sys
from stretto import connect
async def main(**options):
    async with connect(project=".", **options) as client:
        await client.run("helper", "private question")
"""
ERROR = 2


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


@pytest.fixture
def collector():
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    def resources():
        return [r for b in bodies for r in ExportTraceServiceRequest.FromString(b).resource_spans]

    def spans():
        return [span for r in resources() for scope in r.scope_spans for span in scope.spans]

    def lines():
        """Each span under its ancestors' names."""
        by_id = {span.span_id: span for span in spans()}

        def line(span):
            parent = span.parent_span_id
            return f"{line(by_id[parent])} > {span.name}" if parent else span.name

        return sorted(map(line, spans()))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        yield SimpleNamespace(env=env, bodies=bodies, resources=resources, spans=spans, lines=lines)
        server.shutdown()


@pytest.fixture
def project(tmp_path, models):
    (tmp_path / "steps.py").write_text(STEPS)
    (tmp_path / "stretto.toml").write_text("retry_delay = 0")
    models.on("claude-sonnet-4-5", Say("private answer", usage=(100, 20)))


@pytest.fixture
def python(project, tmp_path, home, models, collector):
    def run(code, **env):
        done = subprocess.run(
            [sys.executable, "-c", RUN + code],
            cwd=tmp_path,
            env={**os.environ, **models.env, "STRETTO_HOME": str(home), **collector.env, **env},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_a_run_is_one_trace_with_figures_and_no_content(project, cli, models, collector, id):
    tools = [Use("weather", {"city": "Atlantis"}), Use("helper", {"input": "private task"})]
    models.on("gpt-5-mini", Fail(503), tools, "private plan")
    done = cli("run", "trip", "private question", "--id", id, env=collector.env)
    assert done.returncode == 0, done.stderr

    boss = "invoke_workflow trip > invoke_agent boss"
    assert collector.lines() == [
        "invoke_workflow trip",
        boss,
        *[f"{boss} > chat gpt-5-mini"] * 3,
        f"{boss} > execute_tool weather",
        f"{boss} > invoke_agent helper",
        f"{boss} > invoke_agent helper > chat claude-sonnet-4-5",
    ]
    spans = collector.spans()
    assert len({span.trace_id for span in spans}) == 1
    assert attributes(next(s for s in spans if s.name == "chat claude-sonnet-4-5")) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": "claude-sonnet-4-5",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "stretto.cost_usd": pytest.approx(0.0006),
        "stretto.run.id": id,
        "stretto.path": "trip/boss/helper",
        "stretto.attempt": 1,
    }
    failed = {s.name: attributes(s)["error.type"] for s in spans if s.status.code == ERROR}
    assert failed == {"chat gpt-5-mini": "overloaded", "execute_tool weather": "error"}
    assert attributes(collector.resources()[0].resource)["service.name"] == "stretto"
    sent = b"".join(collector.bodies)
    assert b"private" not in sent
    assert models.env["OPENAI_API_KEY"].encode() not in sent


def test_replay_repeats_no_span_and_a_loser_is_no_error(python, models, collector):
    async def after_the_other(request):
        await models.wait_for(lambda: models.calls("slow"))
        return "Done"

    models.on("slow", Stall("Well")).on("fast", after_the_other)
    done = python("""
from stretto.workers.worker import make_worker
async def standing():
    async with connect(project=".") as client:
        async with make_worker(client.temporal, client.plugin, "traced", max_cached_workflows=0):
            await client.temporal.execute_workflow("quick", "Go", id="traced", task_queue="traced")
asyncio.run(standing())
""")
    assert not done.stderr
    assert collector.lines() == [
        "invoke_workflow quick",
        "invoke_workflow quick > invoke_agent openai:fast",
        "invoke_workflow quick > invoke_agent openai:fast > chat fast",
        "invoke_workflow quick > invoke_agent openai:slow",
        "invoke_workflow quick > invoke_agent openai:slow > chat slow",
    ]
    spans = collector.spans()
    assert not any(span.status.code == ERROR for span in spans)
    assert attributes(next(s for s in spans if s.name == "chat slow"))["stretto.cancelled"]


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["TracerProvider", "create_tracer_provider"])
def test_a_run_joins_the_trace_of_the_applications_own_provider(python, collector, provider):
    python(f"""
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
from temporalio.contrib.opentelemetry import create_tracer_provider
provider = {provider}()
provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
with trace.get_tracer("app").start_as_current_span("request"):
    asyncio.run(main(tracing=True))
""")
    (chat,) = [line for line in collector.lines() if line.endswith("chat claude-sonnet-4-5")]
    assert chat.startswith("request > ")


@pytest.mark.slow
def test_the_applications_own_worker_traces_with_the_sdks_plugin(python, collector, home):
    server = server_status(home)
    python(f"""
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import export
from temporalio.client import Client
from temporalio.contrib.opentelemetry import OpenTelemetryPlugin, create_tracer_provider
from temporalio.worker import Worker
from stretto import StrettoPlugin, load_project
provider = create_tracer_provider()
provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
async def own():
    plugins = [StrettoPlugin(load_project().steps), OpenTelemetryPlugin()]
    client = await Client.connect("{server.address}", plugins=plugins)
    async with Worker(client, task_queue="own"):
        order = dict(step="helper", input="Hello")
        await client.execute_workflow("stretto.run", order, id="own", task_queue="own")
asyncio.run(own())
""")
    assert collector.lines()[-1] == "invoke_agent helper > chat claude-sonnet-4-5"


@pytest.mark.slow
def test_a_collector_that_never_answers_is_given_up_on(python):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        done = python("asyncio.run(main())", OTEL_EXPORTER_OTLP_ENDPOINT=address)
    (only,) = done.stderr.splitlines()  # the exporter's own timeout would add to it
    assert "has not taken the last spans" in only


def test_nothing_is_imported_or_sent_while_tracing_is_off(python, collector):
    check = "assert not [name for name in sys.modules if 'opentelemetry' in name]"
    python(f"asyncio.run(main(tracing=False)); {check}")
    assert not collector.bodies


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "env", "warning"),
    [
        ("", {"OTEL_SDK_DISABLED": "true"}, ""),
        ("", {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf"),
        ("sys.modules['opentelemetry.sdk'] = None\n", {}, "stretto[otel]"),
    ],
)
def test_variables_that_cannot_be_followed_stop_no_run(python, collector, code, env, warning):
    said = python(f"{code}asyncio.run(main())", **env).stderr
    assert warning in said if warning else not said
    assert not collector.bodies


async def test_a_worker_serves_metrics(project, spawn, client, eventually, id):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    spawn("worker", "--task-queue", id, "--metrics", f"localhost:{port}")
    await asyncio.wait_for(client.temporal.execute_workflow("helper", id=id, task_queue=id), 60)
    async with httpx.AsyncClient(trust_env=False) as http:

        async def completed():
            page = (await http.get(f"http://127.0.0.1:{port}/metrics")).text
            return "temporal_workflow_completed_total{" in page and page

        page = await eventually(completed)
    assert "temporal_activity_execution_latency_seconds_count{" in page
    assert "temporal_activity_schedule_to_start_latency_seconds_count{" in page
    assert "temporal_worker_task_slots_used{" in page
    (line,) = [n for n in page.splitlines() if n.startswith("temporal_workflow_completed_total")]
    assert 'workflow_type="helper"' in line
    assert line.endswith(" 1")


async def test_a_bad_or_taken_metrics_address_is_refused(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        for address, cause in [("9464", "HOST:PORT"), ("127.0.0.1:x", "HOST:PORT"), (busy, "free")]:
            with pytest.raises(UsageError, match=cause):
                async with connect(home=home, metrics=address):
                    pass
