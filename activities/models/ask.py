"""One request to a model API: queued, sent, metered and judged."""

import asyncio
import dataclasses
from collections.abc import Set
from typing import TYPE_CHECKING

import pydantic_core

from stretto.activities.models.answer import Answer
from stretto.activities.models.api import ModelApi, ModelRequest
from stretto.activities.models.attachments import with_contents
from stretto.activities.models.failures import Failure, classify
from stretto.activities.models.prices import loading_price
from stretto.activities.models.providers import Endpoint, provider_for
from stretto.activities.models.strict_schema import strict_schema
from stretto.activities.models.structured import schema_instructions
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.queues import Queues
from stretto.activities.runtime.services import Services
from stretto.core.data.errors import StepError
from stretto.core.data.plain import Json
from stretto.core.wire.turns import Message, Setup

if TYPE_CHECKING:
    from stretto.activities.models.connections import Connections

_NOT_OPTIONS = {"model", "models", "messages", "input", "stream", "tools", "mcp_servers", "n"}
"""Through these a plan could get round a price, or give the provider a URL to call."""


class Servers:
    """This worker's connections, and what it has learnt about the servers behind them."""

    _connections: "Connections"

    def __init__(self, services: Services) -> None:
        self._services = services
        self._credentials: set[str] = set()
        self._importing = asyncio.Lock()
        self._refused: dict[tuple[str, str], Set[str]] = {}
        """The optional features to leave out, by model and output schema."""

    async def prepare(self, endpoint: Endpoint) -> None:
        for credential in set(endpoint.credentials) - self._credentials:
            self._services.secrets.add(credential)
            self._credentials.add(credential)
        async with self._importing:  # so that the first calls keep their order
            if not hasattr(self, "_connections"):
                self._connections = self._services.get(await asyncio.to_thread(_connections_class))

    async def send(
        self,
        model: str,
        endpoint: Endpoint,
        request: ModelRequest,
        options: dict[str, Json],
        call: Call,
    ) -> Answer:
        """Sends it, and again without any optional feature that the server refuses by name."""
        case = model, str(request.schema)
        without = self._refused.get(case, frozenset())
        answer = Answer(model, endpoint.api, _without(request, without), call)
        body, for_good = _body(answer.api, options), True
        while True:
            try:
                await self._connections.exchange(
                    endpoint, body, call.idempotency_key, answer.api, answer.set_billable
                )
                break
            except Failure as failure:
                named = failure.names(endpoint.api.optional) - without
                without = without | named
                for_good = for_good and not failure.too_long
                answer = Answer(model, endpoint.api, _without(request, without), call)
                refused, body = body, _body(answer.api, options)
                if not named or body == refused:
                    raise classify(failure, endpoint, model, self._services.secrets) from None
        if without and for_good:
            self._refused[case] = without
        return answer


def _connections_class() -> "type[Connections]":
    from stretto.activities.models.connections import Connections  # slow, so in a thread

    return Connections


async def ask(
    model: str, setup: Setup, messages: list[Message], max_tokens: int | None, call: Call
) -> Message:
    """The model's next message, if it is a whole one. `call.meter` holds its cost either way."""
    services = call.services
    endpoint = provider_for(model, services.settings)
    if taken := sorted(_NOT_OPTIONS & setup.options.keys()):
        raise StepError(f'`options` can\'t set "{taken[0]}". Remove it.', "config")
    servers = services.get(Servers)
    await servers.prepare(endpoint)
    limits = endpoint.limits.max_concurrency, endpoint.limits.requests_per_second
    async with services.get(Queues).place(f"provider {endpoint.name}", *limits):
        if any(message.files for message in messages):
            messages = await asyncio.to_thread(lambda: [with_contents(m) for m in messages])
        request = _request(model, endpoint, setup, messages, max_tokens)
        async with loading_price(model, services.settings), call.timed():
            answer = await servers.send(model, endpoint, request, setup.options, call)
    return answer.message()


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


def _without(request: ModelRequest, features: Set[str]) -> ModelRequest:
    schema = None if "schema" in features else request.schema
    return dataclasses.replace(request, without=features, schema=schema) if features else request


def _body(api: ModelApi, options: dict[str, Json]) -> bytes:
    body = api.body()
    for name, value in options.items():
        both = isinstance(value, dict) and isinstance(body.get(name), dict)
        body[name] = body[name] | value if both else value
    return pydantic_core.to_json({name: value for name, value in body.items() if value is not None})
