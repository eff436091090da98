"""How a failed call or run is handed to Temporal, and read back."""

from types import TracebackType
from typing import Any

from temporalio.exceptions import ApplicationError, ChildWorkflowError

from stretto.core.data.plain import Json
from stretto.core.data.results import Result


class PlainFailure(ApplicationError):
    """Stored without a stack trace, which would show only Stretto's code and bury the message."""

    @property
    def __traceback__(self) -> None:
        return None

    @__traceback__.setter
    def __traceback__(self, trace: TracebackType | None) -> None:
        pass


def failed_run(error: ChildWorkflowError) -> tuple[Result[Any], Json] | None:
    """The child's result and its `Closing` as JSON. None if it was stopped from outside."""
    match error.cause:
        case ApplicationError(details=[result, closing]):
            return Result.model_validate(result), closing
    return None
