"""Every error that Stretto raises.

StrettoError
├── DefinitionError     a step, project file or setting is wrong; nothing was run
├── UsageError          a request can't be met, such as an id that has another input
│   └── RunNotFound
├── ServerError         Temporal can't be installed, started or reached
├── StepError           raised inside a step; `kind` says why
│   └── TransientError  trying again, or trying elsewhere, may work
└── RunFailed           raised to whoever ran the step; carries the partial `.result` (failures.py)
"""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from pydantic import ValidationError

from stretto.core.data.plain import Data

TransientKind = Literal["overloaded", "rate_limit", "connection", "stall", "timeout", "transient"]
ErrorKind = (
    TransientKind
    | Literal[
        "auth",
        "quota",
        "budget",
        "context_length",
        "bad_request",
        "truncated",
        "refused",
        "invalid_input",
        "invalid_output",
        "missing_output",
        "missing_blob",
        "blob_store",
        "max_turns",
        "max_iterations",
        "no_case",
        "exhausted",
        "denied",
        "changed",
        "depth",
        "limit",
        "config",
        "cancelled",
        "error",
    ]
)


class ErrorInfo(Data):
    """Why a step failed. `step` is its path from the root, such as `review/editor`."""

    kind: ErrorKind
    message: str
    step: str = ""
    transient: bool = False


class StrettoError(Exception):
    """The root of Stretto's errors."""


class DefinitionError(StrettoError, ValueError):
    """A step, project file or setting is wrong. Nothing was run."""


class UsageError(StrettoError):
    """A request can't be met as it was made."""


class RunNotFound(UsageError):
    """No run has this id."""


class ServerError(StrettoError):
    """Temporal can't be installed, started or reached."""


class StepError(StrettoError):
    """Fails the step that raises it, with this message and kind."""

    def __init__(self, message: str, kind: ErrorKind = "error", *, transient: bool = False) -> None:
        super().__init__(message)
        self.kind: ErrorKind = kind
        self.transient = transient


class TransientError(StepError):
    """A failure that may pass: `failover` and `cascade` move on after one."""

    def __init__(
        self, message: str, kind: TransientKind = "transient", *, retry_after: float | None = None
    ) -> None:
        super().__init__(message, kind, transient=True)
        self.retry_after = retry_after


def cancelled() -> StepError:
    return StepError("it was asked to stop.", "cancelled")


def timed_out(seconds: float) -> TransientError:
    return TransientError(
        f"no result within its timeout of {seconds:g} s. Raise `timeout`.", "timeout"
    )


def problems(error: ValidationError) -> list[str]:
    """Each fault as `path: message`, without the value, which may be large or secret."""
    return [
        f"{'.'.join(map(str, fault['loc'])) or 'value'}: {fault['msg']}"
        for fault in error.errors(include_url=False, include_input=False)[:20]
    ]


@contextmanager
def defining(name: str) -> Iterator[None]:
    """Reports a definition's invalid fields as a `DefinitionError`."""
    try:
        yield
    except ValidationError as error:
        for fault in error.errors():
            if fault["type"] == "extra_forbidden" and len(fault["loc"]) == 1:
                raise no_option(name, str(fault["loc"][0]), _fields_of(error.title)) from None
        raise DefinitionError(f'step "{name}": {"; ".join(problems(error))}') from None


def no_option(name: str, wrong: str, fields: Iterable[str]) -> DefinitionError:
    known = set(fields) - {"kind", "code"}
    return DefinitionError(f'step "{name}" has no option "{wrong}".{suggest(wrong, known)}')


def _fields_of(title: str) -> Iterable[str]:
    """A `ValidationError` holds only the name of its model."""
    models = [Data]
    for model in models:
        models += model.__subclasses__()
    return next((model.model_fields for model in models if model.__name__ == title), ())


def listed(given: Any, place: str) -> list[Any]:
    """Refuses one thing where several go. A string would otherwise count as its letters."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise DefinitionError(f"{place} must be a list. Write [{given!r}].")
    return list(given)


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists some. It starts with a space."""
    names = sorted(known)
    if close := difflib.get_close_matches(wrong, names, n=1):
        return f' Did you mean "{close[0]}"?'
    return f" Known: {', '.join(names[:12])}{', …' * (len(names) > 12)}." if names else ""
