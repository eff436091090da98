"""One turn of a conversation: one request to a model. Retries and tools are the workflow's."""

import asyncio

from stretto.activities import acp
from stretto.activities.models.ask import ask
from stretto.activities.models.batches.requests import Gathered
from stretto.activities.models.prices import has_price, spend_of, unpriced
from stretto.activities.models.providers import provider_for
from stretto.activities.models.structured import check_answer, is_object
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.queues import Queues
from stretto.activities.turns.transcripts import Transcripts
from stretto.activities.turns.window import Window
from stretto.activities.turns.write_file import save_files, write_file_tool
from stretto.core.data.errors import StepError
from stretto.core.data.plain import as_text
from stretto.core.data.settings import Settings
from stretto.core.wire.budgets import Rate
from stretto.core.wire.calls import PriceCheck
from stretto.core.wire.turns import Compact, Message, Reply, Turn

_LONG_ANSWER = 50_000
"""Characters above which checking an answer could hold up other calls."""


async def take_turn(turn: Turn, call: Call) -> Reply:
    pool, capacity = (turn.seat.pool, turn.seat.capacity) if turn.seat else ("", None)
    transcripts, call.values = call.services.get(Transcripts), turn.values
    async with call.services.get(Queues).place(f"pool {pool}", capacity):
        setup, messages = await transcripts.load(turn)
        model = _model(setup.model, call.services.settings)
        if call.note.priced:
            await _require_price(model, call.services.settings)
            if isinstance(turn.compact, Compact) and turn.compact.model:
                await _require_price(turn.compact.model, call.services.settings)
        if model.startswith("acp:"):
            if call.note.batch == "gather":
                raise Gathered
            reply = await acp.converse(model, setup, messages, turn, call)
            said = Message(role="assistant", text=reply.text, model=model)
        else:
            window = Window(model, setup, messages, turn, call)
            if instead := await window.before_asking():
                return instead
            try:
                said, reply = await _model_api(model, window, call)
            except StepError as error:
                if instead := await window.after_failure(error):
                    return instead
                raise
            turn = window.turn
    call.answered = True
    if reply.tool_requests or reply.problems or turn.keep or setup.outputs:
        said = said.model_copy(update={"tokens": call.meter().usage.input_tokens or 0})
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


async def _model_api(model: str, window: Window, call: Call) -> tuple[Message, Reply]:
    setup, turn = window.setup, window.turn
    if setup.outputs:
        setup = setup.model_copy(update={"tools": [*setup.tools, write_file_tool(setup.outputs)]})
    goes_on = setup.tools or turn.keep or any(message.is_task for message in window.messages[1:])
    cache = "conversation" if goes_on and turn.cache != "off" else turn.cache
    said = await ask(model, setup, window.messages, turn.max_tokens, call, cache)
    requests = [await window.answering(request) for request in said.tool_requests]
    if requests and setup.outputs:
        requests, files = await save_files(requests, setup.outputs, call)
        return said, Reply(model=model, text=said.text, tool_requests=requests, files=files)
    if requests or setup.output is None:
        return said, Reply(model=model, text=said.text, tool_requests=requests)
    checking = said.text, setup.output, turn.output_type
    if len(said.text) > _LONG_ANSWER:
        output, problems = await asyncio.to_thread(check_answer, *checking)
    else:
        output, problems = check_answer(*checking)
    # The wrapper that an API needs around a list or a number is none of the user's business.
    text = said.text if problems or is_object(setup.output) else as_text(output.data)
    return said, Reply(
        model=model, text=text, output=output.data, origin=output.origin, problems=problems
    )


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
