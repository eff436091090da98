"""The little that workflow code knows of the worker it runs on."""

from contextlib import AbstractContextManager
from typing import Protocol, cast

from temporalio import workflow

from stretto.core.steps.catalog import Catalog
from stretto.core.wire.plans import Plan

HOST = "stretto.host"


class Host(Protocol):
    catalog: Catalog

    def admit(self, plan: Plan) -> None:
        """Raises if a submitted plan asks for more than this worker allows."""

    def abort(self, call: str) -> None:
        """Stop this call now if it runs here, rather than at its next heartbeat."""

    def span(self, run: str, path: str, plan: Plan) -> AbstractContextManager[None]:
        """Traces a step, if this worker traces."""


def host() -> Host:
    return cast(Host, workflow.extern_functions()[HOST]())
