"""Keeps the worker's credentials out of everything that is stored or shown."""

import json
import logging
import os
import re
from weakref import WeakSet

HIDDEN = "[secret]"

_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)


class Secrets:
    """Whatever hands a credential to a server or a process adds it here first."""

    def __init__(self) -> None:
        _in_this_process.add(self)
        self._all: list[str] = []
        self.distinctive: list[str] = []
        """Local servers take keys such as "ollama", which must stay intact in an answer."""

    def add(self, secret: str) -> None:
        token = secret.rpartition(" ")[2]  # of "Bearer <token>"
        for form in (secret, json.dumps(secret)[1:-1], token):
            if len(form) >= 6 and form not in self._all:
                self._all = sorted([*self._all, form], key=len, reverse=True)
        self.distinctive = [
            form
            for form in self._all
            if len(form) >= 16 or (len(form) >= 8 and any(map(str.isdigit, form)))
        ]

    def scrub(self, text: str) -> str:
        """For answers, results and their JSON."""
        return _hide(text, self.distinctive)

    def scrub_error(self, text: str) -> str:
        """Also hides the environment's credentials, which a user's own code may have quoted."""
        named = [v for name, v in os.environ.items() if _NAME.search(name) and len(v) >= 8]
        return _hide(text, sorted([*self._all, *named], key=len, reverse=True))


_in_this_process: WeakSet[Secrets] = WeakSet()


def scrub_logs_of(*libraries: str) -> None:
    """Protocol libraries log their traffic, in which a server may echo a secret."""
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in libraries:
            logging.getLogger(name).addFilter(_scrub_record)


def _scrub_record(record: logging.LogRecord) -> bool:
    text = logging.Formatter().format(record)
    for secrets in list(_in_this_process):
        text = secrets.scrub_error(text)
    record.msg, record.args, record.exc_info, record.exc_text = text, None, None, None
    return True


def _hide(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text
