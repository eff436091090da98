"""The server's side of each model API."""

from collections.abc import Iterator
from typing import Protocol

from stretto.core.data.plain import Json
from stretto.testing.answer import Answer
from stretto.testing.apis import anthropic, chat, responses
from stretto.testing.log import Message
from stretto.testing.replies import Fail


class Api(Protocol):
    NAME: str

    def read(self, body: Json) -> tuple[str, list[Message]]:
        """A request's instructions and conversation."""

    def whole(self, answer: Answer) -> Json:
        """The body of an answer that is not streamed."""

    def events(self, answer: Answer) -> Iterator[Json]:
        """The data of each event of a streamed answer."""

    def is_text(self, event: Json) -> bool:
        """Whether the event carries a piece of the answer's text."""

    def error(self, fail: Fail) -> Json:
        """The body of an error."""


BY_ENDPOINT: dict[str, Api] = {"completions": chat, "responses": responses, "messages": anthropic}
