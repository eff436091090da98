"""Decides whom a server that is about to start will let in."""

import os
import pwd
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from stretto.core.data.errors import ServerError
from stretto.workers.local_server import confinement

Access = Literal["owner", "open"]

CONSENT = "server.open"
"""This file in a home says that its owner accepts an open server where no other kind can run."""

_PEOPLE = range(500 if sys.platform == "darwin" else 1000, 2**31)
_NOBODY = 65534


def tightest_access(home: Path) -> Access:
    """`owner` where the system allows it. Raises if `open` would let in somebody unasked."""
    # A process of its own tries it, as there is no way back from half a namespace.
    trial = subprocess.run(
        [sys.executable, "-I", "-S", confinement.__file__], capture_output=True, text=True
    )
    if trial.returncode == 0:
        return "owner"
    allowed = (home / CONSENT).exists() or os.environ.get("STRETTO_ALLOW_OPEN") == "1"
    if allowed or not (others := _other_people()):
        return "open"
    raise ServerError(
        f"this system can't keep other accounts out of the local Temporal server: "
        f"{trial.stderr.strip()}. So {', '.join(others[:3])}{' and others' * (len(others) > 3)} "
        "could read every prompt, answer approvals and run steps on your keys.\n"
        "  To accept that: stretto server start --open (in tests and CI: STRETTO_ALLOW_OPEN=1). "
        "Or allow user namespaces, or set TEMPORAL_ADDRESS to a cluster."
    )


def _other_people() -> list[str]:
    accounts = pwd.getpwall()
    # A directory service often lists nobody, but its people have folders.
    for folder in (*Path("/home").glob("*"), *Path("/Users").glob("*")):
        with suppress(KeyError, OSError):
            accounts.append(pwd.getpwuid(folder.stat().st_uid))
    return sorted(
        {
            account.pw_name
            for account in accounts
            if account.pw_uid in _PEOPLE
            and account.pw_uid not in (os.geteuid(), _NOBODY)
            and not account.pw_shell.endswith(("/nologin", "/false"))
        }
    )
