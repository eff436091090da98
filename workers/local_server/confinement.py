"""What the system offers to keep other accounts out: a private network, and a peer's identity.

Run as a script, this says why the system can't do so, if it can't.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys

_CLONE_NEWUSER, _CLONE_NEWNET = 0x1000_0000, 0x4000_0000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1


class Peers:
    """Tells whose process is at the other end of a loopback connection. See sock_diag(7).

    It goes on seeing the network and the accounts of the moment when it was made.
    """

    def __init__(self) -> None:
        self._kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)

    def uid(self, connection: socket.socket) -> int | None:
        """None if the peer has closed its socket, which the kernel then reports as root's."""
        theirs, ours = connection.getpeername(), connection.getsockname()
        ports = struct.pack("!HH", theirs[1], ours[1])
        hosts = struct.pack("16s16s", socket.inet_aton(theirs[0]), socket.inet_aton(ours[0]))
        query = struct.pack(
            "BB2xi36sIii", socket.AF_INET, socket.IPPROTO_TCP, -1, ports + hosts, 0, -1, -1
        )
        header = struct.pack("IHH8x", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
        self._kernel.send(header + query)
        reply = self._kernel.recv(4096).ljust(88, b"\0")
        kind, found, uid, inode = struct.unpack_from("4xH14x4s56xII", reply)
        # With no such connection, the kernel describes whatever listens on the peer's port.
        return uid if kind == _SOCK_DIAG_BY_FAMILY and found == ports and inode else None


def enter_private_network() -> None:
    """Leaves this process and its later children with a loopback interface that nobody else has.

    Sockets that are already open stay where they were. There must be no other thread yet.
    """
    uid, gid = os.geteuid(), os.getegid()
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    if unshare(_CLONE_NEWNET):  # only root may do that without a user namespace
        if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            raise OSError(os.strerror(ctypes.get_errno()))
        same_ids = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in same_ids.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _obstacle() -> str | None:
    if sys.platform != "linux":
        return "only Linux has network namespaces"
    try:
        enter_private_network()
    except OSError:
        return "it forbids new user and network namespaces"
    try:
        listener = socket.create_server(("127.0.0.1", 0))
        with socket.create_connection(listener.getsockname()):
            if Peers().uid(listener.accept()[0]) == os.geteuid():
                return None
    except OSError:
        pass
    return "its kernel doesn't say whose a socket is"


if __name__ == "__main__":
    sys.exit(_obstacle())
