"""Which code carries out which kind of call."""

import functools
import importlib
import json
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel
from temporalio import activity
from temporalio.common import RawValue

from stretto.activities.functions.function import call_function
from stretto.activities.functions.pools import next_member
from stretto.activities.functions.skills import read_skill
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.deliveries import Deliveries, Handler
from stretto.activities.runtime.services import Services
from stretto.core.data.plain import Json
from stretto.core.wire import calls
from stretto.core.wire.turns import Turn


def _from(module: str, name: str) -> Handler:
    """Imported on first use, since commands that call no model must start quickly."""

    @functools.cache
    def load() -> Handler:
        handler: Handler = getattr(importlib.import_module(f"stretto.activities.{module}"), name)
        return handler

    return lambda request, call: load()(request, call)


async def _load(request: calls.BlobLoad, call: Call) -> Json:
    return json.loads(await call.services.blobs.get(request.blob)) if request.blob else None


HANDLERS: dict[calls.CallKind, tuple[type[BaseModel], Handler]] = {
    "model": (Turn, _from("turns.turn", "take_turn")),
    "prices": (calls.PriceCheck, _from("turns.turn", "check_prices")),
    "function": (calls.FunctionCall, call_function),
    "mcp_tools": (calls.McpListing, _from("mcp", "list_tools")),
    "mcp": (calls.McpCall, _from("mcp", "call_tool")),
    "skill": (calls.SkillRead, read_skill),
    "seat": (calls.MemberRequest, next_member),
    "load": (calls.BlobLoad, _load),
}


def activities(
    services: Services, around: Callable[[Handler], Handler]
) -> list[Callable[..., Any]]:
    def define(kind: calls.CallKind) -> Callable[..., Any]:
        @activity.defn(name=f"stretto.{kind}")
        async def perform(request: RawValue, note: RawValue) -> RawValue:
            schema, handler = HANDLERS[kind]
            return await services.get(Deliveries).perform(
                kind, schema, around(handler), request, note
            )

        return perform

    return [define(kind) for kind in HANDLERS]
