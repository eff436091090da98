"""One request to a model API: queued, sent, metered and judged."""

import asyncio
import dataclasses
import functools
from importlib import import_module
from typing import TYPE_CHECKING

import pydantic_core

from stretto.activities.call import Call
from stretto.activities.models.answer import Answer
from stretto.activities.models.api import ModelApi, ModelRequest
from stretto.activities.models.attachments import with_contents
from stretto.activities.models.failures import Failure, classify, unfinished
from stretto.activities.models.providers import Endpoint, provider_for
from stretto.activities.models.strict_schema import strict_schema
from stretto.activities.prices import estimate_tokens, has_price, spend_of
from stretto.activities.queues import Queues
from stretto.activities.services import Services
from stretto.activities.structured import schema_instructions
from stretto.core.data import Json
from stretto.core.errors import StepError, TransientError
from stretto.core.turns import Message, Setup
from stretto.core.usage import NOTHING, Spend

if TYPE_CHECKING:
    from stretto.activities.models.connections import Connections

_NOT_OPTIONS = {"model", "models", "messages", "input", "stream", "tools", "mcp_servers", "n"}
"""Through these a plan could get round a price, or give the provider a URL to call."""
_TOKENS_PER_ATTACHMENT = 1500


class Servers:
    """What this worker has learnt about the servers that it talks to."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._connections: Connections | None = None
        self._credentials: set[str] = set()
        self.refused: dict[tuple[str, str], frozenset[str]] = {}
        """The optional features to leave out, by model and output schema."""

    async def connections(self, endpoint: Endpoint) -> "Connections":
        for credential in set(endpoint.credentials) - self._credentials:
            self._services.secrets.add(credential)
            self._credentials.add(credential)
        if self._connections is None:
            module = await asyncio.to_thread(import_module, f"{__package__}.connections")
            self._connections = self._services.get(module.Connections)
        return self._connections


async def ask(
    model: str, setup: Setup, messages: list[Message], max_tokens: int | None, call: Call
) -> Message:
    """The model's next message, if it is a whole one. `call.meter` holds its cost either way."""
    services = call.services
    endpoint = provider_for(model, services.settings)
    if taken := sorted(_NOT_OPTIONS & setup.options.keys()):
        raise StepError(f'`options` can\'t set "{taken[0]}". Remove it.', "config")
    connections = await services.get(Servers).connections(endpoint)
    limits = endpoint.limits.max_concurrency, endpoint.limits.requests_per_second
    answer = Answer(call)
    async with services.get(Queues).place(f"provider {endpoint.name}", *limits):
        if any(message.files for message in messages):
            messages = await asyncio.to_thread(list, map(with_contents, messages))
        request = _request(model, endpoint, setup, messages, max_tokens)
        # The price list loads while the model thinks.
        pricing = asyncio.ensure_future(has_price(model, services.settings))
        try:
            async with call.timed():
                api = await _negotiate(model, endpoint, request, setup, answer, connections, call)
        except asyncio.CancelledError:
            pricing.cancel()
            raise
        finally:
            await asyncio.wait([pricing]) if not pricing.done() else None
    if api.ending is None:
        raise TransientError(f"{endpoint.name} stopped before the answer was whole.", "connection")
    if api.ending != "complete" or api.refusal:
        raise unfinished(api.ending, model, answer.clean(api.refusal))
    return answer.message(api, model)


def _request(
    model: str, endpoint: Endpoint, setup: Setup, messages: list[Message], max_tokens: int | None
) -> ModelRequest:
    instructions, schema = setup.instructions, None
    if setup.output is not None:
        instructions = f"{instructions}\n\n{schema_instructions(setup.output)}".lstrip()
        schema = strict_schema(setup.output)
    return ModelRequest(
        model=model.partition(":")[2],
        host=endpoint.host,
        instructions=instructions,
        messages=[
            m.model_copy(update={"reasoning": None}) if m.reasoning and m.model != model else m
            for m in messages
        ],
        tools=setup.tools,
        schema=schema,
        temperature=setup.temperature,
        max_tokens=max_tokens,
    )


async def _negotiate(
    model: str,
    endpoint: Endpoint,
    request: ModelRequest,
    setup: Setup,
    answer: Answer,
    connections: "Connections",
    call: Call,
) -> ModelApi:
    """Sends the request, and again without any optional feature that the server refuses by name."""
    refused = call.services.get(Servers).refused
    case = model, str(request.schema)
    without, sent = refused.get(case, frozenset()), b""
    while True:
        if without:
            schema = None if "schema" in without else request.schema
            request = dataclasses.replace(request, without=without, schema=schema)
        api = endpoint.api(request, answer.say)
        body = _body(api, setup.options)
        if body == sent:
            raise classify(last, endpoint, model, call.services.secrets)  # noqa: F821
        billable = functools.partial(_set_meter, model, api, answer, call)
        try:
            await connections.exchange(endpoint, body, call.idempotency_key, api, billable)
        except Failure as failure:
            named = {
                f for f, words in api.optional.items() if any(w in failure.words for w in words)
            }
            if failure.in_stream or failure.status not in (400, 422) or named <= without:
                raise classify(failure, endpoint, model, call.services.secrets) from None
            without, sent, last = without | named, body, failure
        else:
            if without:
                refused[case] = without
            return api


def _body(api: ModelApi, options: dict[str, Json]) -> bytes:
    body = api.body()
    for name, value in options.items():
        both = isinstance(value, dict) and isinstance(body.get(name), dict)
        body[name] = body[name] | value if both else value
    return pydantic_core.to_json({name: value for name, value in body.items() if value is not None})


def _set_meter(model: str, api: ModelApi, answer: Answer, call: Call, billable: bool) -> None:
    call.meter = (
        functools.partial(_spend, model, api, answer, call) if billable else lambda: NOTHING
    )


def _spend(model: str, api: ModelApi, answer: Answer, call: Call) -> Spend:
    counted = api.input_tokens is not None and api.output_tokens is not None
    return spend_of(
        model,
        call.services.settings,
        api.input_tokens,
        api.output_tokens,
        cache_read_tokens=api.cache_read_tokens,
        cache_write_tokens=api.cache_write_tokens,
        input_estimate=0 if counted else _input_estimate(api.request),
        output_estimate=0 if counted else estimate_tokens(answer.characters(api)),
        cut_off=api.ending is None and not (counted and api.closed),
    )


def _input_estimate(request: ModelRequest) -> int:
    said = [(message.text, message.tool_requests) for message in request.messages]
    size = len(pydantic_core.to_json([request.instructions, request.tools, said]))
    attachments = sum(len(message.files) for message in request.messages)
    return estimate_tokens(size) + attachments * _TOKENS_PER_ATTACHMENT
