"""Which HTTP requests the gate passes on. Any site that the owner visits can send some."""

import re
import socket

_LARGEST_HEAD = 64 * 1024
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # any port, for `ssh -L`


class Refused(Exception):
    """A request that goes no further."""

    def response(self) -> bytes:
        text = f"Stretto's local server refused this request: {self}.\n".encode()
        head = "HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nConnection: close\r\n"
        return f"{head}Content-Length: {len(text)}\r\n\r\n".encode() + text


def checked_request(connection: socket.socket) -> bytes:
    """The first request as far as it has arrived, made the connection's last one."""
    received = b""
    while b"\r\n\r\n" not in received:
        if len(received) > _LARGEST_HEAD:
            raise Refused("its headers are too long")
        if not (more := connection.recv(_LARGEST_HEAD)):
            raise ConnectionAbortedError
        received += more
    head, _, body = received.partition(b"\r\n\r\n")
    first, *lines = head.split(b"\r\n")
    fields = (line.decode("latin-1").lower().partition(":") for line in lines)
    _check(first.partition(b" ")[0], {name: value.strip() for name, _, value in fields})
    kept = (line for line in lines if not line.lower().startswith(b"connection:"))
    return b"\r\n".join([first, *kept, b"Connection: close", b"", body])


def _check(method: bytes, headers: dict[str, str]) -> None:
    host = headers.get("host", "")
    if not _OWN_HOST.fullmatch(host):  # a site can point its own name at 127.0.0.1
        raise Refused("its Host is neither 127.0.0.1 nor localhost")
    foreign = headers.get("origin", f"http://{host}") != f"http://{host}"
    linked = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if foreign or (linked and method not in (b"GET", b"HEAD")):
        raise Refused("it comes from another site")
