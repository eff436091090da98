"""Every approval of a run is asked for and answered here, in its root."""

import asyncio
from functools import partial

from temporalio import workflow
from temporalio.common import RawValue

from stretto.core.data.plain import Json
from stretto.core.wire.approvals import APPROVE, ASK, DENY, read_answer
from stretto.core.wire.calls import Answer, Approval
from stretto.core.wire.payloads import pack, unpack
from stretto.core.wire.runs import WAITING
from stretto.workflows.runtime.details import Details
from stretto.workflows.runtime.event_log import EventLog
from stretto.workflows.runtime.signals import on_signal


class Approvals:
    def __init__(self, log: EventLog, details: Details, earlier: dict[str, Answer]) -> None:
        self._log, self._details = log, details
        self._answers = dict(earlier)
        self._always: set[str] = set()
        self._open: dict[str, tuple[Approval, asyncio.Future[Answer]]] = {}

        async def ask(approval: RawValue) -> RawValue:
            return pack(await self.decide(unpack(Approval, approval)))

        on_signal(APPROVE, partial(self._receive, APPROVE))
        on_signal(DENY, partial(self._receive, DENY))
        workflow.set_update_handler(ASK, ask)

    async def decide(self, approval: Approval) -> Answer:
        """Waits for as long as it takes, with no timer and no worker."""
        answer = self._answers.get(approval.id)
        if answer is None and approval.step in self._always:
            answer = Answer(id=approval.id, approved=True)
        if answer is not None:
            self._resolved(approval, answer)
            return answer
        given: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._open[approval.id] = approval, given
        self._log.add("approval_requested", approval.path, "", approval.model_dump())
        self._publish()
        try:
            return await given
        finally:
            if self._open.pop(approval.id, None):
                self._log.add("approval_withdrawn", approval.path, "", {"id": approval.id})
            self._publish()

    def _publish(self) -> None:
        self._log.publish(WAITING, len(self._open))
        self._details.waiting(self._open.values())

    def _receive(self, signal: str, given: Json) -> None:
        answer = read_answer(signal, given)
        if answer is None or answer.id in self._answers:
            return
        self._answers[answer.id] = answer
        if answer.id in self._open:
            self._resolved(self._open[answer.id][0], answer)

    def _resolved(self, approval: Approval, answer: Answer) -> None:
        self._log.add("approval_resolved", approval.path, "", answer.model_dump())
        if (waiting := self._open.pop(approval.id, None)) and not waiting[1].done():
            waiting[1].set_result(answer)
        if answer.approved and answer.always and approval.step not in self._always:
            self._always.add(approval.step)
            for other, _ in list(self._open.values()):
                if other.step == approval.step:
                    self._resolved(other, Answer(id=other.id, approved=True))
