"""Keeps a conversation within its model's context window. Sizes are bytes, at four to a token."""

from itertools import accumulate, pairwise, takewhile

from stretto.activities.models.attachments import IMAGES, is_pdf
from stretto.activities.models.caching import cacheable_prefix
from stretto.activities.models.prices import context_window
from stretto.activities.runtime.call import Call
from stretto.activities.turns.large_results import EARLIER, answered, reading_tool, shortened
from stretto.activities.turns.summaries import summarise, summary_message
from stretto.activities.turns.transcripts import Transcripts, as_prose
from stretto.core.data.errors import StepError
from stretto.core.wire.turns import Compact, Message, Reply, Setup, ToolRequest, Turn

_FULL = 0.75
_ATTACHMENT, _PAGE, _LONGEST_PAGE, _LEAST = 6000, 8000, 50_000, 2000
_OUTPUT = 4096
"""Tokens that any model can write at once. An answer that is cut off sooner has met the window."""


class Window:
    """What the model is shown in one turn. Making room takes the place of that turn."""

    def __init__(
        self, model: str, setup: Setup, messages: list[Message], turn: Turn, call: Call
    ) -> None:
        self._model, self._setup, self._call = model, setup, call
        self._tool = reading_tool(setup)
        self._compact = Compact() if turn.compact is True else turn.compact
        self._known: int | None = None
        self.messages, self.turn = messages, turn
        # Tools come first in a request, so one that is added later would spoil all the cache.
        self._cached = setup.tools and turn.cache != "off" and cacheable_prefix(model, setup)

    @property
    def setup(self) -> Setup:
        tools = self._setup.tools
        if self._cached or (tools and any(m.whole or m.effects is not None for m in self.messages)):
            return self._setup.model_copy(update={"tools": [*tools, self._tool]})
        return self._setup

    async def before_asking(self) -> Reply | None:
        if len(self.messages) < 2:  # nothing could go, so the price list needn't be waited for
            return None
        self._known = await self._size_of(self._model)
        if (limit := self._result_limit) and (new := self.turn.messages):
            earlier = self.messages[: -len(new)]
            asked = earlier[-1].tool_requests if earlier else []
            pages = {request.id for request in asked if request.name == self._tool.name}
            new = await self._shortened(new, limit, pages)
            self.messages, self.turn = earlier + new, self.turn.model_copy(update={"messages": new})
        if not self._compact:
            return None
        at = 4 * self._compact.at if self._compact.at else self._known and self._known * _FULL
        if not at or self._size(reported=True) <= at:
            return None
        # Where little could go, a summary at every turn would only double the bill.
        return await self._summary(self._compact, least=self._size() // 8)

    async def after_failure(self, error: StepError) -> Reply | None:
        size, written = self._size(), self._call.meter().usage.output_tokens
        early = written is not None and written < min(self.turn.max_tokens or _OUTPUT, _OUTPUT)
        ran_out = error.kind == "truncated" and early and size > (self._known or 2 * _OUTPUT) // 2
        if not (error.kind == "context_length" or (ran_out and self.turn.messages)):
            return None
        self._known = min(self._known or size, size)
        shorter = await self._shortened(self.messages, max(self._known, _LEAST) // 4, set())
        if shorter != self.messages:
            new = shorter[len(shorter) - len(self.turn.messages) :]
            self.turn = self.turn.model_copy(update={"messages": new})
            return await self._instead(shorter, self._model)
        return await self._summary(self._compact, least=1) if self._compact else None

    async def answering(self, request: ToolRequest) -> ToolRequest:
        """With its answer, if it is a request to read a stored result."""
        if request.name != self._tool.name or request.problem or self.setup is self._setup:
            return request
        page = min(self._result_limit or _PAGE, _LONGEST_PAGE)
        return await answered(request, self.messages, self.turn.prior, page, self._call.services)

    @property
    def _result_limit(self) -> int | None:
        return self.turn.max_tool_result or (self._known and self._known // 4)

    async def _size_of(self, model: str) -> int | None:
        tokens = await context_window(model, self._call.services.settings)
        return tokens and 4 * tokens

    def _size(self, *, reported: bool = False) -> int:
        size = len(self._setup.model_dump_json(exclude_defaults=True))
        for message in self.messages:
            size = max(size, 4 * message.tokens * reported) + _size(message)
        return size

    async def _shortened(self, given: list[Message], limit: int, spare: set[str]) -> list[Message]:
        """The latest turn's results can't be summarised, so they share half the window."""
        latest = list(takewhile(lambda m: m.role != "assistant", reversed(given)))
        sizes = [min(_size(m), limit) for m in latest if m.role == "tool"]
        limits = [limit] * len(given)
        if self._known and sum(sizes) > self._known // 2:
            limits[-len(latest) :] = [min(limit, self._known // 2 // len(sizes))] * len(latest)
        services, tool = self._call.services, self._tool.name
        return [
            m if m.tool_id in spare else await shortened(m, most, tool, services)
            for m, most in zip(given, limits, strict=True)
        ]

    async def _summary(self, compact: Compact, least: int) -> Reply | None:
        """Of all but the latest turns or, if that is too long for its model, of the oldest."""
        messages, model = self.messages, compact.model or self._model
        size = min(self._size(), self._known or self._size())
        upto = [0, *accumulate(map(_size, messages))]
        first = next((at for at, m in enumerate(messages) if m.role == "assistant"), len(messages))
        # Results stay with their request, and with any message that came along with them.
        starts = [
            b.role != "tool" and "assistant" in (a.role, b.role) for a, b in pairwise(messages)
        ]
        cuts = [at for at in range(first + 1, len(messages)) if starts[at - 1]]
        cut = next((at for at in cuts if upto[-1] - upto[at] <= size // 5), max(cuts, default=0))
        if not cut or upto[cut] - upto[first] < least:
            return None
        own = model == self._model
        window = self._known if own else await self._size_of(model)
        room = int(window * _FULL) if window else upto[-1]
        max_tokens = max(256, min(window // 32, _OUTPUT)) if window else _OUTPUT
        setup = Setup(model=model, options=self._setup.options if own else {})
        while True:
            cut = max((at for at in cuts if at <= cut and upto[at] <= room), default=cuts[0])
            record = as_prose(messages[:cut], room if upto[cut] > room else None)
            try:
                words = max(60, min(size // 100, max_tokens // 2))
                text = await summarise(record, setup, words, max_tokens, self._call)
                break
            except StepError as error:
                room, max_tokens = min(room, upto[cut]) // 2, max(256, max_tokens // 2)
                if error.kind != "context_length" or room < _LEAST // 4:
                    raise
        advice = f' {self._tool.name} with id "{EARLIER}" has them whole.' * bool(self._setup.tools)
        summary = summary_message(text, messages[:cut], max(size // 8, _LEAST // 2), advice)
        kept = _said_by_people(messages, cut, max(size // 4, _LEAST))
        return await self._instead([*kept, summary, *messages[cut:]], model, text)

    async def _instead(self, shown: list[Message], model: str, summary: str = "") -> Reply:
        self._call.answered = True
        shown = [message.model_copy(update={"tokens": 0}) for message in shown]
        transcripts = self._call.services.get(Transcripts)
        transcript = await transcripts.replace(self.turn, self._setup, shown)
        return Reply(model=model, transcript=transcript, again=True, summary=summary)


def _said_by_people(messages: list[Message], cut: int, room: int) -> list[Message]:
    """Before `cut`: the task, and as much of the rest as there is room for, latest first."""
    task = next((m for m in reversed(messages) if m.is_task), messages[0])
    kept = []
    for message in reversed(messages[:cut]):
        if message.role == "tool" and message.from_person:
            message = Message(role="user", text=message.text)
        theirs = message.role == "user" and not message.minor and message.effects is None
        if theirs and (message is task or _size(message) <= room):
            room -= 0 if message is task else _size(message)
            kept.append(message)
    return kept[::-1]


def _size(message: Message) -> int:
    size = 40 + len(message.text.encode(errors="replace"))
    size += sum(60 + len(str(request.arguments)) for request in message.tool_requests)
    for file in message.files:
        if file.media_type in IMAGES or is_pdf(file):
            size += _ATTACHMENT
        elif file.media_type.startswith(("text/", "application/json")):
            size += file.size
    return size
