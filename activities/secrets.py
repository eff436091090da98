"""Keeps the worker's credentials out of everything that is stored or shown."""

import json

HIDDEN = "[secret]"


class Secrets:
    """Whatever hands a credential to a server or a process adds it here first."""

    def __init__(self) -> None:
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
        return _hide(text, self._all)


def _hide(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text
