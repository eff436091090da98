"""Every approval and question of a run is asked and answered in its root."""

import asyncio
from collections.abc import Callable
from functools import partial

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from stretto.core.data.errors import StepError
from stretto.core.data.plain import Json, digest
from stretto.core.data.values import Value
from stretto.core.wire.approvals import (
    ANSWER,
    APPROVE,
    ASK,
    DENY,
    mismatch,
    read_answer,
)
from stretto.core.wire.calls import Answer, AnswerCheck, Approval
from stretto.core.wire.payloads import is_packed, pack, unpack
from stretto.core.wire.plans import Options
from stretto.core.wire.runs import WAITING, Journal, RunRequest
from stretto.workflows.runtime.budgets.estimates import FreeCall
from stretto.workflows.runtime.details import Details
from stretto.workflows.runtime.event_log import EventLog
from stretto.workflows.runtime.messaging import Messaging, parent_id
from stretto.workflows.runtime.signals import on_signal

_ALWAYS = "always"


class Approvals:
    def __init__(
        self,
        request: RunRequest,
        journal: Journal,
        messaging: Messaging,
        log: EventLog,
        details: Details,
        key: Callable[..., str],
        free_call: FreeCall,
    ) -> None:
        self._request, self._messaging, self._key = request, messaging, key
        self._log, self._details, self._free_call = log, details, free_call
        self._context = digest(request.values)
        # Format 1's ids don't hold the context.
        stale = request.old_keys and journal.context not in (None, self._context)
        self._answers = {} if stale else dict(journal.answers)
        self._offers: dict[str, list[Answer]] = {}
        """Answers in the order of their arrival, until the first that fits is found."""
        self._open: dict[str, tuple[Approval, asyncio.Future[Answer]]] = {}
        for offer in () if stale else journal.offers:
            self._offer(offer)
        parent = request.parent
        self.always = list(parent.always if parent else journal.decisions.get(_ALWAYS, []))
        messaging.handlers.update(approval=self._child_asks, always=self._learn)
        for name in (APPROVE, DENY):
            on_signal(name, partial(self._receive, name))
        if parent:
            return

        def only_from_a_call(approval: RawValue) -> None:
            if not is_packed(approval):
                raise ApplicationError("only Stretto sends this. To answer, signal `approve`.")

        async def ask(approval: RawValue) -> RawValue:
            return pack(await self._decide(unpack(Approval, approval)))

        workflow.set_update_handler(ASK, ask, validator=only_from_a_call)

    def request(self, plan: Options, value: Value, salt: str, path: str, format: int) -> Approval:
        """A yes is for this step, input, files and context, so it outlasts a mended function.

        "Always" is for the step as it is defined, which is all that tells it from a namesake.
        """
        if format == 1 or self._request.old_keys:
            id = self._key("approval", salt, path, plan.fingerprint, value.key)
        else:
            id = self._key("approval", salt, path, plan.name, value.key, self._context)
        code = getattr(plan, "code", "").partition("#flow-")[0]
        return Approval(
            id=id[:10],
            path=path,
            input={"text": value.text, "data": value.data} if value.text else value.data,
            step=plan.name,
            files=value.files,
            covers=digest(plan.fingerprint, code, self._context)[:10] if format > 1 else "",
        )

    async def answer(self, approval: Approval) -> Answer:
        parent = self._request.parent
        if approval.kind == "question" and not workflow.get_signal_handler(ANSWER):
            on_signal(ANSWER, partial(self._receive, ANSWER))  # only now: a flow may use the name
        if parent is None:
            return await self._decide(approval)
        if approval.covers in self.always:
            return Answer(id=approval.id, approved=True)
        given = await self._messaging.ask(parent.root, "approval", approval.model_dump())
        answer = Answer.model_validate(given)
        if answer.approved and answer.always and approval.covers:
            await self._learn("", approval.covers)
        return answer

    async def _learn(self, child: str, covers: Json) -> None:
        """Of an "always". The workflows above this one hand it to their next children."""
        if covers not in self.always and (parent := self._request.parent):
            self.always.append(covers)
            if parent_id() != parent.root:
                self._messaging.tell(parent_id(), "always", covers)

    async def _child_asks(self, child: str, approval: Json) -> Json:
        return (await self.answer(Approval.model_validate(approval))).model_dump()

    async def _decide(self, approval: Approval) -> Answer:
        """Waits with no worker, and unless it has a timeout, with no timer."""
        await self._judge(approval)
        answer = self._answers.get(approval.id)
        if answer is None and _covers(approval) in self.always:
            answer = Answer(id=approval.id, approved=True, always=True)
        if answer is not None:
            self._resolved(approval, answer)
            return answer
        given: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._open[approval.id] = approval, given
        self._log.add("approval_requested", approval.path, "", approval.model_dump())
        self._publish()
        late = Answer(id=approval.id, approved=False, timed_out=True)
        timer = approval.timeout and given.get_loop().call_later(
            approval.timeout, self._offer, late
        )
        try:
            return await given
        finally:
            if timer:
                timer.cancel()
            if self._open.pop(approval.id, None):
                self._log.add("approval_withdrawn", approval.path, "", {"id": approval.id})
            self._publish()

    def _publish(self) -> None:
        self._log.publish(WAITING, len(self._open))
        self._details.waiting(self._open.values())

    def _receive(self, signal: str, given: Json) -> None:
        answer, parent = read_answer(signal, given), self._request.parent
        if answer and not parent:
            self._offer(answer)
        elif answer and parent and self._request.stretto > 1:
            # In the UI, people answer on the page of the child that waits.
            self._messaging.signal(parent.root, signal, given)

    def _offer(self, answer: Answer) -> None:
        if answer.id in self._answers:
            return
        offers = self._offers.setdefault(answer.id, [])
        offers.append(answer)
        if len(offers) == 1 and answer.id in self._open:
            approval = self._open[answer.id][0]
            if answer.has_value or mismatch(approval, answer):
                self._judging = asyncio.create_task(self._judge(approval))
            else:
                self._accept(answer)

    async def _judge(self, approval: Approval) -> None:
        while offers := self._offers.get(approval.id):
            answer = offers[0]
            try:
                if problem := mismatch(approval, answer):
                    raise StepError(problem)
                if answer.has_value and approval.expects:
                    check = AnswerCheck(**dict(approval.expects), value=answer.value)
                    fit = Value.model_validate(await self._free_call("check", check))
                    answer = answer.model_copy(update={"value": fit.data, "origin": fit.origin})
                self._accept(answer)
            except StepError as error:
                refusal = {"id": approval.id, "problem": str(error), "answer": dict(offers.pop(0))}
                self._log.add("answer_refused", approval.path, "", refusal)
                self._details.refused[approval.id] = str(error)
                self._publish()

    def _accept(self, answer: Answer) -> None:
        self._answers[answer.id] = answer
        del self._offers[answer.id]
        if answer.id in self._open:
            self._resolved(self._open[answer.id][0], answer)

    def _resolved(self, approval: Approval, answer: Answer) -> None:
        self._log.add("approval_resolved", approval.path, "", answer.model_dump())
        if (waiting := self._open.pop(approval.id, None)) and not waiting[1].done():
            waiting[1].set_result(answer)
        if answer.approved and answer.always and _covers(approval) not in self.always:
            self.always.append(_covers(approval))
            if approval.covers:  # for a resume: what it covers in a child leaves no answer
                self._log.decide(_ALWAYS, [*self.always])
            for other, _ in list(self._open.values()):
                if _covers(other) == _covers(approval) and not self._offers.get(other.id):
                    self._resolved(other, Answer(id=other.id, approved=True, always=True))


def _covers(approval: Approval) -> str:
    return "" if approval.kind == "question" else approval.covers or approval.step
