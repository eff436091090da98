"""What a resume must know of a lineage that began in format 1, and its journal doesn't say."""

import json

from temporalio.api.history.v1 import HistoryEvent

from stretto.activities.storage.stores import StoreFailed
from stretto.client.history.family import family
from stretto.client.history.histories import Histories, LiveHistories, records
from stretto.client.history.records import Planned, Started, decoded
from stretto.core.code.registry import version_of
from stretto.core.data.errors import StepError
from stretto.core.wire.payloads import content
from stretto.core.wire.runs import RunRequest

_MAX_SOURCES = 16
"""For one label. A flow may define a function for each row, and each call is tried against all."""


async def has_old_keys(source: Histories, id: str, run_id: str, given: RunRequest) -> bool:
    """Whether its lineage began in format 1. A run by name learns its format with its plan."""
    if given.old_keys or given.plan:
        return given.old_keys or given.stretto == 1
    async for record in records(source, id, run_id):
        match record:
            case Started(request) | Planned(request) if request.plan or request.stretto == 1:
                return request.stretto == 1
    return False


async def old_sources(source: Histories, id: str, run_ids: list[str]) -> dict[str, list[str]]:
    """Reads all runs of the id, since the latest doesn't name what it has reused."""
    if isinstance(source, LiveHistories):
        run_ids = await source.runs_up_to(await source.describe(id))
    found: dict[str, list[str]] = {}
    async for workflow in family(source, id, run_ids):
        for event in workflow.events:
            if code := await _function_in(source, event):
                label, _, fingerprint = version_of(code).rpartition("@")
                if fingerprint not in (known := found.get(label, [])):
                    found[label] = [*known, fingerprint][-_MAX_SOURCES:]
    return found


async def _function_in(source: Histories, event: HistoryEvent) -> str | None:
    call = event.activity_task_scheduled_event_attributes
    if call.activity_type.name != "stretto.function":
        return None
    try:
        request = await decoded(source.converter, call.input.payloads[0])
    except StoreFailed:
        raise
    except StepError:  # a resume needs no request, so a lost one must not stand in its way
        return None
    return str(json.loads(content(request))["code"])
