"""Whatever is asked about a run that gave its result early waits until Temporal has that too."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from temporalio.service import ServiceClient

from stretto.core.wire.outages import MAX_OUTAGE
from stretto.workers.early_results import Close, unrecorded


async def recorded(matches: Callable[[Close], bool]) -> None:
    loop = asyncio.get_running_loop()  # another thread's may be blocked on this one
    given = filter(matches, list(unrecorded.values()))
    if polls := [each.recorded for each in given if each.recorded.get_loop() is loop]:
        await asyncio.wait(polls, timeout=MAX_OUTAGE)


class InOrder(ServiceClient):
    def __init__(self, service: ServiceClient) -> None:
        super().__init__(service.config)
        self._service = service

    @property
    def worker_service_client(self) -> Any:
        return self._service.worker_service_client

    def update_rpc_metadata(self, metadata: Mapping[str, str | bytes]) -> None:
        self._service.update_rpc_metadata(metadata)

    def update_api_key(self, api_key: str | None) -> None:
        self._service.update_api_key(api_key)

    async def _rpc_call(self, rpc: str, req: Any, resp_type: Any, **options: Any) -> Any:
        # A long poll of its history follows it to its close anyway.
        if unrecorded and not getattr(req, "wait_new_event", False):
            run = getattr(req, "execution", getattr(req, "workflow_execution", req))
            id, lists = getattr(run, "workflow_id", None), rpc.endswith("_workflow_executions")
            await recorded(lambda close: lists or close.id == id)
        return await self._service._rpc_call(rpc, req, resp_type, **options)
