"""How a worker starts other programs: what they may see, and that they never outlive it."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import SecretStr

from stretto.core.data.errors import StepError
from stretto.core.data.secrets import Secrets

_BASE = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LC_*"),
    *("XDG_*_HOME", "XDG_RUNTIME_DIR", "__CF_USER_TEXT_ENCODING"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
)
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-((?:[^{}]|\{[^{}]*+\})*+))?\}")


def find_program(name: str, folder: Path, env: Mapping[str, str]) -> str | None:
    """Its absolute path. A name with a slash is taken from `folder`, and any other from PATH."""
    wanted = folder / os.path.expanduser(name) if "/" in name else name
    found = shutil.which(wanted, path=env.get("PATH"))
    return found and os.path.abspath(found)


def guarded(command: Sequence[str], scratch: Path | None = None) -> list[str]:
    """A command line that runs `command`, with its streams and exit status, as a direct child.

    The command and its descendants end when it exits, when the child gets SIGTERM, and when this
    process dies. In the last case the folder `scratch` is removed too. Don't SIGKILL the child:
    it does that to the rest itself, a second after SIGTERM.
    """
    guard = str(Path(__file__).with_name("guard.py"))
    return [sys.executable, "-IS", guard, str(os.getpid()), str(scratch or ""), *command]


def child_env(
    env: Mapping[str, SecretStr],
    pass_env: Iterable[str],
    secrets: Secrets,
    place: str = "stretto.toml",
) -> dict[str, str]:
    """A child's whole environment: the basics, the worker's variables in `pass_env`, and `env`.

    `pass_env` takes patterns such as `AWS_*`. Credentials among it all are added to `secrets`.
    """
    wanted = (*_BASE, *pass_env)
    made = {
        name: value
        for name, value in os.environ.items()
        if any(fnmatchcase(name, pattern) for pattern in wanted)
    }
    for name, value in env.items():
        made[name] = expanded(value.get_secret_value(), secrets, f"{place}: env.{name}")
    for name, text in made.items():
        secrets.note(name, text)
    return made


def expanded(text: str, secrets: Secrets, place: str) -> str:
    """`text` with the worker's variables in `${VAR}` and `${VAR:-default}`. `$${` gives `${`."""

    def value_of(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if name not in os.environ and default is None:
            raise StepError(f"{place} uses ${{{name}}}. Set {name} for the worker.", "config")
        value = os.environ[name] if name in os.environ else expanded(default, secrets, place)
        secrets.note(name, value)
        return value

    return _VARIABLE.sub(value_of, text)
