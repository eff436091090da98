"""A step's failure, as an exception and as data."""

import os
import traceback
from typing import Any

from stretto.core.data.errors import DefinitionError, ErrorInfo, StepError, StrettoError
from stretto.core.data.plain import whole_text
from stretto.core.data.results import Result


class RunFailed(StrettoError):
    """A step failed or was cancelled. `result` holds what finished and what it cost."""

    def __init__(self, result: Result[Any]) -> None:
        super().__init__(result)
        assert result.error is not None
        self.result = result
        self.error: ErrorInfo = result.error

    def __str__(self) -> str:
        ended = "was cancelled" if self.result.status == "cancelled" else "failed"
        place = f" at {self.error.step}" if self.error.step else ""
        return f"run {self.result.id} {ended}{place}: {self.error.message}"


def describe(error: BaseException, step: str) -> ErrorInfo:
    """Any exception as the error of `step`. A nested step's failure keeps its own place."""
    match error:
        case BaseExceptionGroup():
            return describe(error.exceptions[0], step)
        case RunFailed():
            return error.error
        case StepError():
            message = whole_text(str(error))
            return ErrorInfo(kind=error.kind, message=message, step=step, transient=error.transient)
        case DefinitionError():
            return ErrorInfo(kind="config", message=str(error), step=step)
    message = f"{type(error).__name__}: {error}"
    for frame, line in list(traceback.walk_tb(error.__traceback__))[-1:]:
        message += f" ({os.path.basename(frame.f_code.co_filename)}:{line})"
    return ErrorInfo(kind="error", message=whole_text(message), step=step)
