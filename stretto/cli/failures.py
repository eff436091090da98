"""From an error to its message and the exit status."""

import contextlib
import os
import traceback

from cyclopts import CycloptsError, UnknownOptionError, UnusedCliTokensError

from stretto.cli.output import emit_json, note, stdout
from stretto.core.data.errors import DefinitionError, ErrorInfo, StepError, StrettoError, UsageError
from stretto.core.data.failures import RunFailed, describe
from stretto.core.data.results import Result

FAILED, BAD_USAGE, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141


def report(error: BaseException, *, json: bool) -> int:
    """Say what went wrong, with a stack trace only if STRETTO_DEBUG is set."""
    if isinstance(error, BrokenPipeError):
        return _reader_left()
    if os.environ.get("STRETTO_DEBUG"):
        traceback.print_exception(error)
    status, info = _explain(error)
    note(str(error) if isinstance(error, RunFailed) else f"stretto: {info.message}")
    if json:
        ended = Result(status="cancelled" if info.kind == "cancelled" else "failed", error=info)
        try:
            emit_json(error.result if isinstance(error, RunFailed) else ended)
        except OSError:
            _reader_left()
    return status


def _explain(error: BaseException) -> tuple[int, ErrorInfo]:
    match error:
        case BaseExceptionGroup():
            return _explain(error.exceptions[0])
        case KeyboardInterrupt():
            return INTERRUPTED, ErrorInfo(kind="cancelled", message="interrupted.")
        case CycloptsError():
            return BAD_USAGE, ErrorInfo(kind="config", message=_misuse(error))
        case DefinitionError() | UsageError():
            return BAD_USAGE, ErrorInfo(kind="config", message=str(error))
        case RunFailed() | StepError():
            return FAILED, describe(error, "")
        case StrettoError():
            message = str(error)
        case OSError(strerror=str(cause), filename=name):
            message = f"{name}: {cause}." if name else f"{cause}."
        case _:
            message = _unexpected(error)
    return FAILED, ErrorInfo(kind="error", message=message)


def _misuse(error: CycloptsError) -> str:
    match error:
        case UnusedCliTokensError(unused_tokens=[extra, *_]):
            cause = f'"{extra}" is one argument too many. Put a text with spaces in quotes.'
        case UnknownOptionError(token=token) if " " in (token.keyword or token.value):
            cause = "a text that starts with a hyphen goes last, after --."
        case _:
            cause = str(error)
    return f"{cause} See: {' '.join(['stretto', *(error.command_chain or ()), '--help'])}"


def _unexpected(error: BaseException) -> str:
    from temporalio.service import RPCError

    if isinstance(error, RPCError):
        return (
            f"a request to Temporal failed ({error.status.name.lower()}): {error.message}. "
            "Check the server and the TEMPORAL_* settings, then try again."
        )
    return f"{describe(error, '').message}. Set STRETTO_DEBUG=1 to see the stack trace."


def _reader_left() -> int:
    # Otherwise Python would try again to flush it at exit, and complain.
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stdout().fileno())
    return BROKEN_PIPE
