"""What counts as a credential, and keeping those out of everything that is stored or shown."""

import json
import logging
import os
import re
from weakref import WeakSet

HIDDEN = "[secret]"

_PASSWORD = r"api[_-]?key|secret|passw(?:or)?d|passphrase|credential|authorization"
_WORD = rf"(?:{_PASSWORD}|key|token|auth|cookie)s?|(?<![a-z])(?:pat|pass|pwd|sas|sig)"
_NAME = re.compile(rf"(?:{_WORD})(?![a-z])", re.I)
_ABOUT_ONE = re.compile(r"(?:^|_)max_|[_-](?:file|path|dir|url|mode|type|method|name|limit)$", re.I)
_IN_URL = r"://[^/@:\[\s]*:([^/\s]{1,999}|(?!\d*/)[^@\s]{1,999})@"
_EMBEDDED = re.compile(
    rf"{_IN_URL}|^bearer (\S+)$"
    rf"|(?:{_WORD})\"\s*:\s*\"([^\"]+)\""  # a field of JSON
    rf"|(?:{_WORD}|[?&]code)=([^&;\s]+)",  # a field of a query or a connection string
    re.I,
)
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_LOOK = re.compile(r"^sk[-_].*\d|(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16,}", re.I)


def credentials_in(name: str, value: str, *, by_look: bool = True) -> list[str]:
    """What is a credential in a variable or a header: by its name, its place or its look.

    Hiding every value would cut URLs, paths and model names out of answers.
    """
    found = [match[match.lastindex or 0] for match in _EMBEDDED.finditer(value)]
    if _NAME.search(name) and not _ABOUT_ONE.search(name):
        is_path = value.startswith(("/", "~/", "./")) and os.path.exists(value.partition(":")[0])
        return found if is_path else [value, *found]
    if by_look and not value.startswith(("/", "~/", "./")):
        found += filter(_LOOK.search, re.findall(r"[\w+=-]+", value))
    return found


def without_credentials(name: str, value: str) -> str:
    """What is left of a constant in users' code. In doubt it stays: `SORT_KEY` shapes answers."""
    sure = re.search(rf"(?:{_PASSWORD})s?(?![a-z])", name, re.I)
    found = credentials_in(name, value, by_look=False)
    value = _hide(value, [each for each in found if each and (sure or _is_key_like(each))])
    return _without_url_passwords(value)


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
                self.distinctive = list(filter(_is_distinctive, self._all))

    def note(self, name: str, value: str) -> None:
        """Adds the credentials in a variable or a header."""
        for found in credentials_in(name, value):
            self.add(found)

    def scrub(self, text: str) -> str:
        """For answers and results."""
        return _hide(text, self.distinctive)

    def scrub_json(self, text: str) -> str:
        """Changes only strings, never a number or the structure."""
        if not any(secret in text for secret in self.distinctive):
            return text
        return _JSON_STRING.sub(lambda found: json.dumps(self.scrub(json.loads(found[0]))), text)

    def scrub_file(self, content: bytes) -> bytes:
        """A binary file stays as it is, since another length would break it."""
        encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(content[:2], "utf-8")
        if encoding != "utf-8" or b"\0" not in content[:8000]:
            for secret in self.distinctive:
                content = content.replace(
                    secret.encode(encoding, "replace"), HIDDEN.encode(encoding)
                )
        return content

    def scrub_error(self, text: str) -> str:
        """Also hides the environment's credentials, which a user's own code may have quoted."""
        found = (c for pair in os.environ.items() for c in credentials_in(*pair, by_look=False))
        hidden = sorted([*self._all, *(c for c in found if len(c) >= 8)], key=len, reverse=True)
        return _without_url_passwords(_hide(text, hidden))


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


def _is_distinctive(text: str) -> bool:
    return len(text) >= 16 or (len(text) >= 8 and any(map(str.isdigit, text)))


def _is_key_like(text: str) -> bool:
    """One word, perhaps after a scheme such as "Bearer", and no identifier such as `due_date`."""
    return _is_distinctive(text) and text.count(" ") < 2 and not re.fullmatch(r"[a-z_. ]+", text)


def _without_url_passwords(text: str) -> str:
    return re.sub(_IN_URL, lambda url: f"{text[url.start() : url.start(1)]}{HIDDEN}@", text)


def _hide(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text
