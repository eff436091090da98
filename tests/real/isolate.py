"""Runs a command with an empty HOME, no keys, and no network but loopback.

Third-party agents contact their makers by default. Where the system can't make a network
namespace, the command still runs, and the tests that would start such an agent skip.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from stretto.workers.local_server.binary import cache_folder

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
UNSHARE = [
    "unshare",
    *(["--user", "--map-root-user"] if os.geteuid() else []),
    *["--net", "--pid", "--fork", "--kill-child", "--mount-proc"],
]


def environment(home):
    manifest = cache_folder() / "real" / "components.json"
    found = json.loads(manifest.read_bytes()) if manifest.exists() else {}
    programs = [found.get(name, {}).get("path") for name in ("temporal", "node")]
    folders = [str(Path(program).parent) for program in programs if program]
    return {
        **{name: os.environ[name] for name in ("CI", "LANG", "TERM") if name in os.environ},
        "HOME": home,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *folders, os.environ["PATH"]]),
        "STRETTO_COMPONENTS": str(manifest),
    }


def refusal():
    """Why this system can't make the namespace, if it can't."""
    try:
        done = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    except FileNotFoundError:
        return "it has no unshare command"
    return (done.stderr.strip() or "unshare failed") if done.returncode else None


def outside(command):
    if reason := refusal():
        print(f"Can't cut off the network, so agent tests will skip: {reason}", file=sys.stderr)
    else:
        command = [*UNSHARE, sys.executable, "-P", __file__, "--inside", *command]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        return subprocess.call(command, env=environment(home))


def inside(command):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.environ["STRETTO_OFFLINE"] = "1"
    # Process 1 must reap orphans, or a test that looks for leftover processes finds zombies.
    os.execvp("bash", ["bash", "-c", '"$@"; exit $?', "bash", *command])


if __name__ == "__main__":
    arguments = sys.argv[1:]
    sys.exit(inside(arguments[1:]) if arguments[0] == "--inside" else outside(arguments))
