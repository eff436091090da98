import base64
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
from temporalio.client import Client

from stretto.workers.local_server.binary import temporal_binary
from stretto.workers.local_server.confinement import Peers
from stretto.workers.local_server.server import server_status, stop_server

ANN, BOB, NAMELESS = 41001, 41002, 41003
ROOT = "root:x:0:0::/root:/bin/sh\n"
ALONE = f"{ROOT}ann:x:{ANN}:{ANN}::/:/bin/sh\nservice:x:41009:41009::/:/usr/sbin/nologin\n"
SHARED = f"{ALONE}bob:x:{BOB}:{BOB}::/:/bin/sh\n"

# Prints the ports that gave any answer, to gRPC's greeting or to a request for a page.
KNOCK = r"""
import socket, sys
greetings = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
def answers(host, port, greeting):
    try:
        with socket.create_connection((host, port), timeout=20) as connection:
            connection.sendall(greeting)
            return connection.recv(1)
    except OSError:
        return False
hosts = "127.0.0.1", "::ffff:127.0.0.1"
print(*(p for p in sys.argv[1:] if any(answers(h, int(p), g) for h in hosts for g in greetings)))
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        self.accounts, self.namespaces = SHARED, "allowed"

    def run(self, uid, *command, **env):
        (self.folder / "passwd").write_text(self.accounts)
        script = Path(__file__).with_name("machine.py")
        path = f"{temporal_binary().parent}:{os.defpath}"
        return subprocess.run(
            [sys.executable, script, str(uid), self.folder / "passwd", self.namespaces, *command],
            env={"PATH": path, "STRETTO_HOME": str(self.home), **env},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def stretto(self, uid, *arguments, **env):
        return self.run(uid, sys.executable, "-P", "-m", "stretto", *arguments, **env)

    def start(self, uid, *flags, **env):
        done = self.stretto(uid, "server", "start", "--json", *flags, **env)
        assert done.returncode == 0, done.stderr + done.stdout
        return json.loads(done.stdout)

    def answering(self, uid, ports):
        done = self.run(uid, sys.executable, "-I", "-c", KNOCK, *map(str, ports))
        assert done.returncode == 0, done.stderr
        return set(map(int, done.stdout.split()))


@pytest.fixture
def machine():
    trial = ["unshare", "--mount", "setpriv", f"--reuid={ANN}", "unshare", "-Urn", "true"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs root, and a system that allows namespaces")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        yield Machine(Path(folder))
        stop_server(Path(folder, "home"))


def public_ports(status):
    return {int(status[name].rpartition(":")[2]) for name in ("address", "ui")}


def ports_on_this_network(status):
    gate = psutil.Process(status["pid"])
    sockets = [s for process in (gate, *gate.children(True)) for s in process.net_connections()]
    return {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN}


@pytest.mark.slow
@pytest.mark.parametrize("owner", [0, ANN, NAMELESS], ids=["root", "user", "no passwd entry"])
def test_only_the_owner_gets_an_answer_from_any_port(machine, owner):
    status = machine.start(owner)
    assert status["access"] == "owner"
    ports = ports_on_this_network(status)
    assert ports == public_ports(status)

    assert machine.answering(BOB, ports) == set()
    assert machine.answering(owner, ports) == ports

    (machine.folder / "steps.py").write_text(
        "from stretto import step\n\n@step\ndef shout(text: str) -> str:\n    return text.upper()\n"
    )
    done = machine.stretto(owner, "run", "shout", "hello", "--id", "mine")
    assert done.stdout == "HELLO\n", done.stderr
    listing = ["temporal", "workflow", "describe", "-w", "mine", "--address", status["address"]]
    assert "COMPLETED" in machine.run(owner, *listing, HOME="/", USER="ann").stdout


@pytest.mark.slow
def test_an_open_server_lets_others_in_until_it_is_stopped(machine):
    private = machine.start(ANN)
    opened = machine.start(ANN, "--open")
    assert (opened["access"], opened["address"]) == ("open", private["address"])
    assert machine.answering(BOB, public_ports(opened)) == public_ports(opened)
    assert machine.start(ANN) == opened

    stop_server(machine.home)
    assert machine.start(ANN)["access"] == "owner"


@pytest.mark.slow
def test_without_namespaces_a_shared_machine_needs_its_owners_consent(machine):
    machine.namespaces = "forbidden"
    refused = machine.stretto(ANN, "runs")
    assert refused.returncode
    for words in ("forbids new user and network namespaces", "So bob could", "start --open"):
        assert words in refused.stderr
    assert not (machine.home / "server.pid").exists()

    assert machine.start(ANN, STRETTO_ALLOW_OPEN="1")["access"] == "open"
    stop_server(machine.home)
    assert machine.stretto(ANN, "runs").returncode

    assert machine.start(ANN, "--open")["access"] == "open"
    stop_server(machine.home)
    assert machine.stretto(ANN, "runs").returncode == 0
    status = json.loads(machine.stretto(ANN, "server", "status", "--json").stdout)
    assert status["access"] == "open"


@pytest.mark.slow
def test_without_namespaces_a_machine_of_ones_own_needs_none(machine):
    machine.namespaces, machine.accounts = "forbidden", ALONE
    status = machine.start(ANN)
    assert status["access"] == "open"

    # Temporal's own ports are on this network now. No site may change anything through them.
    forged = {"Origin": "http://site.example", "Content-Type": "text/plain"}
    run = json.dumps({"workflowType": {"name": "any"}, "taskQueue": {"name": "any"}})
    for port in ports_on_this_network(status):
        url = f"http://127.0.0.1:{port}/api/v1/namespaces/default/workflows/forged"
        try:
            httpx.post(url, content=run, headers=forged, trust_env=False)
        except httpx.TransportError:
            continue  # it speaks gRPC
    url = f"{status['ui']}/api/v1/namespaces/default/workflows/forged"
    assert httpx.get(url, trust_env=False).status_code == 404


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux")
def test_a_peer_that_has_left_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer = socket.create_connection(listener.getsockname())
        with peer, listener.accept()[0] as connection:
            peers = Peers()
            assert peers.uid(connection) == os.geteuid()
            peer.close()
            assert peers.uid(connection) is None


@pytest.fixture
def browser(home):
    token = {"Cookie": "_csrf=token", "X-CSRF-Token": "token"}
    with httpx.Client(base_url=server_status(home).ui, headers=token, trust_env=False) as client:
        yield client


@pytest.mark.parametrize(
    "host", ["site.example", "127.0.0.1.site.example:80", "localhost.site.example", ""]
)
@pytest.mark.parametrize("path", ["/", "/api/v1/namespaces/default/workflows"])
def test_the_ui_refuses_a_foreign_host(browser, host, path):
    assert browser.get(path).status_code == 200  # an earlier request vouches for no later one
    response = browser.get(path, headers={"Host": host})
    assert response.status_code == 403
    assert "Host" in response.text


@pytest.mark.parametrize("host", ["localhost:9000", "LOCALHOST", "[::1]:9000"])
def test_the_ui_works_through_a_forwarded_port_and_from_a_link(browser, host):
    headers = {"Host": host, "Sec-Fetch-Site": "cross-site"}
    assert "<html" in browser.get("/", headers=headers).text


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://site.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_the_ui_takes_a_change_only_from_its_own_pages(browser, headers, id):
    path = f"/api/v1/namespaces/default/workflows/{id}"
    run = {"workflowType": {"name": "any"}, "taskQueue": {"name": "nobody"}}
    for target in (path, "/codec/decode"):
        assert browser.post(target, json=run, headers=headers).status_code == 403
    assert browser.get(path).status_code == 404

    own = {"Origin": str(browser.base_url), "Sec-Fetch-Site": "same-origin"}
    assert browser.post(path, json=run, headers=own).status_code == 200
    assert browser.post(f"{path}/terminate", json={}, headers=own).status_code == 200


async def test_a_large_payload_passes_both_ports_whole(home, browser, id):
    data = random.Random(1).randbytes(1_400_000)
    payload = {"data": base64.b64encode(data).decode()}
    path = f"/api/v1/namespaces/default/workflows/{id}"
    run = {
        "workflowType": {"name": "any"},
        "taskQueue": {"name": "nobody"},
        "input": {"payloads": [payload]},
    }
    assert browser.post(path, json=run).status_code == 200

    handle = (await Client.connect(server_status(home).address)).get_workflow_handle(id)
    started = (await handle.fetch_history()).events[0].workflow_execution_started_event_attributes
    await handle.terminate()
    assert started.input.payloads[0].data == data
