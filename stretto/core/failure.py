"""How a failed call or run is handed to Temporal."""

from types import TracebackType

from temporalio.exceptions import ApplicationError


class PlainFailure(ApplicationError):
    """Stored without a stack trace, which would show only Stretto's code and bury the message."""

    @property
    def __traceback__(self) -> None:
        return None

    @__traceback__.setter
    def __traceback__(self, trace: TracebackType | None) -> None:
        pass
