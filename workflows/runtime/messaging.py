"""Requests and replies between the workflows of one run, carried by signals."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import FailureError

from stretto.core.data.errors import ErrorInfo, StepError
from stretto.core.data.failures import describe
from stretto.core.data.plain import Data, Json
from stretto.core.wire.payloads import pack, unpack
from stretto.workflows.runtime.open_work import OpenWork
from stretto.workflows.runtime.signals import on_internal_signal

_SIGNAL = "stretto.message"


class _Message(Data):
    topic: str
    sender: str
    number: int = 0
    data: Json = None
    error: ErrorInfo | None = None


def parent_id() -> str:
    parent = workflow.info().parent
    assert parent
    return parent.workflow_id


class Messaging:
    def __init__(self, open_work: OpenWork) -> None:
        self.handlers: dict[str, Callable[[str, Json], Awaitable[Json]]] = {}
        """By topic. Each gets the sender's workflow id and its data."""
        self._open_work = open_work
        self._numbers = count(1)
        self._asked: dict[int, asyncio.Future[_Message]] = {}
        self._answering: dict[tuple[str, int], asyncio.Task[None]] = {}
        on_internal_signal(_SIGNAL, self._receive)

    @property
    def waits(self) -> bool:
        return bool(self._asked)

    async def ask(self, to: str, topic: str, data: Json) -> Json:
        number = next(self._numbers)
        reply = self._asked[number] = asyncio.get_running_loop().create_future()
        try:
            if failure := await asyncio.shield(self.tell(to, topic, data, number)):
                raise failure
            message = await reply
        except asyncio.CancelledError:
            self.tell(to, "withdraw", None, number)
            raise
        finally:
            del self._asked[number]
        if error := message.error:
            raise StepError(error.message, error.kind, transient=error.transient)
        return message.data

    def tell(
        self, to: str, topic: str, data: Json, number: int = 0, error: ErrorInfo | None = None
    ) -> asyncio.Task[StepError | None]:
        """Send without waiting. The task gives the reason if it didn't arrive."""
        sender = workflow.info().workflow_id
        message = _Message(topic=topic, sender=sender, number=number, data=data, error=error)
        return self.signal(to, _SIGNAL, pack(message))

    def signal(self, to: str, name: str, argument: object) -> asyncio.Task[StepError | None]:
        async def send() -> StepError | None:
            try:
                await workflow.get_external_workflow_handle(to).signal(name, argument)
            except FailureError as error:
                if "limit" not in str(error).lower():
                    return StepError(f"workflow {to} has ended. Resume the run.", "cancelled")
                return StepError(
                    f"workflow {to} has had as many signals as Temporal allows "
                    "(history.maximumSignalsPerExecution). Resume the run to carry on.",
                    "limit",
                )
            return None

        return self._open_work.start(send())

    def _receive(self, raw: RawValue) -> None:
        message = unpack(_Message, raw)
        question = message.sender, message.number
        if message.topic == "reply":
            if (reply := self._asked.get(message.number)) and not reply.done():
                reply.set_result(message)
        elif message.topic == "withdraw":
            if answering := self._answering.get(question):
                answering.cancel()
        else:
            self._answering[question] = asyncio.create_task(self._answer(message))

    async def _answer(self, message: _Message) -> None:
        data, error = None, None
        try:
            if message.topic not in self.handlers:  # it came before the step that listens began
                await workflow.wait_condition(lambda: message.topic in self.handlers)
            data = await self.handlers[message.topic](message.sender, message.data)
        except Exception as failure:
            error = describe(failure, "")
        finally:
            self._answering.pop((message.sender, message.number), None)
        if message.number:
            self.tell(message.sender, "reply", data, message.number, error)
