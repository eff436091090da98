"""A person's messages to one agent. Each reaches it once, and in a resume at the same turn."""

import asyncio
from typing import Self

from stretto.core.wire.calls import UserMessage
from stretto.core.wire.plans import AgentPlan
from stretto.core.wire.turns import Message
from stretto.workflows.runtime.inbox import is_for
from stretto.workflows.runtime.scope import Scope


class Steering:
    def __init__(self, plan: AgentPlan, scope: Scope) -> None:
        self.name, self.path, self.live = plan.name, scope.path, False
        self._plan, self._scope, self._inbox = plan, scope, scope.run.inbox
        # Without its input, so that a message outlasts an edit to an earlier stage.
        self._key = scope.run.key("steering", scope.ambient.salt, scope.path)
        self._unread: dict[int, tuple[UserMessage, int | None]] = {}
        """By their place in its record, each with the turn at which an earlier run read it."""
        self.turn, self._owed, self._arrival = 0, False, asyncio.Future[None]()
        while told := scope.run.journal.decisions.get(f"{self._key}/{len(self._unread)}"):
            self._unread[len(self._unread)] = UserMessage(**told[0]), told[1]
        self._known = {message.number: message for message, _ in self._unread.values()}

    def __enter__(self) -> Self:
        self._inbox.listeners.append(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._inbox.listeners.remove(self)
        if error:  # whoever stands in for it needs them too
            self._inbox.give_back(self._key, self._known.values())

    def take(self, message: UserMessage) -> None:
        if message.number not in self._known:
            self._unread[len(self._known)] = message, None
            self._record(len(self._known), message, None)
            self._known[message.number] = message
            self._scope.emit("message_delivered", number=message.number, text=message.text)
            if not self._arrival.done():
                self._arrival.set_result(None)

    def arrival(self, *, live: bool) -> asyncio.Future[None]:
        """Done once the next turn has a message."""
        self._arrival = asyncio.Future()
        self._collect(live)
        if self._due(self.turn + 1) and not self._arrival.done():
            self._arrival.set_result(None)
        return self._arrival

    def news(self, *, live: bool) -> list[Message]:
        """For the next turn. One that isn't `live` is recorded, and gets only what it had then."""
        self.turn += 1
        self._collect(live)
        due = self._due(self.turn) or list(self._unread if self._owed else ())
        messages, self._owed = [], False
        for place in due:
            message, turn = self._unread.pop(place)
            if turn != self.turn:
                self._record(place, message, self.turn)
            meant = message.to and not is_for(self, message.to)
            text = f'For "{message.to}", which is not at work: ' * bool(meant) + message.text
            messages.append(Message(role="user", text=text, from_person=True))
        return messages

    def skip_to(self, turn: int) -> None:
        """The transcript has all that was read up to this turn."""
        self.turn = turn
        for place in self._due(turn):
            del self._unread[place]

    def holds_up_the_end(self) -> bool:
        self._inbox.collect(self, last=None if self._scope.ambient.place.repeats else self._plan)
        self._owed = bool(self._unread)
        return self._owed

    def _collect(self, live: bool) -> None:
        self.live = live
        self._inbox.collect(self)

    def _due(self, turn: int) -> list[int]:
        return [n for n, (_, at) in self._unread.items() if self.live or (at and at <= turn)]

    def _record(self, place: int, message: UserMessage, turn: int | None) -> None:
        key, decision = f"{self._key}/{place}", [message.model_dump(), turn]
        self._scope.run.log.decide(key, decision, self.path, self._scope.span)
