"""`stretto approvals`, `approve`, `deny`, `answer` and `send`."""

import json as jsonlib
from typing import Annotated

from cyclopts import Parameter

from stretto.cli.connecting import open_client
from stretto.cli.options import JsonFlag, RunId
from stretto.cli.output import emit_json, emit_table, note
from stretto.client.approvals import files_of
from stretto.core.data.errors import UsageError
from stretto.core.data.limits import parse_json

RequestId = Annotated[str, Parameter(help="The request's id, as `stretto approvals` lists it.")]
Words = Annotated[str, Parameter(allow_leading_hyphen=True)]


async def approvals(id: RunId, /, *, json: JsonFlag = False) -> None:
    async with open_client() as client:
        pending = await client.handle(id).approvals()
    if json:
        emit_json(pending)
    elif pending:
        rows = [
            (a.id, a.kind, a.path, jsonlib.dumps(a.input, ensure_ascii=False) + files_of(a))
            for a in pending
        ]
        emit_table(("REQUEST", "KIND", "PATH", "INPUT"), rows)
    else:
        note(f"run {id} waits for no approval.")


async def approve(
    id: RunId, request: RequestId, /, *, always: bool = False, input: str | None = None
) -> None:
    """Approve a request.

    Args:
        always: Also approve this run's later requests for the same step.
        input: JSON to use in place of the request's input.
    """
    edited = None if input is None else parse_json(input, "--input")
    if input is not None and edited is None:
        raise UsageError("--input can't be null. Leave it out to approve the input as it is.")
    async with open_client() as client:
        await client.handle(id).approve(request, always=always, input=edited)
    note(f"Approved {request}.")


async def deny(id: RunId, request: RequestId, /, *, reason: str = "") -> None:
    """Deny a request.

    Args:
        reason: What the agent that asked is told.
    """
    async with open_client() as client:
        await client.handle(id).deny(request, reason)
    note(f"Denied {request}.")


async def answer(id: RunId, request: RequestId, value: Words, /) -> None:
    """Answer a question.

    Args:
        value: Text, or JSON where the question asks for another type.
    """
    async with open_client() as client:
        await client.handle(id).answer(request, value)
    note(f"Answered {request}.")


async def send(id: RunId, text: str, /, *, to: str | None = None) -> None:
    """Tell a run's agent something. It reads that before its next model call.

    Args:
        text: The message.
        to: The agent's name or path. Otherwise it goes to all that are at work.
    """
    from stretto.cli.asking import tell

    async with open_client() as client:
        await tell(client.handle(id), text, to)
