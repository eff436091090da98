"""`machine.py UID PASSWD NAMESPACES COMMAND...` runs a command on a pretended machine. Needs root.

It runs as UID, with the file PASSWD as its accounts, and NAMESPACES `allowed` or `forbidden`. All
that is done in a mount namespace of its own, so the real machine is untouched.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLONE_NEWNS = 0x20000
FORBID = 'for kind in user net; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done; exec "$@"'


def mount(*arguments, **options):
    subprocess.run(["mount", "--no-mtab", *map(str, arguments)], check=True, **options)


def make_readable(folders):
    """Python, Temporal and the checkout may be under a folder that only root can enter."""
    closed = {
        folder: parent
        for folder in folders
        for parent in folder.parents
        if not parent.stat().st_mode & 0o001
    }
    opened = {folder: os.open(folder, os.O_RDONLY) for folder in closed}
    for parent in set(closed.values()):
        mount("-t", "tmpfs", "-o", "mode=755", "none", parent)
    for folder, fd in sorted(opened.items()):
        folder.mkdir(parents=True, exist_ok=True)
        mount("--no-canonicalize", "--bind", f"/proc/self/fd/{fd}", folder, pass_fds=[fd])


if __name__ == "__main__":
    uid, passwd, namespaces, *command = sys.argv[1:]
    if ctypes.CDLL(None).unshare(CLONE_NEWNS):
        sys.exit("no mount namespace")
    mount("--make-rprivate", "/")
    os.umask(0o022)
    checkout = Path(__file__).resolve().parents[3]
    temporal = Path(shutil.which("temporal")).parents[1]
    make_readable({Path(sys.base_prefix), Path(sys.prefix), checkout, temporal})
    mount("--bind", passwd, "/etc/passwd")
    os.setgroups([])
    os.setgid(int(uid))
    os.setuid(int(uid))
    if namespaces == "forbidden":
        inside = ["unshare", "--user", "--map-current-user", "--keep-caps"]
        command = [*inside, "sh", "-c", FORBID, "sh", *command]
    os.execvp(command[0], command)
