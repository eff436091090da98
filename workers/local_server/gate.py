"""The process that holds the local server's ports, runs Temporal behind them, and relays.

For `owner` access, Temporal is in a network of its own, so this is the only way to reach any of
its ports. The gate and Temporal end together, whichever is killed.
"""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Thread

from stretto.workers.local_server.browsers import Refused, checked_request
from stretto.workers.local_server.confinement import Peers, enter_private_network

_HOST = "127.0.0.1"


def main(
    *,
    access: str,
    grpc: tuple[int, int],
    ui: tuple[int, int],
    lock: int,
    temporal: list[str],
    environment: dict[str, str],
    codec: list[str],
    codec_socket: str,
) -> None:
    """Serves until Temporal ends. Each pair of ports is the public one, then Temporal's."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # Temporal gets it too, and finishes first
    _when_told("trap '' TERM; read _; kill -KILL 0")  # nobody tells it, so it acts when we are gone
    wake_codec = _codec_on_demand(codec, codec_socket)
    listeners = [socket.create_server((_HOST, port), backlog=1024) for port, _ in (grpc, ui)]
    # Each has its own, since a netlink socket's replies go to whichever thread reads first.
    peers = [Peers() if access == "owner" else None for _ in listeners]
    if access == "owner":
        enter_private_network()
    server = subprocess.Popen(temporal, env=environment, pass_fds=[lock])
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def serve_grpc(client: socket.socket) -> None:
        _relay(client, (_HOST, grpc[1]))

    def serve_ui(client: socket.socket) -> None:
        request = checked_request(client)
        if request.startswith(b"POST /codec/"):
            wake_codec()
            _relay(client, codec_socket, request.replace(b"/codec", b"", 1))
        else:
            _relay(client, (_HOST, ui[1]), request)

    for arguments in zip(listeners, peers, (serve_grpc, serve_ui), strict=True):
        Thread(target=_accept, args=arguments, daemon=True).start()
    os._exit(server.wait())


def _when_told(script: str, *arguments: str, fds: tuple[int, ...] = ()) -> int:
    """Starts a shell, which stays in the host's network, and returns the pipe that it reads."""
    theirs, ours = os.pipe()
    subprocess.Popen(["/bin/sh", "-c", script, "sh", *arguments], stdin=theirs, pass_fds=fds)
    os.close(theirs)
    return ours


def _codec_on_demand(command: list[str], path: str) -> Callable[[], None]:
    # It is large, slow to start and seldom needed. It may need the network, for a bucket.
    with suppress(FileNotFoundError):
        os.unlink(path)
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        fd = listener.fileno()
        script = 'read _ && exec "$@" </dev/null'
        pipe = _when_told(script, *command, str(fd), os.getcwd(), fds=(fd,))

    def wake() -> None:
        with suppress(BrokenPipeError):  # it is awake
            os.write(pipe, b"\n")

    return wake


def _accept(
    listener: socket.socket, peers: Peers | None, serve: Callable[[socket.socket], None]
) -> None:
    def serve_and_close(client: socket.socket) -> None:
        with client, suppress(OSError):
            try:
                serve(client)
            except Refused as refusal:
                client.sendall(refusal.response())

    while True:
        try:
            client = listener.accept()[0]
            if peers is None or peers.uid(client) == os.geteuid():
                Thread(target=serve_and_close, args=(client,), daemon=True).start()
            else:
                client.close()
        except OSError, RuntimeError:  # the peer has left, or files or threads have run out
            time.sleep(0.001)


def _relay(client: socket.socket, address: str | tuple[str, int], start: bytes = b"") -> None:
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as server:
        server.connect(address)
        for end in (client, server):
            if end.family == socket.AF_INET:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.sendall(start)
        requests = Thread(target=_copy, args=(client, server, socket.SHUT_WR), daemon=True)
        requests.start()
        _copy(server, client, socket.SHUT_RDWR)
        requests.join()


def _copy(source: socket.socket, target: socket.socket, then: int) -> None:
    buffer = memoryview(bytearray(128 * 1024))
    with suppress(OSError):
        while size := source.recv_into(buffer):
            target.sendall(buffer[:size])
    with suppress(OSError):
        target.shutdown(then)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
