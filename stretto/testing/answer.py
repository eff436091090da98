"""A scripted reply worked out in full, ready for any API to put into its own format."""

from collections.abc import Sequence
from itertools import pairwise
from secrets import token_hex
from typing import NamedTuple

from stretto.core.data.plain import Json, as_text
from stretto.testing.replies import Say, Use


class Tokens(NamedTuple):
    input: int
    output: int
    cached: int = 0
    written: int = 0
    """To the cache."""
    written_long: int = 0
    """Those of them with the longer lifetime."""


class Call(NamedTuple):
    id: str
    name: str
    arguments: str

    @property
    def pieces(self) -> list[str]:
        """Real servers never send arguments in one piece."""
        return split(self.arguments, 2)


class Answer:
    def __init__(self, body: Json, say: Say, uses: Sequence[Use] = ()) -> None:
        """`body` is that of the request."""
        self.id = token_hex(8)
        self.body = body
        self.model: str = body["model"]
        chunks = say.chunks
        self.pieces = split(as_text(say.text), chunks) if isinstance(chunks, int) else list(chunks)
        self.text = "".join(self.pieces)
        self.calls = [
            Call(use.id or f"call_{token_hex(8)}", use.name, as_text(use.arguments)) for use in uses
        ]
        self.reasoning = say.reasoning
        self.tokens = Tokens(*say.usage) if say.usage else None
        self.finish = say.finish or ("tool_calls" if uses else "stop")


def split(text: str, count: int) -> list[str]:
    edges = [len(text) * number // count for number in range(count + 1)]
    return [text[start:end] for start, end in pairwise(edges) if start < end]
