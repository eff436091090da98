"""The little that workflow code knows of the worker it runs on."""

from contextlib import AbstractContextManager
from typing import Protocol, cast

from pydantic import BaseModel
from temporalio import workflow

from stretto.core.steps.catalog import Catalog
from stretto.core.wire.calls import CallKind, CallNote, Outcome
from stretto.core.wire.plans import Plan
from stretto.core.wire.reuse import Basis, Rehearsal
from stretto.core.wire.runs import RunRequest

HOST = "stretto.host"


class Rehearser(Protocol):
    """Stands in for Temporal while a resume is rehearsed in memory. Its methods block."""

    def perform(self, kind: CallKind, request: BaseModel, note: CallNote) -> Outcome:
        """Only for calls that cost nothing and change nothing."""

    def child(self, request: RunRequest) -> Rehearsal: ...

    def report(self, rehearsal: Rehearsal) -> None: ...


class Host(Protocol):
    catalog: Catalog
    rehearsal: Rehearser | None

    def basis(self, run_id: str, subject: str, context: str) -> Basis:
        """What a function or a model depends on today."""

    def admit(self, plan: Plan) -> None:
        """Raises if a submitted plan asks for more than this worker allows."""

    def abort(self, call: str) -> None:
        """Stop this call now if it runs here, rather than at its next heartbeat."""

    def may_have_strays(self, run_id: str, lineage: str) -> bool:
        """Whether a call may have had a head start that this workflow's history lacks."""

    def span(self, run: str, path: str, plan: Plan) -> AbstractContextManager[None]:
        """Traces a step, if this worker traces."""


def host() -> Host:
    return cast(Host, workflow.extern_functions()[HOST]())
