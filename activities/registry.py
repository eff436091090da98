"""Which code carries out which kind of call."""

import gc
import json
from collections.abc import Callable
from typing import Any, get_args

from pydantic import BaseModel
from temporalio import activity
from temporalio.common import RawValue

from stretto.activities import mcp
from stretto.activities.functions.answers import checked
from stretto.activities.functions.function import call_function
from stretto.activities.functions.pools import next_member
from stretto.activities.functions.skills import read_skill
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.deliveries import Deliveries, Handler
from stretto.activities.runtime.services import Services
from stretto.activities.runtime.strays import find_strays
from stretto.activities.today import Today, look_up
from stretto.activities.turns.transcripts import Transcripts
from stretto.core.data.plain import Json
from stretto.core.steps import runner
from stretto.core.wire import calls
from stretto.core.wire.reuse import Lookup
from stretto.core.wire.runs import Carry, TurnReport
from stretto.core.wire.turns import Turn


async def _turn(request: Turn | calls.PriceCheck, call: Call) -> Json:
    from stretto.activities.turns import turn  # commands that call no model must start quickly

    if isinstance(request, Turn):
        return await turn.take_turn(request, call)
    return await turn.check_prices(request, call)


async def _check(request: calls.AnswerCheck, call: Call) -> Json:
    return checked(request)


async def _keep(turn: Turn, call: Call) -> str:
    """Stores a transcript whose last message is a final answer, for a follow-up after all."""
    asked = turn.model_copy(update={"messages": turn.messages[:-1]})
    return await call.services.get(Transcripts).store(asked, turn.messages[-1])


async def _load(request: calls.BlobLoad, call: Call) -> Json:
    return json.loads(await call.services.blobs.get(request.blob)) if request.blob else None


async def _carry(request: Carry, call: Call) -> Json:
    # The run's earlier workflows are cycles, and a steady run never sets the collector going.
    gc.collect()
    id = activity.info().workflow_id or ""
    return await runner.outside().carry_over(activity.client(), call.services.blobs, id, request)


async def _report(report: TurnReport, call: Call) -> Json:
    blobs = call.services.blobs
    found = await runner.outside().report_turn(activity.client(), blobs, call.note.run, report)
    if not (found or report.result):
        call.services.turn_waits(call.note.run.rpartition("/")[0])
    return found


HANDLERS: dict[calls.CallKind, tuple[type[BaseModel], Handler]] = {
    "model": (Turn, _turn),
    "prices": (calls.PriceCheck, _turn),
    "function": (calls.FunctionCall, call_function),
    "mcp_tools": (calls.McpListing, mcp.list_tools),
    "mcp": (calls.McpCall, mcp.call_tool),
    "skill": (calls.SkillRead, read_skill),
    "seat": (calls.MemberRequest, next_member),
    "check": (calls.AnswerCheck, _check),
    "keep": (Turn, _keep),
    "turn": (TurnReport, _report),
    "load": (calls.BlobLoad, _load),
    "carry": (Carry, _carry),
    "strays": (Carry, find_strays),
    "today": (Lookup, look_up),
}


def activities(
    services: Services, around: Callable[[Handler], Handler]
) -> list[Callable[..., Any]]:
    def define(kind: calls.CallKind) -> Callable[..., Any]:
        @activity.defn(name=f"stretto.{kind}")
        async def perform(request: RawValue, note: RawValue) -> RawValue:
            if kind not in HANDLERS:
                from stretto.activities.turns import batching

                return await batching.perform(request, note, services)
            schema, handler = HANDLERS[kind]
            return await services.get(Deliveries).perform(
                kind, schema, around(handler), request, note, services.get(Today).basis
            )

        return perform

    return [*map(define, get_args(calls.CallKind))]
