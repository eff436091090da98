"""The codec endpoint shows large and sealed payloads, and only to those who may read the run."""

import base64
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from google.protobuf.json_format import MessageToDict

from stretto import Agent, connect
from stretto.workers.local_server.binary import temporal_binary
from stretto.workers.local_server.server import server_status

pytestmark = pytest.mark.slow
KEY = base64.b64encode(os.urandom(32)).decode()
UI = "https://ui.example"
PROXIED = {"X-Forwarded-For": "somebody"}


@pytest.fixture
async def sealed(home, models, monkeypatch, id):
    """The request with which the UI would ask for a large call's answer."""
    monkeypatch.setenv("STRETTO_ENCRYPTION_KEY", KEY)
    models.on("a", "rhubarb " * 2500)
    async with connect(home=home, settings=models.settings) as client:
        await client.run(Agent("a", model="openai:a").map(), ["ginger " * 900], id=id)
        events = (await client.temporal.get_workflow_handle(id).fetch_history()).events
    results = [event.activity_task_completed_event_attributes.result for event in events]
    return MessageToDict(next(result for result in results if result.payloads))


@pytest.fixture
def endpoint(spawn):
    def start(**env):
        return (
            spawn("codec", "--port", 0, "--origin", f"{UI}/", env=env).stderr.readline().split()[-1]
        )

    return start


def post(url, body, **headers):
    return httpx.post(url, json=body, headers=headers, trust_env=False, timeout=60)


def shown(response):
    return base64.b64decode(response.raise_for_status().json()["payloads"][0]["data"]).decode()


def test_the_temporal_command_shows_a_large_sealed_call(sealed, endpoint, home, id):
    where = ["--address", server_status(home).address, "--codec-endpoint", endpoint()]
    command = [temporal_binary(), "workflow", "show", "-w", id, "--detailed", *where]
    printed = subprocess.check_output(command, text=True)
    assert "ginger " * 900 in printed and "rhubarb " * 2499 in printed


def test_only_the_named_site_and_this_account_get_content(sealed, endpoint):
    url = endpoint()
    allowed = post(f"{url}/decode", sealed, Origin=UI)
    assert "rhubarb " * 2499 in shown(allowed)
    assert allowed.headers["Access-Control-Allow-Origin"] == UI
    for headers in (
        {"Origin": "https://other.example"},
        {"Host": "other.example"},
        {"X-Namespace": "another"},
        PROXIED,
        PROXIED | {"Authorization": "Bearer any"},  # which this server would take
    ):
        assert post(f"{url}/decode", sealed, **headers).status_code == 403
    assert post(f"{url}/decode", ["no", "payloads"]).status_code == 400

    plain = {"payloads": [{"metadata": {"encoding": "anNvbi9wbGFpbg=="}, "data": "ImhpIg=="}]}
    encoded = post(f"{url}/encode", plain).json()
    assert "ImhpIg" not in json.dumps(encoded) and post(f"{url}/decode", encoded).json() == plain


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")
def test_another_account_gets_nothing(sealed, endpoint):
    body, port = json.dumps(sealed), endpoint().rpartition(":")[2]
    request = (
        f"POST /decode HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    asking = ["bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/{port}; cat >&3; head -n 1 <&3"]
    for user, status in [(0, "200"), (65534, "403")]:
        assert status in subprocess.check_output(
            asking, input=request, text=True, user=user, cwd="/"
        )


def test_a_token_counts_if_the_cluster_lets_it_read(sealed, endpoint, home):
    class Cluster(grpc.GenericRpcHandler):
        def service(self, call):
            def answer(_, context):
                token = dict(call.invocation_metadata).get("authorization")
                if token not in ("Bearer reader", "Bearer ours"):
                    context.abort(grpc.StatusCode.PERMISSION_DENIED, "no")
                return b""

            return grpc.unary_unary_rpc_method_handler(answer)

    cluster = grpc.server(ThreadPoolExecutor(2), handlers=[Cluster()])
    address = f"127.0.0.1:{cluster.add_insecure_port('127.0.0.1:0')}"
    cluster.start()
    try:
        ours = {"TEMPORAL_API_KEY": "ours", "TEMPORAL_TLS": "false"}
        url = (
            endpoint(TEMPORAL_ADDRESS=address, STRETTO_BLOBS=str(home / "store"), **ours)
            + "/decode"
        )
        assert "rhubarb" in shown(post(url, sealed, Authorization="Bearer reader", **PROXIED))
        assert post(url, sealed, Authorization="Bearer other", **PROXIED).status_code == 403
        assert post(url, sealed, **PROXIED).status_code == 403
    finally:
        cluster.stop(0)


def test_without_the_key_the_endpoint_says_so_in_place_of_the_content(sealed, endpoint):
    said = shown(post(f"{endpoint(STRETTO_ENCRYPTION_KEY='')}/decode", sealed))
    assert "STRETTO_ENCRYPTION_KEY" in said and "rhubarb" not in said
