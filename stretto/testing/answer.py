"""A scripted reply worked out in full, ready for any API to put into its own format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from secrets import token_hex
from typing import NamedTuple

from stretto.core.data.plain import Json, as_text
from stretto.testing.replies import Say, Use


class Tokens(NamedTuple):
    input: int
    output: int
    cached: int = 0


class Call(NamedTuple):
    id: str
    name: str
    arguments: str

    @property
    def pieces(self) -> list[str]:
        """Real servers never send arguments in one piece."""
        return split(self.arguments, 2)


@dataclass
class Answer:
    id: str
    model: str
    pieces: list[str]
    calls: list[Call]
    reasoning: str | None
    tokens: Tokens | None
    finish: str
    body: Json
    """Of the request."""

    @staticmethod
    def of(body: Json, say: Say, uses: Sequence[Use] = ()) -> Answer:
        chunks = say.chunks
        return Answer(
            id=token_hex(8),
            model=body["model"],
            pieces=split(as_text(say.text), chunks) if isinstance(chunks, int) else list(chunks),
            calls=[
                Call(u.id or f"call_{token_hex(8)}", u.name, as_text(u.arguments)) for u in uses
            ],
            reasoning=say.reasoning,
            tokens=Tokens(*say.usage) if say.usage else None,
            finish=say.finish or ("tool_calls" if uses else "stop"),
            body=body,
        )

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def split(text: str, count: int) -> list[str]:
    edges = [len(text) * number // count for number in range(count + 1)]
    return [text[start:end] for start, end in pairwise(edges) if start < end]
