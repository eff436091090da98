"""The workflow's side of a dry run: what each step would do, up to the calls that it would make."""

import asyncio
from typing import Any

from stretto.core.data.failures import RunFailed
from stretto.core.data.results import Result
from stretto.core.wire.reuse import Change, PlannedStep, Rehearsal
from stretto.core.wire.runs import RunRequest
from stretto.workflows.runtime.host import Rehearser


class Forecast:
    def __init__(self, rehearser: Rehearser) -> None:
        self._rehearser = rehearser
        self._steps: dict[PlannedStep, None] = {}

    def note(self, path: str, action: Any, reason: str) -> None:
        self._steps[PlannedStep(path=path, action=action, reason=reason)] = None

    async def halt(self, path: str, action: Any, reason: str) -> None:
        """Nothing behind this step can be known, so it never returns."""
        self.note(path, action, reason)
        await asyncio.get_running_loop().create_future()

    async def child(self, path: str, request: RunRequest, *, here: bool) -> Result[Any]:
        if not here:
            await self.halt(path, "unknown", "another worker defines it")
        child = self._rehearser.child(request)
        self._steps |= dict.fromkeys(child.steps)
        if child.result is None:
            await asyncio.get_running_loop().create_future()
        if (result := Result.model_validate(child.result)).error:
            raise RunFailed(result)
        return result

    def report(self, result: Result[Any] | None, changes: list[Change], behind: list[str]) -> None:
        for change in changes:
            self.note(change.path, "changed", change.reason)
        for path in behind:
            self.note(path, "unknown", "it comes after a step that runs or has changed")
        ended = result and result.model_dump(mode="json")
        self._rehearser.report(Rehearsal(steps=list(self._steps), result=ended))
