"""`stretto approvals`, `approve` and `deny`."""

import json as jsonlib
from typing import Annotated

from cyclopts import Parameter

from stretto.cli.connecting import open_client
from stretto.cli.options import JsonFlag, RunId
from stretto.cli.output import emit_json, emit_table, note

RequestId = Annotated[str, Parameter(help="The request's id, as `stretto approvals` lists it.")]


async def approvals(id: RunId, /, *, json: JsonFlag = False) -> None:
    async with open_client() as client:
        pending = await client.handle(id).approvals()
    if json:
        emit_json(pending)
    elif pending:
        rows = [(a.id, a.path, jsonlib.dumps(a.input, ensure_ascii=False)) for a in pending]
        emit_table(("REQUEST", "PATH", "INPUT"), rows)
    else:
        note(f"run {id} waits for no approval.")


async def approve(id: RunId, request: RequestId, /, *, always: bool = False) -> None:
    """Approve a request.

    Args:
        always: Also approve this run's later requests for the same step.
    """
    async with open_client() as client:
        await client.handle(id).approve(request, always=always)
    note(f"Approved {request}.")


async def deny(id: RunId, request: RequestId, /, *, reason: str = "") -> None:
    """Deny a request.

    Args:
        reason: What the agent that asked is told.
    """
    async with open_client() as client:
        await client.handle(id).deny(request, reason)
    note(f"Denied {request}.")
