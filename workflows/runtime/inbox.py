"""Takes a person's messages to the agents that are at work, or keeps them for the next one."""

from collections.abc import Iterable
from typing import Protocol

from temporalio import workflow

from stretto.core.data.plain import Json
from stretto.core.wire.approvals import MESSAGE, read_message
from stretto.core.wire.calls import UserMessage
from stretto.core.wire.plans import AgentPlan, Plan, parts
from stretto.core.wire.runs import Journal, Parent, RunRequest
from stretto.workflows.runtime.event_log import EventLog
from stretto.workflows.runtime.messaging import Messaging, parent_id
from stretto.workflows.runtime.signals import on_signal


class Listener(Protocol):
    """An agent at work. It is `live` once it is past the turns that an earlier run recorded."""

    name: str
    path: str
    live: bool

    def take(self, message: UserMessage) -> None: ...


class Inbox:
    """The root keeps a message, also for a resume, until an agent's own record has it."""

    def __init__(
        self, request: RunRequest, journal: Journal, messaging: Messaging, log: EventLog
    ) -> None:
        self._parent, self._messaging, self._log = request.parent, messaging, log
        self._count, self._decided = len(journal.messages), journal.decisions
        self._given_back: dict[int, str] = {}
        self.held = [*filter(None, self._parent.messages if self._parent else journal.messages)]
        self.listeners: list[Listener] = []
        self.children: dict[str, tuple[str, Plan]] = {}
        self.ended: set[int] = set()
        """The plans that won't run again, by identity."""

    def open(self, plan: Plan) -> None:
        self._plan = plan
        self._messaging.handlers.update(message=self._from_parent, taken=self._child_took)
        on_signal(MESSAGE, self._receive)

    def close(self) -> list[str]:
        """Of a root that has completed. Only a resume can still bring these to an agent."""
        for message in self.held:
            self._log.add("message_unread", "", "", message.model_dump())
            workflow.logger.warning("no agent came to read the message %.200r", message.text)
        return [message.text for message in self.held]

    def collect(self, listener: Listener, *, last: Plan | None = None) -> None:
        """Hands over what waits for it. As its `last` act, also what no other agent would get."""
        for message in list(self.held):
            mine = listener.live and is_for(listener, message.to)
            if mine or (last and not self._may_come(self._plan, message.to, last)):
                listener.take(message)
                self._taken(message.number)

    def give_back(self, giver: str, messages: Iterable[UserMessage]) -> None:
        """But for those that another agent had from this one in an earlier run or history."""
        for message in messages:
            if (key := f"{giver}/passed on {message.number}") not in self._decided:
                self._given_back[message.number] = key
                self.held.append(message)

    def for_child(self, path: str, plan: Plan) -> list[UserMessage]:
        return [message for message in self.held if self._goes_down(message, path, plan)]

    def started(self, child: str, parent: Parent | None, plan: Plan) -> None:
        assert parent
        path = f"{parent.path}/{parent.label}".lstrip("/")
        self.children[child] = path, plan
        for message in self.for_child(path, plan):
            if message not in parent.messages:
                self._messaging.tell(child, "message", message.model_dump())

    def _receive(self, given: Json) -> None:
        if (message := read_message(given)) is None:
            return
        if self._parent:  # in the UI, people write on the page of the child that works
            self._messaging.signal(self._parent.root, MESSAGE, given)
            return
        message = message.model_copy(update={"number": self._count})
        self._count += 1
        present = any(is_for(listener, message.to) for listener in self.listeners)
        accepted = present or self._may_come(self._plan, message.to)
        self._log.add("message_received", "", "", message.model_dump() | {"accepted": accepted})
        if accepted:
            self._deliver(message)
        self._log.flush()

    def _deliver(self, message: UserMessage) -> None:
        self.held.append(message)
        takers = [each for each in self.listeners if each.live and is_for(each, message.to)]
        for listener in takers:
            listener.take(message)
        if takers:
            self._taken(message.number)
        for child, (path, plan) in self.children.items():
            if self._goes_down(message, path, plan):
                self._messaging.tell(child, "message", message.model_dump())

    async def _from_parent(self, parent: str, message: Json) -> None:
        self._deliver(UserMessage.model_validate(message))
        self._log.flush()

    async def _child_took(self, child: str, number: Json) -> None:
        self._taken(number)
        self._log.flush()

    def _taken(self, number: int) -> None:
        self.held = [message for message in self.held if message.number != number]
        self._log.add("message_taken", "", "", {"number": number})
        if key := self._given_back.pop(number, None):
            self._log.decide(key, True)
        if self._parent:
            self._messaging.tell(parent_id(), "taken", number)

    def _goes_down(self, message: UserMessage, path: str, plan: Plan) -> bool:
        """An agent's delegates get only what names them."""
        delegated = any(path.startswith(f"{each.path}/") for each in self.listeners)
        return bool(message.to or not delegated) and self._may_come(plan, message.to)

    def _may_come(self, plan: Plan, to: str | None, without: Plan | None = None) -> bool:
        if plan is without or id(plan) in self.ended:
            return False
        if isinstance(plan, AgentPlan):
            names = {plan.name, *(tool.step for tool in plan.named_tools)}
            names |= {tool.name for tool in plan.tools if tool.step.kind == "agent"}
            if to is None or to.rpartition("/")[2].partition("#")[0] in names:
                return True
        inside = (self._may_come(part, to, without) for part in parts(plan))
        return plan.kind in ("flow", "saved") or any(inside)


def is_for(listener: Listener, to: str | None) -> bool:
    return to in (None, listener.name) or f"/{listener.path}".endswith(f"/{to}")
