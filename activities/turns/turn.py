"""One turn of a conversation: one request to a model. Retries and tools are the workflow's."""

import asyncio

from stretto.activities import acp
from stretto.activities.models.ask import ask
from stretto.activities.models.prices import has_price, spend_of, unpriced
from stretto.activities.models.providers import provider_for
from stretto.activities.models.structured import check_answer
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.queues import Queues
from stretto.activities.turns.transcripts import Transcripts
from stretto.activities.turns.write_file import save_files, write_file_tool
from stretto.core.data.errors import StepError
from stretto.core.data.plain import as_text
from stretto.core.data.settings import Settings
from stretto.core.wire.budgets import Rate
from stretto.core.wire.calls import PriceCheck
from stretto.core.wire.turns import CLAUDE_CODE, Message, Reply, Setup, Turn

_LONG_ANSWER = 50_000
"""Characters above which checking an answer could hold up other calls."""


async def take_turn(turn: Turn, call: Call) -> Reply:
    pool, capacity = (turn.seat.pool, turn.seat.capacity) if turn.seat else ("", None)
    transcripts = call.services.get(Transcripts)
    async with call.services.get(Queues).place(f"pool {pool}", capacity):
        setup, messages = await transcripts.load(turn)
        model = _model(setup.model, call.services.settings)
        if call.note.priced:
            await _require_price(model, call.services.settings)
        converse = _coding_agent if model.startswith("acp:") else _model_api
        said, reply = await converse(model, setup, messages, turn, call)
    call.answered = True
    if reply.tool_requests or reply.problems or turn.keep or setup.outputs:
        return reply.model_copy(update={"transcript": await transcripts.store(turn, said)})
    return reply


async def check_prices(request: PriceCheck, call: Call) -> list[Rate | None]:
    """Each model's rate, if it has one. Refuses the first whose cost could not be counted."""
    settings, rates = call.services.settings, list[Rate | None]()
    for model in (_model(named, settings) for named in request.models):
        await _require_price(model, settings)
        read, written = (
            spend_of(model, settings, *n).usage.cost_usd for n in [(1000, 0), (0, 1000)]
        )
        rates.append(None if read is None or written is None else (read / 1000, written / 1000))
    return rates


async def _model_api(
    model: str, setup: Setup, messages: list[Message], turn: Turn, call: Call
) -> tuple[Message, Reply]:
    if CLAUDE_CODE in setup.options:  # the agent's own tools and turns already keep to these
        options = {name: value for name, value in setup.options.items() if name != CLAUDE_CODE}
        setup = setup.model_copy(update={"options": options})
    if setup.outputs:
        setup = setup.model_copy(update={"tools": [*setup.tools, write_file_tool(setup.outputs)]})
    said = await ask(model, setup, messages, turn.max_tokens, call)
    if said.tool_requests and setup.outputs:
        requests, files = await save_files(said.tool_requests, setup.outputs, call)
        return said, Reply(model=model, text=said.text, tool_requests=requests, files=files)
    if said.tool_requests or setup.output is None:
        return said, Reply(model=model, text=said.text, tool_requests=said.tool_requests)
    checking = said.text, setup.output, turn.output_type
    if len(said.text) > _LONG_ANSWER:
        output, problems = await asyncio.to_thread(check_answer, *checking)
    else:
        output, problems = check_answer(*checking)
    # The wrapper that an API needs around a list or a number is none of the user's business.
    text = said.text if problems or isinstance(output, dict) else as_text(output)
    return said, Reply(model=model, text=text, output=output, problems=problems)


async def _coding_agent(
    model: str, setup: Setup, messages: list[Message], turn: Turn, call: Call
) -> tuple[Message, Reply]:
    reply = await acp.converse(model, setup, messages, turn, call)
    return Message(role="assistant", text=reply.text, model=model), reply


def _model(named: str | None, settings: Settings) -> str:
    if model := named or settings.model:
        return model
    raise StepError(
        'this agent has no model. Give it one, such as model="openai:gpt-6-luna", '
        "or set `model` at the top of stretto.toml.",
        "config",
    )


async def _require_price(model: str, settings: Settings) -> None:
    if model.startswith("acp:"):
        if not acp.reports_cost(model, settings):
            raise unpriced(model)
    elif not await has_price(model, settings):
        provider_for(model, settings)  # a misspelt provider is the better thing to report
        raise unpriced(model)
