"""Lets a call in progress ask the run's root for an approval."""

import asyncio
import math

from temporalio import activity
from temporalio.client import WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.common import RawValue
from temporalio.service import RPCError

from stretto.activities.runtime.call import Call
from stretto.core.data.plain import Json, digest
from stretto.core.wire.approvals import ASK
from stretto.core.wire.calls import Answer, Approval
from stretto.core.wire.outages import Outage
from stretto.core.wire.payloads import pack, payload_of, unpack


async def ask(call: Call, request_number: int, title: str, input: Json) -> bool:
    """Waits for the answer. The same request from a repeated call gets the same one."""
    note = call.note
    id = digest(note.key, request_number, title, input)[:10]
    shown, covers = {"title": title, "input": input}, digest(note.path, title)[:10]
    approval = Approval(id=id, path=note.path, input=shown, step=title, covers=covers)
    question = payload_of(
        call.services.secrets.scrub_json(pack(approval).payload.data.decode()).encode()
    )
    root, outage = activity.client().get_workflow_handle(note.run), Outage()
    while True:
        try:
            answer = await root.execute_update(ASK, question, id=id, result_type=RawValue)
            return unpack(Answer, answer).approved
        except RPCError as error:
            await outage.wait(error, math.inf)  # the call ends with its run
        except WorkflowUpdateRPCTimeoutOrCancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            await asyncio.sleep(1)
